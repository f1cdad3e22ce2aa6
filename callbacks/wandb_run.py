"""Create a Weights & Biases (W&B) logger with which no failure of W&B stops a run."""

import contextlib
import logging
import os
import shlex
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from sparsetrain.common.errors import UserError, first_line
from sparsetrain.compat import lightning_internals

# W&B itself would wait 90 seconds at the start, and for ever at the end.
_TIMEOUT_SECONDS = {"init_timeout": 20.0, "finish_timeout": 30.0}
# This is a part of the server's answer to the id of a deleted run, which can never be used again.
_DELETED_RUN = "previously created and deleted"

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

    try:
        return "online" if wandb.login(prompt=False, verify=False) else "offline"
    except Exception as error:  # It may be a malformed key, or a service that does not start.
        log.warning("Warning: W&B could not log in: %s", first_line(error))
        return "offline"


def check_login(mode: str) -> None:
    """Raise a `UserError` if `mode` or WANDB_MODE asks for `online`, and there is no login.

    The server is not asked whether the login is valid, so an outage passes this check.
    """
    if (os.environ.get("WANDB_MODE") if mode == "auto" else mode) != "online":
        return
    import wandb

    try:
        wandb.login(verify=False)  # On a terminal, this asks for a key.
    except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
        reason = first_line(error).partition(". ")[0].rstrip(".")
        raise UserError(
            f"W&B is set to be online, but cannot log in: {reason}. Run `wandb login`, set "
            "WANDB_API_KEY, or set wandb.mode=offline."
        ) from error
    except Exception as error:  # Its service may not start. The logger then falls back.
        log.warning("Warning: W&B could not log in: %s", first_line(error))


def wandb_logger(
    folder: str | Path,
    *,
    project: str | None = None,
    entity: str | None = None,
    name: str | None = None,
    tags: Sequence[str] = (),
    group: str | None = None,
    job_type: str | None = None,
    config: Mapping[str, Any] | None = None,
    mode: str = "auto",
    run_id: str | None = None,
) -> WandbLogger:
    """Return a Lightning logger for W&B, which is offline if there is no connection.

    Args:
        folder: Where W&B keeps its files.
        project, entity, name, tags, group, job_type, config: As in `wandb.init`. W&B's environment
            variables are their defaults. Without those, the project is `sparsetrain` and the group
            is `run_id`.
        mode: `online`, `offline`, `disabled` or `auto`. `auto` follows WANDB_MODE if that is set,
            and is otherwise online exactly when there is a login. `online` needs a login.
        run_id: Online, the same id continues the same W&B run. Offline, each start gets an id of
            its own, because on upload W&B would let a later start replace an earlier one with the
            same id. WANDB_RUN_ID takes its place if that is set.
    """
    mode = resolve_mode(mode)
    Path(folder).mkdir(parents=True, exist_ok=True)
    logger = _FallbackLogger(
        save_dir=folder,
        project=project or os.environ.get("WANDB_PROJECT") or "sparsetrain",
        entity=entity,
        name=name,
        tags=list(tags) or None,
        group=group or os.environ.get("WANDB_RUN_GROUP") or run_id,
        job_type=job_type,
        config=dict(config or {}),
        **_mode_arguments(folder, mode, os.environ.get("WANDB_RUN_ID") or run_id),
    )
    # Lightning always passes this argument, and W&B warns that it is obsolete.
    lightning_internals.wandb_init_arguments(logger).pop("anonymous", None)
    return logger


def _mode_arguments(folder: str | Path, mode: str, run_id: str | None) -> dict[str, Any]:
    """Return the arguments of `wandb.init` that depend on the mode, and announce an offline one."""
    online = mode == "online"
    if not online:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if mode == "offline" and getattr(rank_zero_only, "rank", 0) == 0:
        command = wandb_sync_command(folder)
        log.warning("W&B is offline. To upload the run, log in and call: %s", command)

    defaults = _TIMEOUT_SECONDS | {"silent": not online, "console": "off"}
    resumes = online and run_id is not None and "WANDB_RESUME" not in os.environ
    return {
        "mode": mode,
        "id": run_id if online else None,
        "resume": "allow" if resumes else None,
        "settings": {
            name: value
            for name, value in defaults.items()
            if f"WANDB_{name.upper()}" not in os.environ
        },
    }


class _FallbackLogger(WandbLogger):
    """A logger that tries the next best way whenever W&B cannot start.

    Those are a new id in place of a deleted run's, then offline, and then no W&B at all.
    """

    @property
    def experiment(self) -> Any:
        import wandb

        arguments = lightning_internals.wandb_init_arguments(self)
        if os.environ.get("WANDB_SWEEP_ID"):
            # The agent sets these, and W&B warns if they are passed too.
            arguments.update(project=None, entity=None, id=None)
        has_new_id = False
        while True:
            try:
                return super().experiment
            except Exception as error:  # W&B raises socket errors and many errors of its own.
                reason = first_line(error).rstrip(".")
                if arguments["mode"] == "disabled":
                    raise UserError(f"W&B refuses its settings: {reason}.") from error
                if _DELETED_RUN in reason and not has_new_id:
                    log.warning("This run was deleted in W&B, so it goes on as a new W&B run.")
                    arguments["id"] = uuid.uuid4().hex[:12]
                    has_new_id = True
                    continue
                if isinstance(error, wandb.errors.UsageError):
                    check_login(arguments["mode"])
                log.warning("Warning: W&B could not start %s: %s.", arguments["mode"], reason)
                mode = "disabled" if arguments["mode"] == "offline" else "offline"
                arguments |= _mode_arguments(arguments["dir"], mode, None)


def finish_wandb_run(wandb_run: Any, exit_code: int = 0) -> None:
    """Finish a W&B run, even if W&B's service process is gone."""
    import wandb

    try:
        wandb_run.finish(exit_code)
    except Exception:
        # W&B has told the user. Tear it down now, or its exit hook would fail once more.
        with contextlib.suppress(Exception):
            wandb.teardown(exit_code)


@contextlib.contextmanager
def warn_on_failure(what: str) -> Iterator[None]:
    """Turn an error in the `with` block into a warning that W&B did not get `what`."""
    try:
        yield
    except Exception as error:  # W&B raises socket errors and many errors of its own.
        log.warning("Warning: W&B did not get %s: %s", what, first_line(error))
