"""Kernels for XᵀX and for Strassen's GEMM."""
