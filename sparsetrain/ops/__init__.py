"""The public ops. Each checks its arguments, chooses a path, and defines any gradient it has."""

from sparsetrain.ops.ffn.function import sparse_ffn
from sparsetrain.ops.ffn.interface import FfnOutput
from sparsetrain.ops.gram import gram
from sparsetrain.ops.matmul import matmul
from sparsetrain.ops.spmm import spmm
from sparsetrain.ops.spmspv import spmspv

__all__ = ["FfnOutput", "gram", "matmul", "sparse_ffn", "spmm", "spmspv"]
