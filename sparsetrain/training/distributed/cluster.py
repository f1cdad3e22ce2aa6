"""Work out this process's ranks from the config and from the variables of torchrun or SLURM.

This module also requeues a SLURM job that is about to reach its time limit.
"""

import logging
import os
import signal
import subprocess

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import UserError
from sparsetrain.common.ranks import SINGLE_PROCESS, Ranks
from sparsetrain.config.schema import TrainSettings

# The step in which salloc runs its shell, on clusters that open it on a compute node.
_SALLOC_SHELL_STEP_ID = str(0xFFFFFFFA)

signals_before_training: list[int] = []
"""The time-limit warnings that SLURM sent before the training loop could handle them."""

log = logging.getLogger(__name__)


def local_ranks(settings: TrainSettings) -> list[Ranks]:
    """Return the ranks that this process is responsible for.

    There is one if this process is itself a rank, and there are several if it must start them.
    """
    if settings.devices == settings.nodes == 1:
        return [SINGLE_PROCESS]
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return [_check_launched_rank(_torchrun_rank(settings), settings, "torchrun")]

    devices = settings.devices or 1
    tasks = _srun_task_count()
    if tasks > 1:
        task = _env_int("SLURM_PROCID", default=0)
        slurm_nodes = _env_int("SLURM_STEP_NUM_NODES", "SLURM_NNODES", default=1)
        if tasks > slurm_nodes or devices == 1 or settings.nodes not in (None, slurm_nodes):
            # srun started one task for each rank.
            ranks = Ranks(
                rank=task,
                size=tasks,
                local_rank=_env_int("SLURM_LOCALID", default=0),
                local_size=ceil_div(tasks, max(slurm_nodes, 1)),
                init_method=_rendezvous_url(),
            )
            return [_check_launched_rank(ranks, settings, "srun")]
        # srun started one task on each node, and that task starts the node's ranks.
        node_rank = task
        nodes = tasks
    else:
        nodes = settings.nodes or 1
        node_rank = _env_int("NODE_RANK") if nodes > 1 else 0
        if node_rank >= nodes:
            raise UserError(
                f"NODE_RANK is {node_rank}, but with train.nodes={nodes} it must be from 0 to "
                f"{nodes - 1}."
            )

    # On a single node the URL stays empty, and `launch` fills in a file.
    init_method = _rendezvous_url() if nodes > 1 else ""
    return [
        Ranks(
            rank=node_rank * devices + local_rank,
            size=nodes * devices,
            local_rank=local_rank,
            local_size=devices,
            init_method=init_method,
        )
        for local_rank in range(devices)
    ]


def planned_world_size(settings: TrainSettings) -> int:
    """Return the number of ranks of a config, which may be meant for another machine."""
    if settings.devices is None and settings.nodes is None:
        return local_ranks(settings)[0].size
    return (settings.devices or 1) * (settings.nodes or 1)


def _torchrun_rank(settings: TrainSettings) -> Ranks:
    """Read the variables that torchrun sets. Other launchers may set only some of them."""
    world_size = _env_int("WORLD_SIZE", default=1)
    local_rank = _env_int("LOCAL_RANK", default=0)
    if settings.devices:
        likely_local_size = settings.devices
    elif "LOCAL_RANK" in os.environ:
        likely_local_size = world_size // (settings.nodes or 1)
    else:
        likely_local_size = 1
    local_size = _env_int("LOCAL_WORLD_SIZE", default=min(likely_local_size, world_size))
    rank = _env_int("RANK", default=0)
    return Ranks(rank=rank, size=world_size, local_rank=local_rank, local_size=local_size)


def _check_launched_rank(ranks: Ranks, settings: TrainSettings, launcher: str) -> Ranks:
    """Return `ranks` if its numbers are consistent and agree with the config."""
    if not (ranks.rank < ranks.size and ranks.local_rank < ranks.local_size <= ranks.size):
        raise UserError(
            f"The environment names rank {ranks.rank} (local rank {ranks.local_rank}) of "
            f"{ranks.size}, which is inconsistent."
        )
    launched_nodes = ranks.size // ranks.local_size
    devices = settings.devices or ranks.local_size
    nodes = settings.nodes or launched_nodes
    if devices != ranks.local_size or nodes != launched_nodes:
        raise UserError(
            f"{launcher} started {ranks.size} rank(s), {ranks.local_size} on this node, but the "
            f"config asks for train.devices={devices} on train.nodes={nodes}. Set both to null to "
            f"follow {launcher}."
        )
    return ranks


