"""The sparse FFN's backends: CUDA kernels for Hopper, Triton kernels, and the PyTorch reference."""
