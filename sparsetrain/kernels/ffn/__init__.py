"""Kernels of the sparse FFN: the TwELL gate GEMM, the gather indices, the SDDMM and the SpMMs."""
