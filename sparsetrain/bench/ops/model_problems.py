"""The products that a model takes, from its config alone."""

from collections import Counter

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from sparsetrain.bench.ops.products import GRAM_DTYPES, Problem
from sparsetrain.common.errors import UserError
from sparsetrain.models.failures import explaining
from sparsetrain.models.load import load_any_architecture


def _linear_shapes(source: str) -> Counter[tuple[int, int]]:
    """(inputs, outputs), with how many layers have them."""
    config = load_any_architecture(source)
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not encoder
    with explaining(f"Cannot build {source}"), torch.device("meta"):
        model = (
            transformers.AutoModelForCausalLM if causal else transformers.AutoModel
        ).from_config(config)
    shapes = Counter(
        (m.in_features, m.out_features) for m in model.modules() if isinstance(m, nn.Linear)
    )
    shapes.update((m.nx, m.nf) for m in model.modules() if isinstance(m, Conv1D))
    if not shapes:
        raise UserError(f"{source} has no Linear layers.")
    return shapes


def model_problems(source: str, tokens: int, dtype: str) -> Counter[Problem]:
    """Each layer's three products in a training pass over `tokens`, and the Gram matrix of its input."""
    problems: Counter[Problem] = Counter()
    for (inputs, outputs), count in _linear_shapes(source).items():
        problems[Problem("matmul", dtype, "nt", (tokens, outputs, inputs))] += count
        problems[Problem("matmul", dtype, "nn", (tokens, inputs, outputs))] += count
        problems[Problem("matmul", dtype, "tn", (outputs, inputs, tokens))] += count
        if dtype in GRAM_DTYPES:
            problems[Problem("gram", dtype, "tn", (inputs, tokens))] += count
    return problems
