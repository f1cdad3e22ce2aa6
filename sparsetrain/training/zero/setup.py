"""Import DeepSpeed for a device, and have it check a user's JSON before any work starts."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from sparsetrain.common.errors import UserError
from sparsetrain.compat import deepspeed_internals
from sparsetrain.config.deepspeed_json import (
    ROUND_ROBIN_KEY,
    check_optimizer_support,
    deepspeed_config,
    user_deepspeed_config,
)
from sparsetrain.config.schema import Config
from sparsetrain.training.hardware import Hardware

log = logging.getLogger(__name__)


def set_deepspeed_device_type(device: torch.device) -> None:
    """Make DeepSpeed choose this type of device, or refuse if it has already chosen another.

    It chooses once in a process, when it is imported. Other libraries import it too: accelerate
    does in every `save_pretrained`.
    """
    deepspeed = sys.modules.get("deepspeed")
    if deepspeed is None:
        os.environ["DS_ACCELERATOR"] = device.type
    elif (chosen := deepspeed.get_accelerator().device_name()) != device.type:
        raise UserError(
            f"ZeRO cannot run on {device.type}, because this process has already imported "
            f"DeepSpeed for {chosen}. Train in a new process, or start this one with "
            f"DS_ACCELERATOR={device.type}."
        )


def import_deepspeed(device: torch.device) -> Any:
    """Import DeepSpeed so that it runs on `device`, and return the module.

    DeepSpeed reads the device's index from LOCAL_RANK. This function sets that variable, so call it
    inside `preserve_local_rank`.
    """
    set_deepspeed_device_type(device)
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    try:
        import deepspeed
    except ImportError as error:
        raise UserError(f"ZeRO needs the deepspeed package, which did not load: {error}") from error
    deepspeed_internals.disable_unwanted_features()
    return deepspeed


@contextlib.contextmanager
def preserve_local_rank() -> Iterator[None]:
    """Restore LOCAL_RANK on exit.

    If the value that we set for DeepSpeed stayed, a later `Trainer` in this process would wait for
    other ranks.
    """
    original = os.environ.get("LOCAL_RANK")
    try:
        yield
    finally:
        os.environ.pop("LOCAL_RANK", None)
        if original is not None:
            os.environ["LOCAL_RANK"] = original


@preserve_local_rank()
def check_deepspeed_config(config: Config, hardware: Hardware, world_size: int) -> None:
    """Refuse a file in `train.deepspeed` that we or DeepSpeed cannot use, if there is a file."""
    settings = config.train
    if settings.deepspeed is None:
        return
    check_optimizer_support(settings, config.optim.name)
    if user_deepspeed_config(settings).get("zero_optimization", {}).get(ROUND_ROBIN_KEY):
        log.warning(
            "train.deepspeed: %s is ignored, since it would scramble the weights in checkpoints.",
            ROUND_ROBIN_KEY,
        )

    merged = deepspeed_config(settings, hardware.precision, world_size)
    # There is no process group yet, so DeepSpeed would check the total batch against one rank.
    del merged["train_batch_size"]
    deepspeed = import_deepspeed(hardware.device)
    try:
        deepspeed.DeepSpeedConfig(merged)
    except Exception as error:
        # DeepSpeed raises assertions, pydantic's errors, and whatever a wrong type causes.
        reason = " ".join(line.strip() for line in str(error).splitlines()[:3])
        raise UserError(f"train.deepspeed: DeepSpeed refuses it: {reason}") from error
