"""Measure a model during training: its loss on the held-out split, and the text that it writes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sparsetrain.callbacks.reporter import MetricsRow, Reporter
from sparsetrain.common.ranks import Ranks
from sparsetrain.config.schema import TrainSettings
from sparsetrain.data.mixture import Mixture
from sparsetrain.models.families import decoder_of


class ValidationLogger(Reporter):
    """Add the held-out loss to a step's metrics every `train.validate_every` steps and at the end.

    Lightning's own validation loop is not used, because it counts its interval in micro-batches.
    """

    def __init__(self, held_out: Mixture, settings: TrainSettings, ranks: Ranks) -> None:
        self._held_out = held_out
        self._settings = settings
        self._ranks = ranks

    def _wants_row(self, step: int) -> bool:
        return step % self._settings.validate_every == 0 or step == self._settings.steps

    def _metrics(self, trainer: Trainer, module: LightningModule) -> MetricsRow:
        if not self._wants_row(trainer.global_step):
            return {}
        ranks = self._ranks
        sequence_count = min(self._settings.validation_sequences, sum(self._held_out.sizes))
        batch_size = self._settings.micro_batches(ranks.size).size
        loss_sum = torch.zeros((), dtype=torch.float64, device=module.device)

        with _evaluating(trainer):
            for offset in range(0, sequence_count, batch_size * ranks.size):
                start = offset + ranks.rank * batch_size
                positions = range(start, min(start + batch_size, sequence_count))
                # A rank with no sequences left still runs one, with a weight of zero, because under
                # ZeRO-3 the other ranks need its shards.
                batch = trainer.strategy.batch_to_device(self._held_out.batch(positions or [0]))
                loss_sum += module(batch).double() * len(positions)

        mean_loss = sum(ranks.gather(loss_sum.item())) / sequence_count
        # torch's exp overflows to infinity, whereas `math.exp` would raise.
        perplexity = torch.tensor(mean_loss, dtype=torch.float64).exp().item()
        return {"val/loss": mean_loss, "val/perplexity": perplexity}


def continue_greedily(trainer: Trainer, ids: Tensor, prompt_length: int, vocab_size: int) -> Tensor:
    """Return `ids` [sequences, tokens] with all but the prompts replaced by the likeliest tokens.

    Every rank must call it. Each pass takes the whole tensor, so that the kernels see one shape and
    the model needs no KV cache. Attention is causal, so the later tokens make no difference.
    """
    model: Any = trainer.lightning_module.model
    decoder = decoder_of(model)
    head = model.get_output_embeddings()
    ids = ids.to(trainer.lightning_module.device, copy=True)
    with _evaluating(trainer):
        for position in range(prompt_length, ids.shape[1]):
            hidden = decoder(input_ids=ids, use_cache=False).last_hidden_state
            # The head has more rows than the tokenizer has tokens if it is padded.
            ids[:, position] = head(hidden[:, position - 1])[:, :vocab_size].argmax(-1)
    return ids.cpu()


@contextlib.contextmanager
def _evaluating(trainer: Trainer) -> Iterator[None]:
    trainer.lightning_module.eval()
    # A few batches are not worth compiling a second graph, and a third for the last one's size.
    with (
        torch.no_grad(),
        torch.compiler.set_stance("eager_on_recompile"),
        trainer.precision_plugin.forward_context(),
    ):
        yield
    trainer.lightning_module.train()
