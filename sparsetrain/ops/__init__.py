"""Public functions. Each checks its arguments, chooses a path and carries its own gradient."""

from sparsetrain.ops.ffn.block import FfnOutput
from sparsetrain.ops.ffn.function import sparse_ffn
from sparsetrain.ops.gram import gram
from sparsetrain.ops.matmul import matmul
from sparsetrain.ops.spmm import spmm
from sparsetrain.ops.spmspv import spmspv

__all__ = ["FfnOutput", "gram", "matmul", "sparse_ffn", "spmm", "spmspv"]
