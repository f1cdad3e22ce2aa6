"""Kernels for decoding, where a step has few tokens and is bound by the bytes of weights that it reads."""
