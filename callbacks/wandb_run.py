"""Create a Weights & Biases (W&B) logger that never stops a run to ask for a login."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from sparsetrain.compat import lightning_internals

log = logging.getLogger(__name__)


def wandb_sync_command(folder: str | Path) -> str:
    """Return the shell command that uploads the offline W&B runs in `folder`."""
    return f"wandb sync {shlex.quote(str(Path(folder) / 'wandb'))}/offline-run-*"


def resolve_mode(mode: str) -> str:
    """Replace `auto` with WANDB_MODE if that is set, or else with `online` if there is a login."""
    if mode != "auto":
        return mode
    if environment_mode := os.environ.get("WANDB_MODE"):
        return "offline" if environment_mode == "dryrun" else environment_mode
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
    """Return a Lightning logger for W&B, which is offline if there is no login.

    Args:
        folder: Where W&B keeps its files.
        project, entity, name, tags, config: As in `wandb.init`.
        mode: `online`, `offline`, `disabled` or `auto`. `auto` follows WANDB_MODE if that is set,
            and is otherwise online exactly when there is a login.
        run_id: Online, the same id continues the same W&B run. Offline, each start gets an id of
            its own and `run_id` names their group, because on upload W&B would let a later start
            replace an earlier one with the same id.
    """
    import wandb

    mode = resolve_mode(mode)
    online = mode == "online"
    if not online:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if mode == "offline" and getattr(rank_zero_only, "rank", 0) == 0:
        command = wandb_sync_command(folder)
        log.warning("W&B is offline. To upload the run, log in and call: %s", command)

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
    # Lightning always passes this argument, and W&B warns that it is obsolete.
    lightning_internals.remove_wandb_init_argument(logger, "anonymous")
    return logger
