"""Kernels for the Gram matrix XᵀX and for Strassen's GEMM."""
