"""Strassen's products, on operands that were first balanced by powers of two."""
