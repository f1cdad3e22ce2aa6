"""Build DeepSpeed's config from our `train` keys and the user's own JSON in `train.deepspeed`.

A dotted key such as `bf16.enabled` names a value inside DeepSpeed's nested JSON. This module does
not import DeepSpeed.
"""

import difflib
import json
from typing import Any

from sparsetrain.common.errors import UserError
from sparsetrain.config.schema import TrainSettings
from sparsetrain.optim.registry import is_matrix_optimizer

# The user's file may repeat these keys, but not contradict the config keys that set them.
_SET_BY_CONFIG = {
    "zero_optimization.stage": "train.strategy",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.batch_size and train.micro_batch_size",
    "gradient_clipping": "train.clip",
    "bf16.enabled": "train.precision",
    "fp16.enabled": "train.precision",
}

# The user's file may not set these keys. Each comes with what to do instead.
_REFUSED = {
    "optimizer": "The optim keys set it.",
    "scheduler": "The optim keys set it.",
    "bfloat16": "Write bf16.",
    "zero_optimization.cpu_offload": "Set train.offload=true.",
    "torch_autocast": "train.precision sets it.",
}

# A run is data-parallel over all its ranks. A size above 1, or a switch that is on, would make it
# something else.
_PARALLEL_SIZES = (
    "tensor_parallel.autotp_size",
    "tensor_parallel.tp.tp_size",
    "sequence_parallel_size",
    "expert_parallel.autoep_size",
    "pipeline.stages",
)
_PARALLEL_SWITCHES = ("expert_parallel.enabled", "hybrid_engine.enabled", "elasticity.enabled")

# A matrix optimizer cannot work with these values. Each comes with what the optimizer needs.
_REFUSED_WITH_MATRIX_OPTIMIZER = {
    "zero_optimization.offload_optimizer.device": ("cpu", "its state on the device"),
    "zero_optimization.offload_param.device": ("cpu", "the weights on the device"),
    "zero_optimization.compute_grad_norm": (False, "the norm to detect non-finite gradients"),
    "bf16.bf16_master_weights_and_grads": (True, "fp32 weights"),
    "fp16.fp16_master_weights_and_grads": (True, "fp32 weights"),
}

# This key of `zero_optimization` is dropped. It reorders ZeRO's flat weights, but not the mapping
# through which checkpoints, revival and matrix optimizers find them.
ROUND_ROBIN_KEY = "round_robin_gradients"

# DeepSpeed silently ignores an unknown top-level key, so we look for misspellings of these.
_COMMON_TOP_LEVEL_KEYS = {
    *(key.partition(".")[0] for key in (*_SET_BY_CONFIG, *_REFUSED)),
    "communication_data_type",
    "data_types",
}


def deepspeed_config(settings: TrainSettings, precision: str, world_size: int) -> dict[str, Any]:
    """Return the config to give DeepSpeed: our defaults, with the user's JSON merged over them."""
    defaults = _default_config(settings, precision, world_size)
    user_config = user_deepspeed_config(settings)

    set_by_config = dict(_SET_BY_CONFIG)
    if settings.offload:
        set_by_config["zero_optimization.offload_optimizer.device"] = "train.offload"
    for key, config_key in set_by_config.items():
        user_value = _lookup(user_config, key)
        config_value = _lookup(defaults, key)
        if user_value not in (None, config_value):
            raise UserError(
                f"train.deepspeed: {key} is {json.dumps(user_value)} in {settings.deepspeed}, but "
                f"{json.dumps(config_value)} according to {config_key}. Make them agree, or write "
                '"auto" in the file.'
            )

    merged = _merge(defaults, user_config)
    merged["zero_optimization"].pop(ROUND_ROBIN_KEY, None)
    return merged


def _default_config(settings: TrainSettings, precision: str, world_size: int) -> dict[str, Any]:
    micro_batches = settings.micro_batches(world_size)
    stage = zero_stage(settings)
    config: dict[str, Any] = {
        "train_batch_size": settings.batch_size,
        "train_micro_batch_size_per_gpu": micro_batches.size,
        "gradient_accumulation_steps": micro_batches.per_step,
        "gradient_clipping": settings.clip,
        # Where stage 1 accumulates in fp32, the second key frees each bf16 gradient once it has
        # been added. Otherwise it is kept, zeroed and added to in every micro-batch.
        "bf16": {"enabled": precision == "bf16", "immediate_grad_update": True},
        "fp16": {"enabled": precision == "fp16"},
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": world_size > 1,
            # DeepSpeed's default bucket holds all of a small model, so nothing would overlap.
            "reduce_bucket_size": 200_000_000,
            # Stage 3 copies the gradients into one buffer anyway.
            "contiguous_gradients": stage < 3,
            # This option would replace F.linear in the whole process, and cause graph breaks.
            "memory_efficient_linear": False,
        },
        "zero_allow_untested_optimizer": True,
        # Unlike DeepSpeed's CPU Adam, torch's fused AdamW needs no compiler on the user's machine.
        "zero_force_ds_cpu_optimizer": False,
        # The throughput timer causes two host syncs in every micro-batch.
        "timers": {"throughput": {"enabled": False}},
    }
    if micro_batches.per_step > 1:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if settings.offload:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    return config


