"""Hessians, GPTQ, pruning and activation thresholds for any Hugging Face causal language model.

`quantize`, `prune` and `calibrate_thresholds` are three methods of one pipeline:

    pipeline.py         opens the model, and takes a method through it one block at a time
    quantization/       the GPTQ method
    pruning/            the magnitude, Wanda, RIA and SparseGPT method
    thresholds.py       the activation threshold method
    calibration/        the samples, activations and Hessians that the methods work from
    precompute.py       `compute_hessians`, which stores Hessians for later jobs

Public names load on first use, so that `Hessian` and the adapters do not import `transformers`.
"""

from typing import TYPE_CHECKING

from sparsetrain.common.lazy import lazy_names

if TYPE_CHECKING:
    from sparsetrain.compress.adapters import patch_gptqmodel, patch_llm_compressor
    from sparsetrain.compress.calibration.hessians import load_hessians
    from sparsetrain.compress.hessian import Hessian
    from sparsetrain.compress.precompute import compute_hessians
    from sparsetrain.compress.pruning.method import prune
    from sparsetrain.compress.quantization.method import quantize
    from sparsetrain.compress.thresholds import calibrate_thresholds

__all__ = [
    "Hessian",
    "calibrate_thresholds",
    "compute_hessians",
    "load_hessians",
    "patch_gptqmodel",
    "patch_llm_compressor",
    "prune",
    "quantize",
]

_MODULES = {
    "Hessian": "hessian",
    "calibrate_thresholds": "thresholds",
    "compute_hessians": "precompute",
    "load_hessians": "calibration.hessians",
    "patch_gptqmodel": "adapters",
    "patch_llm_compressor": "adapters",
    "prune": "pruning.method",
    "quantize": "quantization.method",
}

__getattr__ = lazy_names(__name__, _MODULES)
