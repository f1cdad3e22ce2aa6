"""Kernels of the sparse FFN: the TwELL gate GEMM, the gather indices, and the SDDMM and SpMM over them."""
