"""What every compression command sets up: a device, the ranks, a streamed model and its samples."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from sparsetrain.common.devices import choose_device, choose_dtype, explaining_out_of_memory
from sparsetrain.common.errors import UserError
from sparsetrain.common.files import nearest_existing, require_writable, user_path
from sparsetrain.common.ranks import Ranks, launched_ranks
from sparsetrain.compress.layers import warn_of_other_matrices
from sparsetrain.compress.samples import Data, Samples, draw
from sparsetrain.inference.evaluate import choose_seq_len
from sparsetrain.models.load import load_model_tokenizer
from sparsetrain.models.streamed import Source, StreamedModel


@dataclass(frozen=True)
class Job:
    model: StreamedModel
    tokenizer: PreTrainedTokenizerFast | None
    ranks: Ranks
    out: Path

    def draw(self, data: Data, samples: int, seq_len: int | None) -> Samples:
        module = self.model.module
        drawn = draw(data, self.tokenizer, samples, choose_seq_len(module, seq_len))
        rows, vocabulary = (
            [*drawn.calibration, *drawn.rest],
            len(module.get_input_embeddings().weight),
        )
        choose_seq_len(module, max(map(len, rows)))
        low, high = torch.cat(rows).aminmax()
        if low < 0 or high >= vocabulary:
            raise UserError(
                f"The data holds the token {int(low if low < 0 else high)}, but the model has {vocabulary:,}."
            )
        return drawn

    def check_space(self, needed: int, advice: str) -> None:
        """Only the first rank writes."""
        with self.ranks.together():
            free = shutil.disk_usage(nearest_existing(self.out)).free
            if self.ranks.is_rank_zero and needed > free:
                raise UserError(
                    f"{self.out} needs {needed / 1e9:,.2f} GB, and its disk has {free / 1e9:,.2f} GB free. {advice}"
                )


def require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise UserError(f"{name} must be a positive whole number, not {count!r}.")


def _device(asked: torch.device | str, ranks: Ranks) -> torch.device:
    device = choose_device(str(asked))
    own = device.type == "cuda" and ":" not in str(asked) and ranks.size > 1
    return choose_device(f"cuda:{ranks.local_rank}") if own else device


@contextlib.contextmanager
def start(
    source: Source,
    out: str | Path,
    tokenizer: PreTrainedTokenizerFast | None,
    needs_tokenizer: bool,
    device: torch.device | str,
    dtype: torch.dtype | str,
) -> Iterator[Job]:
    ranks, folder = launched_ranks(), user_path(out).resolve()
    place = _device(device, ranks)
    precision = choose_dtype(str(dtype).removeprefix("torch."), place)
    name = source.name_or_path if isinstance(source, PreTrainedModel) else source
    if isinstance(name, str | Path) and name and user_path(name).resolve() == folder:
        raise UserError(f"{out} is the model's own folder. Name a new one.")
    if ranks.is_rank_zero:
        require_writable(folder, out)
    model = StreamedModel(source, place, precision)
    warn_of_other_matrices(model)
    if tokenizer is None and not isinstance(source, PreTrainedModel):
        with contextlib.nullcontext() if needs_tokenizer else contextlib.suppress(UserError):
            tokenizer = load_model_tokenizer(source)
    with (
        ranks.process_group(place) if ranks.size > 1 else contextlib.nullcontext(),
        torch.inference_mode(False),
        torch.no_grad(),
        explaining_out_of_memory("Lower --batch-size, --samples or --seq-len."),
    ):
        yield Job(model, tokenizer, ranks, folder)
