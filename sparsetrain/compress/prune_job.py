"""`prune`: check all that can be checked, and then prune the model a block at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.compress.evidence import Request
from sparsetrain.compress.job import start
from sparsetrain.compress.layer_pruning import Method
from sparsetrain.compress.masks import TWO_OF_FOUR, Sparsity
from sparsetrain.compress.prune_run import Run
from sparsetrain.compress.report import PruningReport
from sparsetrain.compress.samples import Data
from sparsetrain.compress.targets import choose_layers, skip_patterns
from sparsetrain.compress.thresholder import Thresholder, checked_sparsity
from sparsetrain.models.save import check_destination
from sparsetrain.models.streamed import Source


def prune(
    model: Source,
    data: Data | None,
    out: str | Path,
    *,
    method: str = "sparsegpt",
    sparsity: float | str = 0.5,
    activation_sparsity: float | None = None,
    hessians: str | Path | None = None,
    damping: float = 0.01,
    allow_magnitude: bool = False,
    skip: Sequence[str] = (),
    samples: int = 128,
    seq_len: int | None = None,
    eval_data: Data | None = None,
    eval_samples: int = 16,
    batch_size: int | None = None,
    tokenizer: PreTrainedTokenizerFast | None = None,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str = "auto",
) -> PruningReport:
    """Write `model` to `out` with zeros in its blocks' layers: a fraction, or "2:4". The model itself is not changed.

    With `activation_sparsity`, it also gets thresholds, and is pruned for the inputs that pass them.
    Among several ranks, all must call it. docs/pruning.md has the arguments.
    """
    how = Method(str(method).lower(), wanted := Sparsity.parse(sparsity), damping, allow_magnitude)
    request = Request(data, hessians, samples, seq_len, eval_data, eval_samples, batch_size)
    share = None if activation_sparsity is None else checked_sparsity(activation_sparsity)
    if share is not None and (data is None or hessians is not None):
        raise UserError(
            "--activation-sparsity needs --data to calibrate on, and cannot use stored --hessians."
        )
    if how.calibrated and data is None and hessians is None:
        raise UserError(
            f"--method {how.name} needs --data to calibrate on, or stored --hessians. Only magnitude needs neither."
        )
    patterns = skip_patterns(skip)
    with start(model, out, tokenizer, request.has_text, device, dtype) as job:
        with job.ranks.together():
            check_destination(Path(out))
        blocks = choose_layers(job.model, patterns, "prune")
        wanted.check_widths({layer.name: layer.inputs for layers in blocks for layer in layers})
        thresholder = None if share is None else Thresholder(job, share, blocks)
        evidence = request.gather(
            job, blocks, how.permit_magnitude, how.calibrated or share is not None
        )
        run = Run(job, how, blocks, evidence, thresholder)
        purpose = {
            "method": how.name,
            "sparsity": TWO_OF_FOUR if wanted.two_of_four else wanted.share,
        }
        others = {"activation_sparsity": share, "damping": damping, "skip": patterns}
        with run.claim(purpose | others, job.model.stored_bytes()):
            return run.finish()
