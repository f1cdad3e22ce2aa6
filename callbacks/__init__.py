"""Lightning callbacks that work in any Trainer.

For each logged step, the logging callbacks together write one row to `metrics.jsonl` in the
Trainer's `default_root_dir`, and to each of the Trainer's loggers. The Trainer's
`log_every_n_steps` sets the interval, in optimizer steps.
"""

from sparsetrain.callbacks.control import SparsityControl
from sparsetrain.callbacks.loss import LossLogger
from sparsetrain.callbacks.sparsity import SparsityLogger
from sparsetrain.callbacks.throughput import ThroughputLogger
from sparsetrain.callbacks.wandb_run import wandb_logger

__all__ = ["LossLogger", "SparsityControl", "SparsityLogger", "ThroughputLogger", "wandb_logger"]
