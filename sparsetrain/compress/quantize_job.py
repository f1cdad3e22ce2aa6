"""`quantize`: check all that can be checked, and then run GPTQ over the model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.compress.evidence import Request
from sparsetrain.compress.grid import Scheme
from sparsetrain.compress.job import Job, start
from sparsetrain.compress.layer_gptq import Method
from sparsetrain.compress.layers import Layer
from sparsetrain.compress.quantize_run import Run
from sparsetrain.compress.report import QuantizationReport
from sparsetrain.compress.samples import Data
from sparsetrain.compress.targets import choose_layers, choose_targets, default_group, skip_patterns
from sparsetrain.models.save import check_destination
from sparsetrain.models.streamed import Source


def _needed_bytes(job: Job, packed: set[Layer], scheme: Scheme) -> int:
    weights = sum(layer.inputs * layer.outputs for layer in packed)
    groups = (
        weights // scheme.group_size
        if scheme.group_size
        else sum(layer.outputs for layer in packed)
    )
    others = job.model.stored_bytes(without={layer.parameter for layer in packed})
    return others + weights * scheme.bits // 8 + 5 * groups


def quantize(
    model: Source,
    data: Data | None,
    out: str | Path,
    *,
    hessians: str | Path | None = None,
    bits: int = 4,
    group_size: int | None = None,
    symmetric: bool = True,
    act_order: bool = True,
    damping: float = 0.01,
    allow_rounding: bool = False,
    skip: Sequence[str] = (),
    samples: int = 128,
    seq_len: int | None = None,
    eval_data: Data | None = None,
    eval_samples: int = 16,
    batch_size: int | None = None,
    tokenizer: PreTrainedTokenizerFast | None = None,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str = "auto",
) -> QuantizationReport:
    """Write `model` to `out`, quantized from `data` or from stored `hessians`. The model itself is not changed.

    Among several ranks, all must call it. docs/compression.md has the arguments.
    """
    method = Method(
        Scheme(bits, 0 if group_size is None else group_size, symmetric),
        act_order,
        damping,
        allow_rounding,
    )
    request = Request(data, hessians, samples, seq_len, eval_data, eval_samples, batch_size)
    if data is None and hessians is None:
        raise UserError("GPTQ needs --data to calibrate on, or stored --hessians.")
    patterns = skip_patterns(skip)
    with start(model, out, tokenizer, request.has_text, device, dtype) as job:
        with job.ranks.together():
            check_destination(Path(out))
        blocks = choose_layers(job.model, patterns, "quantize")
        if group_size is None:
            method = dataclasses.replace(
                method, scheme=Scheme(bits, default_group(blocks), symmetric)
            )
        targets = choose_targets(job.model, method.scheme, blocks)
        run = Run(job, method, targets, request.gather(job, targets.blocks, method.permit_rounding))
        purpose = dataclasses.asdict(method.scheme) | {
            "act_order": act_order,
            "damping": damping,
            "skip": patterns,
        }
        with run.claim(purpose, _needed_bytes(job, targets.packed, method.scheme)):
            return run.finish()
