"""Weight pruning by magnitude, Wanda, RIA or SparseGPT. Start reading at `method.py`."""
