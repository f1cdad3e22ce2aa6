"""Weight quantization with GPTQ. Start reading at `method.py`."""
