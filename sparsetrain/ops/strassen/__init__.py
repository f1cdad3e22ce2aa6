"""Strassen's GEMM, on operands that are first balanced."""
