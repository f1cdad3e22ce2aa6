"""Strassen's GEMM, on operands that are first balanced by powers of two."""
