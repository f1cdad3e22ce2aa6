"""`model.generate` with the interface of a `Decoder`, for models that cannot have one."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from sparsetrain.common.errors import FallbackWarning
from sparsetrain.inference.decoder import Choose, Decoder, NotStatic, Take
from sparsetrain.inference.step_model import in_eval_mode
from sparsetrain.inference.step_thresholds import StepThresholds


class StockDecoder:
    def __init__(self, model: Any, thresholds: dict[str, float]) -> None:
        self._model, self._thresholds, self._applied = model, thresholds, StepThresholds(model, {})

    def run(self, ids: Tensor, mask: Tensor, count: int, choose: Choose, take: Take) -> None:
        twin = in_eval_mode(self._model)
        twin.generation_config = (
            GenerationConfig()
        )  # the model's own may ask for penalties or beams

        def only_the_chosen(so_far: Tensor, logits: Tensor) -> Tensor:
            if so_far.shape == ids.shape:  # the prompts have been read
                self._applied = StepThresholds(twin, self._thresholds)
            return torch.full_like(logits, -torch.inf).scatter_(1, choose(logits)[:, None], 0.0)

        def stop(so_far: Tensor, scores: Tensor, **more: Any) -> Tensor:
            return so_far.new_full((len(so_far),), take(so_far[:, -1].tolist()), dtype=torch.bool)

        twin.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=count,
            logits_processor=LogitsProcessorList([only_the_chosen]),
            stopping_criteria=StoppingCriteriaList([stop]),
        )

    def activation_sparsity(self) -> float | None:
        return self._applied.sparsity()

    def __str__(self) -> str:
        return "transformers' own loop"


def make_decoder(
    model: Any, batch: int, length: int, compiled: bool | None, thresholds: dict[str, float]
) -> Decoder | StockDecoder:
    """By default blocks are compiled on a GPU."""
    try:
        return Decoder(
            model,
            batch,
            length,
            model.device.type == "cuda" if compiled is None else compiled,
            thresholds,
        )
    except NotStatic as error:
        message = f"Decoding without a static cache or a CUDA graph: {error}."
    warnings.warn(message, FallbackWarning, stacklevel=2)
    return StockDecoder(model, thresholds)