def user_deepspeed_config(settings: TrainSettings) -> dict[str, Any]:
    """Return what the user's JSON sets, after refusing anything in it that can never work."""
    if settings.deepspeed is None:
        return {}
    path = settings.deepspeed
    parsed = settings.deepspeed_json
    config = _drop_auto_values(parsed) if isinstance(parsed, dict) else None
    sections = ("zero_optimization", "bf16", "fp16")
    if config is None or not all(isinstance(config.get(key, {}), dict) for key in sections):
        raise UserError(
            f"train.deepspeed: {path} must hold an object, and its zero_optimization, bf16 and "
            "fp16 must be objects too."
        )

    for key, advice in _REFUSED.items():
        if _lookup(config, key) not in (None, False):
            raise UserError(f"train.deepspeed: remove {key} from {path}. {advice}")
    other_parallelism = [key for key in _PARALLEL_SIZES if _lookup(config, key) not in (None, 0, 1)]
    other_parallelism += [key for key in _PARALLEL_SWITCHES if _lookup(config, key)]
    if other_parallelism:
        raise UserError(
            f"train.deepspeed: remove {', '.join(other_parallelism)} from {path}. A run is "
            "data-parallel over all its ranks. To shard a large model, use train.strategy=zero3."
        )
    for key in config.keys() - _COMMON_TOP_LEVEL_KEYS:
        if nearest := difflib.get_close_matches(key, _COMMON_TOP_LEVEL_KEYS, n=1, cutoff=0.9):
            raise UserError(
                f"train.deepspeed: DeepSpeed has no key {key}. Did you mean {nearest[0]}?"
            )
    if "nvme" in (offload_device(config, "optimizer"), offload_device(config, "param")):
        raise UserError(
            f"train.deepspeed: {path} offloads to NVMe, which our checkpoints do not support. "
            "Offload to cpu instead."
        )
    return config


def check_optimizer_support(settings: TrainSettings, optimizer_name: str) -> None:
    """Refuse a user's JSON under which the named optimizer cannot work."""
    if not is_matrix_optimizer(optimizer_name):
        return
    user_config = user_deepspeed_config(settings)
    for key, (value, requirement) in _REFUSED_WITH_MATRIX_OPTIMIZER.items():
        if _lookup(user_config, key) == value:
            raise UserError(
                f"train.deepspeed: {key} is {json.dumps(value)} in {settings.deepspeed}, but "
                f"optim.name={optimizer_name} needs {requirement}. Remove that key, or use "
                "optim.name=adamw."
            )


def zero_stage(settings: TrainSettings) -> int:
    """Return the ZeRO stage that the settings ask for, or 0 if they do not use DeepSpeed."""
    # Read the file under any strategy, so that a launcher passes its ranks the cached contents.
    user_config = user_deepspeed_config(settings)
    if settings.strategy.startswith("zero"):
        return int(settings.strategy[-1])
    if not settings.offload and settings.deepspeed is None:
        return 0
    stage = _lookup(user_config, "zero_optimization.stage")
    if stage not in (None, 1, 2, 3):
        raise UserError(
            f"train.deepspeed: the stage must be 1, 2 or 3, not {stage!r}. To train without ZeRO, "
            "use train.strategy=ddp."
        )
    return int(stage or 2)


def offload_device(config: dict[str, Any], target: str) -> Any:
    """Return the device to which a DeepSpeed config offloads `optimizer` or `param`, or None."""
    return _lookup(config, f"zero_optimization.offload_{target}.device")


def _lookup(tree: Any, dotted_key: str) -> Any:
    """Return the value under a dotted key, or None if there is none."""
    for key in dotted_key.split("."):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _drop_auto_values(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a copy without nulls and "auto", which files for `transformers` use for "unset"."""
    return {
        key: _drop_auto_values(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if value not in ("auto", None)
    }


def _merge(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge nested dicts. Where both have a value, that of `overrides` wins."""
    merged = base | overrides
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge(base[key], value)
    return merged
