"""The sparse FFN's forward and backward passes: in CUDA for Hopper, in Triton, and in plain torch."""
