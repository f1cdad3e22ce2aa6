"""Triton kernels, and the launchers of those in csrc/. Internal; importing a module here may import Triton."""
