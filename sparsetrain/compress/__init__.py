"""Hessians, GPTQ, pruning and activation thresholds for any Hugging Face causal language model.

Names load on first use, so that the accumulator and the adapters do not import `transformers`.
"""

from typing import TYPE_CHECKING

from sparsetrain.common.lazy import lazy_names

if TYPE_CHECKING:
    from sparsetrain.compress.adapters import patch_gptqmodel, patch_llm_compressor
    from sparsetrain.compress.hessian import Hessian
    from sparsetrain.compress.hessian_files import load_hessians
    from sparsetrain.compress.hessian_job import compute_hessians
    from sparsetrain.compress.prune_job import prune
    from sparsetrain.compress.quantize_job import quantize
    from sparsetrain.compress.threshold_job import calibrate_thresholds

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
    "calibrate_thresholds": "threshold_job",
    "compute_hessians": "hessian_job",
    "load_hessians": "hessian_files",
    "patch_gptqmodel": "adapters",
    "patch_llm_compressor": "adapters",
    "prune": "prune_job",
    "quantize": "quantize_job",
}

__getattr__ = lazy_names(__name__, _MODULES)
