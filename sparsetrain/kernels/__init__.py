"""The Triton kernels, and the launchers of the CUDA kernels in csrc/.

The kernels are grouped by task: ffn/ trains the sparse FFN, layer/ the rest of a decoder layer,
gram/ computes XᵀX and Strassen's GEMM, and decode/ serves generation. `nvrtc` compiles a CUDA
source, `signatures` checks a launch's arguments against it, and `cuda` loads and launches it.

This package is internal. Importing one of its modules may import Triton, which exists only on
Linux.
"""
