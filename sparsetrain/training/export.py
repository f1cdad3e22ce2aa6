"""Write a run's checkpoint, or any other model, as a stock Hugging Face folder."""

from pathlib import Path

import torch

from sparsetrain.models.save import check_destination, save_model
from sparsetrain.training.opening import find_saved, open_model, open_tokenizer


def export(source: str, out: Path, dtype: torch.dtype | None) -> str:
    """Returns a sentence on what was written."""
    check_destination(out)
    saved, tokenizer = find_saved(source), open_tokenizer(source)
    model = open_model(saved.path if saved else source, dtype=dtype)
    save_model(model, tokenizer, out)
    what = f"step {saved.step:,} of {saved.folder.path}" if saved else source
    activation = f", {model.config.hidden_act}" if hasattr(model.config, "hidden_act") else ""
    return f"Wrote {what} to {out}: {type(model).__name__}{activation}, {str(model.dtype).removeprefix('torch.')}."
