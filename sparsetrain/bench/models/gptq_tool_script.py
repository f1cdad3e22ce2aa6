"""The program that `bench gptq-tools` times: one tool quantizes a model's folder and saves it.

    python -P gptq_tool_script.py TOOL MODEL WORK DEVICE

It runs by its path, and imports only the tool that it is given, so another tool may live in an
environment without this package. It reads WORK/tokens.safetensors, and writes the model to
WORK/TOOL. WORK/TOOL.safetensors gets the time at which that was done, and the result's logits.
"""

import contextlib
import gc
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

BITS = 4
GROUP_SIZE = 128
_DAMPING = 0.01
_BATCH_TOKENS = 16384


@contextlib.contextmanager
def _quick_imports() -> Iterator[None]:
    """Pause the garbage collector for another tool's imports, as our package does for its own."""
    gc.disable()
    yield
    gc.enable()


def _batch_size(samples: Tensor) -> int:
    return max(1, _BATCH_TOKENS // samples.shape[1])


def _as_records(samples: Tensor) -> Any:
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples]


def _run_ours(model: str, samples: Tensor, out: str, device: str, match: bool = False) -> None:
    from sparsetrain import compress

    compress.quantize(
        model,
        samples,
        out,
        bits=BITS,
        group_size=GROUP_SIZE,
        damping=_DAMPING,
        match_original=match,
        batch_size=_batch_size(samples),
        device=device,
    )


def _run_ours_matching(model: str, samples: Tensor, out: str, device: str) -> None:
    _run_ours(model, samples, out, device, match=True)


def _run_llm_compressor(model: str, samples: Tensor, out: str, device: str) -> None:
    """It takes no device, and works on the first GPU that it sees."""
    with _quick_imports():
        from llmcompressor import oneshot
        from llmcompressor.modifiers.gptq import GPTQModifier

    weights = {"num_bits": BITS, "strategy": "group", "group_size": GROUP_SIZE, "symmetric": True}
    recipe = GPTQModifier(
        config_groups={"all": {"targets": ["Linear"], "weights": weights}},
        ignore=["lm_head"],
        actorder="static",
        dampening_frac=_DAMPING,
    )
    batches = torch.utils.data.DataLoader(_as_records(samples), batch_size=_batch_size(samples))
    oneshot(model=model, dataset=batches, recipe=recipe, output_dir=out)


def _run_gptqmodel(model: str, samples: Tensor, out: str, device: str) -> None:
    """It keeps its own activation order, which like ours needs no `g_idx`."""
    with _quick_imports():
        from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(
        bits=BITS, group_size=GROUP_SIZE, sym=True, damp_percent=_DAMPING, device=device
    )
    loaded = GPTQModel.load(model, config)
    loaded.quantize(_as_records(samples), batch_size=_batch_size(samples))
    loaded.save(out)


TOOLS: dict[str, Callable[[str, Tensor, str, str], None]] = {
    "sparsetrain": _run_ours,
    "sparsetrain-matching": _run_ours_matching,
    "llmcompressor": _run_llm_compressor,
    "gptqmodel": _run_gptqmodel,
}


def _load_result(tool: str, out: str, device: str) -> Any:
    if tool == "gptqmodel":  # Stock `transformers` needs a further package for its format.
        from gptqmodel import GPTQModel

        return GPTQModel.load(out, device=device, backend="gptq_torch")
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(out).to(device)


def main(tool: str, model: str, work: str, device: str) -> None:
    """Quantize and save the model, note the time, and then run the saved model on held-out ids."""
    tokens = load_file(Path(work, "tokens.safetensors"))
    out = str(Path(work, tool))
    TOOLS[tool](model, tokens["samples"], out, device)
    saved_at = torch.tensor(time.time(), dtype=torch.float64)
    with torch.no_grad():
        logits = _load_result(tool, out, device)(tokens["held_out"].to(device)).logits
    save_file({"saved_at": saved_at, "logits": logits.float().cpu()}, f"{out}.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
