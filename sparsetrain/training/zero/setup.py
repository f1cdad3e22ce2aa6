"""Make DeepSpeed ready for a run: its import, its global state, and its verdict on a user's JSON."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from sparsetrain.common.errors import UserError
from sparsetrain.config.deepspeed_json import (
    ROUND_ROBIN,
    check_for_shampoo,
    deepspeed_config,
    own_settings,
)
from sparsetrain.config.schema import Config
from sparsetrain.training.hardware import Hardware

log = logging.getLogger(__name__)


def import_deepspeed(device: torch.device) -> Any:
    """DeepSpeed chooses its device on import, and reads its index from the environment."""
    if "deepspeed" not in sys.modules:
        os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    try:
        import deepspeed
    except ImportError as error:
        raise UserError(f"ZeRO needs the deepspeed package, which did not load: {error}") from error
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
        False  # or a CPU run first compiles for a minute
    )
    deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda *_, **__: (
        None
    )  # it prints whatever the log level
    deepspeed.utils.nvtx.enable_nvtx = (
        False  # 500 profiler marks a step, where the host is what ZeRO-3 waits for
    )
    return deepspeed


@contextlib.contextmanager
def restoring_local_rank() -> Iterator[None]:
    """With the one that we set for DeepSpeed, a later trainer in this process would look for other ranks."""
    before = os.environ.get("LOCAL_RANK")
    try:
        yield
    finally:
        os.environ.pop("LOCAL_RANK", None)
        if before is not None:
            os.environ["LOCAL_RANK"] = before


def forget_closed_groups(deepspeed: Any) -> None:
    """It keeps a copy of the first process group that it sees, which an earlier run may have closed."""
    groups = deepspeed.utils.groups
    if groups._WORLD_GROUP is not None:
        try:
            dist.get_backend(groups._WORLD_GROUP)
        except ValueError:
            groups._WORLD_GROUP = None


@restoring_local_rank()
def check_zero(config: Config, hardware: Hardware, ranks: int) -> None:
    """Judge a user's own JSON before any work starts."""
    if (settings := config.train).deepspeed is None:
        return
    if config.optim.name == "shampoo":
        check_for_shampoo(settings)
    if own_settings(settings).get("zero_optimization", {}).get(ROUND_ROBIN):
        log.warning(
            "train.deepspeed: %s is ignored, since it would scramble the weights in checkpoints.",
            ROUND_ROBIN,
        )
    one_rank = deepspeed_config(settings, hardware.precision, ranks)
    del one_rank["train_batch_size"]
    deepspeed = import_deepspeed(hardware.device)
    try:
        deepspeed.DeepSpeedConfig(one_rank)
    except Exception as error:  # assertions, pydantic's errors, and whatever a wrong type causes
        reason = " ".join(line.strip() for line in str(error).splitlines()[:3])
        raise UserError(f"train.deepspeed: DeepSpeed refuses it: {reason}") from error
