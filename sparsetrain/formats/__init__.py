"""Sparse formats for weights and activations, with PyTorch code that packs and unpacks them."""

from sparsetrain.formats.rlc_csc import RlcCsc
from sparsetrain.formats.three_layer import ThreeLayer
from sparsetrain.formats.twell import TwELL

__all__ = ["RlcCsc", "ThreeLayer", "TwELL"]
