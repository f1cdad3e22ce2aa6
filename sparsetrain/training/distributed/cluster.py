"""Which ranks this process stands for, from the config and from what torchrun or SLURM has set."""

import os
import signal
import subprocess

from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import SINGLE_PROCESS, Ranks
from sparsetrain.config.schema import TrainSettings

_LAUNCHERS = (
    "Set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node, or start with torchrun or srun."
)

early_signals: list[int] = []
"""SLURM's warnings that came before training began."""


def _number(*names: str, default: int | None = None) -> int:
    """The first of these environment variables that is set."""
    for name in names:
        if text := os.environ.get(name):
            if not (text.isascii() and text.isdigit()):
                raise UserError(
                    f"The environment variable {name} must be a whole number, not {text!r}."
                )
            return int(text)
    if default is None:
        raise UserError(
            f"A run on several nodes needs the environment variable {names[0]}. {_LAUNCHERS}"
        )
    return default


def _slurm_tasks() -> int:
    """How many tasks srun started. A batch script has a job's task count too, and so has a shell, but each is one."""
    in_shell = "SLURM_PTY_PORT" in os.environ or os.environ.get("SLURM_JOB_NAME") in (
        "bash",
        "interactive",
    )
    if "SLURM_PROCID" not in os.environ or in_shell:
        return 0
    in_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return 0 if in_script else _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)


def _meeting() -> str:
    address, port = os.environ.get("MASTER_ADDR"), None
    if _slurm_tasks():
        from lightning.fabric.plugins.environments import SLURMEnvironment

        nodes = next(
            filter(None, map(os.environ.get, ("SLURM_STEP_NODELIST", "SLURM_NODELIST"))),
            "127.0.0.1",
        )
        address = address or SLURMEnvironment.resolve_root_node_address(nodes)
        port = (
            15000 + _number("SLURM_JOB_ID", default=0) % 10000
        )  # so that jobs on one node do not collide
    if not address:
        raise UserError(
            f"A run on several nodes needs the environment variable MASTER_ADDR. {_LAUNCHERS}"
        )
    host = f"[{address}]" if ":" in address else address
    return f"tcp://{host}:{_number('MASTER_PORT', default=port)}"


def _checked(ranks: Ranks, settings: TrainSettings, launcher: str) -> list[Ranks]:
    if not (ranks.rank < ranks.size and ranks.local_rank < ranks.local_size <= ranks.size):
        raise UserError(
            f"The environment names rank {ranks.rank} (local rank {ranks.local_rank}) of {ranks.size}."
        )
    devices, nodes = (
        settings.devices or ranks.local_size,
        settings.nodes or ranks.size // ranks.local_size,
    )
    if (devices, nodes) != (ranks.local_size, ranks.size // ranks.local_size):
        raise UserError(
            f"{launcher} started {ranks.size} rank(s), {ranks.local_size} on this node, but the config asks for "
            f"train.devices={devices} on train.nodes={nodes}. Set both to null to follow {launcher}."
        )
    return [ranks]


def local_ranks(settings: TrainSettings) -> list[Ranks]:
    """One if this process is a rank itself, and several if it has to start them."""
    if settings.devices == settings.nodes == 1:
        return [SINGLE_PROCESS]
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        size, local_rank = _number("WORLD_SIZE", default=1), _number("LOCAL_RANK", default=0)
        guess = settings.devices or (
            size // (settings.nodes or 1) if "LOCAL_RANK" in os.environ else 1
        )
        local_size = _number("LOCAL_WORLD_SIZE", default=min(guess, size))
        return _checked(
            Ranks(_number("RANK", default=0), size, local_rank, local_size), settings, "torchrun"
        )
    devices, nodes = settings.devices or 1, settings.nodes or 1
    if (tasks := _slurm_tasks()) > 1:
        rank, given = (
            _number("SLURM_PROCID", default=0),
            _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", default=1),
        )
        if tasks > given or devices == 1 or settings.nodes not in (None, given):
            local = _number("SLURM_LOCALID", default=0), -(-tasks // max(given, 1))
            return _checked(Ranks(rank, tasks, *local, _meeting()), settings, "srun")
        node, nodes = rank, tasks  # one task on each node, which starts that node's ranks
    elif (node := _number("NODE_RANK") if nodes > 1 else 0) >= nodes:
        raise UserError(
            f"NODE_RANK is {node}, but train.nodes={nodes} counts from 0 to {nodes - 1}."
        )
    meeting = _meeting() if nodes > 1 else ""
    return [
        Ranks(node * devices + local, nodes * devices, local, devices, meeting)
        for local in range(devices)
    ]


def planned_size(settings: TrainSettings) -> int:
    """The number of ranks, for a config that may be meant for another machine."""
    if settings.devices is None and settings.nodes is None:
        return local_ranks(settings)[0].size
    return (settings.devices or 1) * (settings.nodes or 1)


def slurm_job() -> str | None:
    """The job that this process is part of, as `scontrol` names it."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def await_requeue() -> None:
    """Keep SLURM's warning from killing a run that is still starting, and with it a chain of requeues."""
    if slurm_job():
        signal.signal(signal.SIGUSR1, lambda number, _: early_signals.append(number))


def requeue(job: str) -> None:
    try:
        subprocess.run(
            ["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=120
        )
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise UserError(
            f"The run is saved, but `scontrol requeue {job}` failed: {reason}. Submit it again."
        ) from error
