"""Kernels for decoding, where a step has few tokens and is bound by memory bandwidth."""
