"""A W&B logger that never stops a run to ask for a login."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

log = logging.getLogger(__name__)


def sync_command(folder: str | Path) -> str:
    return f"wandb sync {shlex.quote(str(Path(folder) / 'wandb'))}/offline-run-*"


def resolve_mode(mode: str) -> str:
    """`auto` follows WANDB_MODE if that is set, and is otherwise online exactly when there is a login."""
    if mode != "auto":
        return mode
    if chosen := os.environ.get("WANDB_MODE"):
        return "offline" if chosen == "dryrun" else chosen
    import wandb

    return "online" if wandb.login(prompt=False, verify=False) else "offline"


def wandb_logger(
    folder: str | Path,
    *,
    project: str = "sparsetrain",
    entity: str | None = None,
    name: str | None = None,
    tags: Sequence[str] = (),
    config: Mapping[str, Any] | None = None,
    mode: str = "auto",
    run_id: str | None = None,
) -> WandbLogger:
    """Return a Lightning logger for W&B that keeps its files in `folder`, and is offline without a login.

    Online, the same `run_id` continues the same run. Offline, W&B would let a later part replace
    an earlier one on sync, so each start gets an id of its own and `run_id` names their group.
    """
    import wandb

    mode = resolve_mode(mode)
    online = mode == "online"
    if not online:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if mode == "offline" and getattr(rank_zero_only, "rank", 0) == 0:
        log.warning("W&B is offline. To upload the run, log in and call: %s", sync_command(folder))
    Path(folder).mkdir(parents=True, exist_ok=True)
    logger = WandbLogger(
        save_dir=folder,
        project=project,
        entity=entity,
        name=name,
        tags=list(tags),
        config=dict(config or {}),
        mode=mode,
        id=run_id if online else None,
        resume="allow" if online and run_id else None,
        group=run_id,
        settings=wandb.Settings(silent=not online, console="off"),
    )
    logger._wandb_init.pop(
        "anonymous", None
    )  # Lightning always passes it, and W&B warns that it is obsolete
    return logger
