"""`bench linears`: a BERT-large encoder after `patch_linears`, beside the same one unpatched."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from sparsetrain.atlas.zones import STRASSEN_LEVELS, choose_path
from sparsetrain.bench.harness import BenchmarkReport, TableRow
from sparsetrain.bench.ops.common import measure_speedups
from sparsetrain.bench.ops.model_problems import linear_gemms
from sparsetrain.common.console import progress
from sparsetrain.common.devices import explain_out_of_memory
from sparsetrain.common.matmul_precision import use_matmul_precision
from sparsetrain.nn import FmmLinear, patch_linears
from sparsetrain.ops.dtypes import DTYPE_NAMES

_BERT_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
_PATHS = ("auto", "strassen")
_COLUMNS = {
    "dtype": ("dtype", "{}"),
    "measured": ("measured", "{}"),
    "stock_ms": ("stock ms", "{:.3g}"),
    "auto": ("patched", "{:.3f}×"),
    "strassen_gemms": ("its Strassen GEMMs", "{}"),
    "gemms": ("of", "{}"),
    "strassen": ("Strassen forced", "{:.3f}×"),
    "stock_error": ("error: stock", "{:.1e}"),
    "auto_error": ("patched", "{:.1e}"),
    "strassen_error": ("forced", "{:.1e}"),
}


class EncoderWorkload(NamedTuple):
    """The encoder's depth, and the size of its input."""

    layers: int
    batch: int
    seq_len: int


def _linears(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def _weight_gradients(model: nn.Module) -> list[Tensor]:
    return [linear.weight.grad for linear in _linears(model) if linear.weight.grad is not None]


def _run(model: nn.Module, ids: Tensor, dy: Tensor | None) -> list[Tensor]:
    """Return the output. With `dy`, run backward too, and return the Linear weights' gradients."""
    if dy is None:
        with torch.no_grad():
            return [model(ids).last_hidden_state]
    model.zero_grad()
    model(ids).last_hidden_state.backward(dy)
    return _weight_gradients(model)


def _fp64_results(model: nn.Module, ids: Tensor, dy: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Return the output and the weights' gradients in fp64, computed one sequence at a time."""
    model = copy.deepcopy(model).double()
    outputs = []
    for sequence, gradient in zip(ids.split(1), dy.split(1), strict=True):
        output = model(sequence).last_hidden_state
        output.backward(gradient.double())
        outputs.append(output.detach())
    return [torch.cat(outputs)], _weight_gradients(model)


def _relative_error(actual: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Return the norm of all errors over that of all exact values. NaN counts as a huge error."""
    errors = torch.stack([(a - e).norm() for a, e in zip(actual, exact, strict=True)])
    norms = torch.stack([e.norm() for e in exact])
    return min(1e300, (errors.norm() / norms.norm()).item())


def _patched_copy(model: nn.Module, path: str) -> nn.Module:
    patched = copy.deepcopy(model)
    patch_linears(patched)
    for module in patched.modules():
        if isinstance(module, FmmLinear):
            module.path = path
    return patched


def _auto_levels(model: nn.Module, tokens: int, with_backward: bool) -> list[int]:
    """Return the Strassen levels that the atlas chooses for each GEMM of the Linear layers."""
    levels = []
    for linear in _linears(model):
        dtype = DTYPE_NAMES[linear.weight.dtype]
        gemms = linear_gemms(linear.in_features, linear.out_features, tokens, dtype)
        for gemm in gemms if with_backward else gemms[:1]:
            path = choose_path(gemm.op, linear.weight.device, dtype, gemm.layout, gemm.shape)
            levels.append(STRASSEN_LEVELS.get(path, 0))
    return levels


def _measure_dtype(
    workload: EncoderWorkload, dtype: torch.dtype, device: torch.device, seconds: float
) -> list[TableRow]:
    """Return a row for the forward pass, and one for forward and backward."""
    torch.manual_seed(0)
    config = BertConfig.from_dict(
        _BERT_LARGE
        | {"num_hidden_layers": workload.layers, "max_position_embeddings": workload.seq_len}
    )
    with device:
        # Without dropout, all variants compute the same function.
        stock = BertModel(config, add_pooling_layer=False).eval().to(dtype)
        ids = torch.randint(config.vocab_size, (workload.batch, workload.seq_len))
        dy = torch.randn(*ids.shape, config.hidden_size, dtype=dtype)
    exact_output, exact_gradients = _fp64_results(stock, ids, dy)
    models = {"stock": stock} | {path: _patched_copy(stock, path) for path in _PATHS}

    rows = []
    for with_backward, exact in ((False, exact_output), (True, exact_gradients)):
        calls = {
            name: partial(_run, model, ids, dy if with_backward else None)
            for name, model in models.items()
        }
        errors = {name: _relative_error(call(), exact) for name, call in calls.items()}
        timings = measure_speedups(
            calls["stock"], [calls[path] for path in _PATHS], device, seconds
        )
        levels = _auto_levels(stock, ids.numel(), with_backward)
        rows.append(
            {
                "dtype": DTYPE_NAMES[dtype],
                "measured": "forward and backward" if with_backward else "forward",
                "stock_ms": timings[0].stock_ms,
                **{path: timing.speedup for path, timing in zip(_PATHS, timings, strict=True)},
                "strassen_gemms": sum(level > 0 for level in levels),
                "gemms": len(levels),
                **{f"{name}_error": error for name, error in errors.items()},
                "accurate": errors["strassen"] <= 4 * errors["stock"]
                and errors["auto"] <= 4 ** max(*levels, 1) * errors["stock"],
            }
        )
    return rows


def bench_linears(
    workload: EncoderWorkload, dtypes: Sequence[torch.dtype], device: torch.device, seconds: float
) -> BenchmarkReport:
    """Time and check an encoder with random weights: patched, and with Strassen forced.

    Args:
        workload: The sizes to measure.
        dtypes: The dtypes of the weights. fp32 does not use TF32.
        device: The device to measure on.
        seconds: How long each variant runs in each round.
    """
    rows = []
    with (
        progress("Measuring", len(dtypes)) as bar,
        explain_out_of_memory("Lower --batch."),
        use_matmul_precision("ieee"),
    ):
        for done, dtype in enumerate(dtypes):
            bar.update(done, DTYPE_NAMES[dtype])
            rows += _measure_dtype(workload, dtype, device, seconds)
    inaccurate = [f"{row['dtype']} {row['measured']}" for row in rows if not row["accurate"]]
    return BenchmarkReport(
        device=device,
        setup=workload._asdict(),
        columns=_COLUMNS,
        rows=rows,
        summary={},
        failure=f"too large an error in {', '.join(inaccurate)}" if inaccurate else None,
    )
