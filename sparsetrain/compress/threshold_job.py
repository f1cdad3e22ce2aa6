"""`calibrate_thresholds`: copy a model a block at a time, and put activation thresholds into its config."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.compress.calibration import OnBatch
from sparsetrain.compress.evidence import Request, Shared
from sparsetrain.compress.job import start
from sparsetrain.compress.layers import Layer
from sparsetrain.compress.report import ThresholdReport
from sparsetrain.compress.rewrite import Notes, Rewrite
from sparsetrain.compress.samples import Data
from sparsetrain.compress.targets import choose_layers, skip_patterns
from sparsetrain.compress.thresholder import Thresholder, checked_sparsity
from sparsetrain.models.save import check_destination
from sparsetrain.models.streamed import Source


class Run(Rewrite):
    label = "Thresholds"

    def hessians(self, layers: Sequence[Layer], on_batch: OnBatch) -> Shared:
        return iter(())

    def change(
        self, layers: Sequence[Layer], tensors: Mapping[str, Tensor], shared: Shared
    ) -> tuple[dict[str, Tensor], Notes]:
        return self.job.model.to_checkpoint(tensors), []

    def finish(self) -> ThresholdReport:
        assert self.thresholder is not None
        _, _, before, after = self.write({})
        return ThresholdReport(
            layers=self.thresholder.layers,
            calibration_activation_sparsity=self.thresholder.calibration_sparsity(),
            activation_sparsity=self.thresholder.held_out_sparsity(),
            perplexity_before=before,
            perplexity_after=after,
            held_out_tokens=self.evidence.held_out.tokens,
        )


def calibrate_thresholds(
    model: Source,
    data: Data,
    out: str | Path,
    *,
    activation_sparsity: float = 0.5,
    skip: Sequence[str] = (),
    samples: int = 128,
    seq_len: int | None = None,
    eval_data: Data | None = None,
    eval_samples: int = 16,
    batch_size: int | None = None,
    tokenizer: PreTrainedTokenizerFast | None = None,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str = "auto",
) -> ThresholdReport:
    """Write `model` to `out`, with thresholds under which that share of each layer's inputs counts as zero.

    The model itself is not changed. Among several ranks, all must call it. docs/thresholds.md has the arguments.
    """
    share = checked_sparsity(activation_sparsity)
    request = Request(data, None, samples, seq_len, eval_data, eval_samples, batch_size)
    if data is None:
        raise UserError("Thresholds need --data to calibrate on.")
    patterns = skip_patterns(skip)
    with start(model, out, tokenizer, request.has_text, device, dtype) as job:
        with job.ranks.together():
            check_destination(Path(out))
        blocks = choose_layers(job.model, patterns, "threshold")
        thresholder = Thresholder(job, share, blocks)
        run = Run(job, blocks, request.gather(job, blocks, lambda name, reason: None), thresholder)
        purpose = {"method": "thresholds", "activation_sparsity": share, "skip": patterns}
        with run.claim(purpose, job.model.stored_bytes()):
            return run.finish()
