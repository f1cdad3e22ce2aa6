"""Modules over `sparsetrain.ops`, and their controller. Free of any trainer."""

from sparsetrain.nn.controller import SparsityController
from sparsetrain.nn.fmm_linear import FmmLinear, patch_linears
from sparsetrain.nn.settings import SparsitySettings
from sparsetrain.nn.sparse_ffn import SparseFFN

__all__ = ["FmmLinear", "SparseFFN", "SparsityController", "SparsitySettings", "patch_linears"]