def _srun_task_count() -> int:
    """Return how many tasks srun started, or 0 if this process is not one of them.

    A batch script and an interactive shell see the job's task count too, but are single processes.
    """
    environment = os.environ
    # The tasks that a shell starts with srun inherit its variables and its job's name, but not its
    # terminal.
    in_shell = "SLURM_PTY_PORT" in environment and _has_terminal()
    in_shell |= environment.get("SLURM_STEP_ID") == _SALLOC_SHELL_STEP_ID
    in_script = environment.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environment
    if "SLURM_PROCID" not in environment or in_shell or in_script:
        return 0
    return _env_int("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)


def _has_terminal() -> bool:
    """Return whether this process has a controlling terminal, wherever its streams go."""
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def slurm_binds_gpus() -> bool:
    """Return whether SLURM gives each task GPUs of its own, and hides the node's others from it."""
    # SLURM_TRES_PER_TASK also lists a task's CPUs, as in `cpu=8,gres/gpu=1`.
    resources = os.environ.get("SLURM_TRES_PER_TASK", "")
    return "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in resources


def warn_of_gpu_binding(ranks: Ranks) -> None:
    """Advise against a binding under which a node's tasks cannot see each other's GPUs."""
    if (
        ranks.is_rank_zero
        and ranks.local_size > 1
        and _srun_task_count() > 1
        and slurm_binds_gpus()
    ):
        log.warning(
            "Warning: --gpus-per-task hides the other ranks' GPUs, so NCCL may fail or run slowly. "
            "Use --gpus-per-node=%d instead.",
            ranks.local_size,
        )


def _rendezvous_url() -> str:
    """Return the TCP address of the rendezvous. Under srun it defaults to the job's first node."""
    address = os.environ.get("MASTER_ADDR")
    default_port = None
    if _srun_task_count():
        from lightning.fabric.plugins.environments import SLURMEnvironment

        node_list = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
        address = address or SLURMEnvironment.resolve_root_node_address(node_list or "127.0.0.1")
        # The port depends on the job, so that two jobs on one node do not collide.
        default_port = 15000 + _env_int("SLURM_JOB_ID", default=0) % 10000
    if not address:
        raise _missing_variable_error("MASTER_ADDR")
    host = f"[{address}]" if ":" in address else address  # An IPv6 address needs brackets.
    return f"tcp://{host}:{_env_int('MASTER_PORT', default=default_port)}"


def _env_int(*names: str, default: int | None = None) -> int:
    """Return the first of these variables that is set. Without a default, one of them must be."""
    for name in names:
        if text := os.environ.get(name):
            if not (text.isascii() and text.isdigit()):
                raise UserError(
                    f"The environment variable {name} must be a whole number, not {text!r}."
                )
            return int(text)
    if default is None:
        raise _missing_variable_error(names[0])
    return default


def _missing_variable_error(name: str) -> UserError:
    return UserError(
        f"A run on several nodes needs the environment variable {name}. Set MASTER_ADDR, "
        "MASTER_PORT and NODE_RANK on each node, or start with torchrun or srun."
    )


def slurm_job_id() -> str | None:
    """Return the id that `scontrol` uses for this process's job, or None outside SLURM."""
    if array_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array_id}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def defer_requeue_signal() -> None:
    """In a SLURM job, record SIGUSR1 until the training loop can act on it.

    The signal would otherwise kill a run that is still starting, and end its chain of requeues.
    """
    if slurm_job_id():
        signal.signal(signal.SIGUSR1, lambda number, _: signals_before_training.append(number))


def requeue_slurm_job(job_id: str) -> None:
    """Ask SLURM to run the job again. The run must have been saved."""
    command = ["scontrol", "requeue", job_id]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise UserError(
            f"The run is saved, but `scontrol requeue {job_id}` failed: {reason}. Submit the job "
            "again."
        ) from error
