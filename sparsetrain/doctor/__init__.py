"""The machine check: which kernels can run here, and whether each agrees with its reference."""
