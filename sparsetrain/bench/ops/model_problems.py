"""The GEMMs and Gram matrices that a model needs, worked out from its config alone."""

from collections import Counter

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from sparsetrain.atlas.records import OpProblem
from sparsetrain.bench.ops.common import GRAM_DTYPES
from sparsetrain.common.errors import UserError
from sparsetrain.models.files import as_user_error
from sparsetrain.models.load import load_any_architecture


def _count_linear_shapes(source: str) -> Counter[tuple[int, int]]:
    """Count the model's linear layers by their (inputs, outputs)."""
    config = load_any_architecture(source)
    # An encoder such as BERT also has a causal class, but that is not how it is used.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
    auto_class = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    with as_user_error(f"Cannot build {source}"), torch.device("meta"):
        model = auto_class.from_config(config)
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    conv1ds = [module for module in model.modules() if isinstance(module, Conv1D)]
    shapes = Counter((linear.in_features, linear.out_features) for linear in linears)
    shapes.update((conv1d.nx, conv1d.nf) for conv1d in conv1ds)
    if not shapes:
        raise UserError(f"{source} has no Linear layers.")
    return shapes


def linear_gemms(inputs: int, outputs: int, tokens: int, dtype: str) -> list[OpProblem]:
    """Return the GEMMs of a linear layer's output, its input's gradient and its weight's."""
    return [
        OpProblem("matmul", dtype, "nt", (tokens, outputs, inputs)),
        OpProblem("matmul", dtype, "nn", (tokens, inputs, outputs)),
        OpProblem("matmul", dtype, "tn", (outputs, inputs, tokens)),
    ]


def count_model_problems(source: str, tokens: int, dtype: str) -> Counter[OpProblem]:
    """Count each linear layer's three training GEMMs, and the Gram matrix of its input.

    Args:
        source: A Hugging Face folder or Hub name.
        tokens: The tokens in one pass through the model.
        dtype: The short name of the operands' dtype.
    """
    problems: Counter[OpProblem] = Counter()
    for (inputs, outputs), count in _count_linear_shapes(source).items():
        for gemm in linear_gemms(inputs, outputs, tokens, dtype):
            problems[gemm] += count
        if dtype in GRAM_DTYPES:
            problems[OpProblem("gram", dtype, "tn", (inputs, tokens))] += count
    return problems
