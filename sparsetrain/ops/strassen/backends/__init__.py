"""The backends of Strassen's GEMM: Triton kernels, and the PyTorch reference."""
