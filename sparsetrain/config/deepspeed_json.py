"""The config that DeepSpeed gets: ours, with the user's own JSON laid over it."""

import difflib
import json
from typing import Any

from sparsetrain.common.errors import UserError
from sparsetrain.config.schema import TrainSettings

# What a file may not contradict, and the keys of ours that set it.
_OURS = {
    "zero_optimization.stage": "train.strategy",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.batch_size and train.micro_batch_size",
    "gradient_clipping": "train.clip",
    "bf16.enabled": "train.precision",
    "fp16.enabled": "train.precision",
}
_REFUSED = {
    "optimizer": "The optim keys set it.",
    "scheduler": "The optim keys set it.",
    "bfloat16": "Write bf16.",
    "zero_optimization.cpu_offload": "Set train.offload=true.",
    "torch_autocast": "train.precision sets it.",
}
# What Shampoo needs, and the settings that take it away.
_AGAINST_SHAMPOO = {
    "zero_optimization.offload_optimizer.device": ("cpu", "its state on the device"),
    "zero_optimization.offload_param.device": ("cpu", "the weights on the device"),
    "zero_optimization.compute_grad_norm": (
        False,
        "the norm to find gradients that are not finite",
    ),
    "bf16.bf16_master_weights_and_grads": (True, "fp32 weights"),
    "fp16.fp16_master_weights_and_grads": (True, "fp32 weights"),
}
# Left out: it reorders the flat weights, but not the map by which checkpoints, revival and Shampoo find them.
ROUND_ROBIN = "round_robin_gradients"
# DeepSpeed ignores what it does not know at the top level.
_OFTEN_WRITTEN = {key.partition(".")[0] for key in (*_OURS, *_REFUSED)} | {
    "communication_data_type",
    "data_types",
}


def _without_auto(tree: dict[str, Any]) -> dict[str, Any]:
    """Files written for `transformers` leave values to the trainer with "auto"."""
    return {
        k: _without_auto(v) if isinstance(v, dict) else v
        for k, v in tree.items()
        if v not in ("auto", None)
    }


def _find(tree: Any, key: str) -> Any:
    for part in key.split("."):
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = {
        k: _merged(base[k], v)
        for k, v in over.items()
        if isinstance(v, dict) and isinstance(base.get(k), dict)
    }
    return base | over | both


def own_settings(settings: TrainSettings) -> dict[str, Any]:
    """What the user's file sets."""
    if settings.deepspeed is None:
        return {}
    path, stored = settings.deepspeed, settings.deepspeed_json
    own = _without_auto(stored) if isinstance(stored, dict) else None
    if own is None or not all(
        isinstance(own.get(key, {}), dict) for key in ("zero_optimization", "bf16", "fp16")
    ):
        raise UserError(
            f"train.deepspeed: {path} must hold an object, and so must its zero_optimization, bf16, fp16."
        )
    for key, advice in _REFUSED.items():
        if _find(own, key) not in (None, False):
            raise UserError(f"train.deepspeed: remove {key} from {path}. {advice}")
    for key in own.keys() - _OFTEN_WRITTEN:
        if nearest := difflib.get_close_matches(key, _OFTEN_WRITTEN, 1, 0.9):
            raise UserError(
                f"train.deepspeed: DeepSpeed has no key {key}. Did you mean {nearest[0]}?"
            )
    if any(
        _find(own, f"zero_optimization.offload_{what}.device") == "nvme"
        for what in ("optimizer", "param")
    ):
        raise UserError(
            f"train.deepspeed: {path} offloads to NVMe, which our checkpoints cannot follow. Use cpu."
        )
    return own


def check_for_shampoo(settings: TrainSettings) -> None:
    own = own_settings(settings)
    for key, (value, need) in _AGAINST_SHAMPOO.items():
        if _find(own, key) == value:
            raise UserError(
                f"train.deepspeed: {key} is {json.dumps(value)} in {settings.deepspeed}, but optim.name=shampoo needs "
                f"{need}. Remove it, or use optim.name=adamw."
            )


def zero_stage(settings: TrainSettings) -> int:
    """0 if DeepSpeed is not used."""
    own = own_settings(
        settings
    )  # under any strategy, so that a launcher hands its ranks what it read
    if settings.strategy.startswith("zero"):
        return int(settings.strategy[-1])
    if not settings.offload and settings.deepspeed is None:
        return 0
    stage = _find(own, "zero_optimization.stage")
    if stage not in (None, 1, 2, 3):
        raise UserError(
            f"train.deepspeed: the stage must be 1, 2 or 3, not {stage!r}. For none, use train.strategy=ddp."
        )
    return int(stage or 2)


def deepspeed_config(settings: TrainSettings, precision: str, ranks: int) -> dict[str, Any]:
    (micro_batch, accumulation), stage = settings.split(ranks), zero_stage(settings)
    ours: dict[str, Any] = {
        "train_batch_size": settings.batch_size,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": settings.clip,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": ranks > 1,
            "reduce_bucket_size": 200_000_000,  # the default holds a whole small model, so nothing would overlap
            "contiguous_gradients": stage < 3,  # stage 3 copies them into one message anyway
            "memory_efficient_linear": False,  # it would replace F.linear in the whole process, and break graphs
        },
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler on the user's machine
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU twice a micro-batch
    }
    if accumulation > 1:
        ours["data_types"] = {"grad_accum_dtype": "fp32"}
    if settings.offload:
        ours["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    own = own_settings(settings)
    rules = _OURS | (
        {"zero_optimization.offload_optimizer.device": "train.offload"} if settings.offload else {}
    )
    for key, source in rules.items():
        if (theirs := _find(own, key)) not in (None, _find(ours, key)):
            raise UserError(
                f"train.deepspeed: {key} is {json.dumps(theirs)} in {settings.deepspeed}, but "
                f'{json.dumps(_find(ours, key))} by {source}. Change that, or write "auto" in the file.'
            )
    merged = _merged(ours, own)
    merged["zero_optimization"].pop(ROUND_ROBIN, None)
    return merged


def offloads(config: dict[str, Any], what: str) -> bool:
    """`what` is `optimizer` or `param`."""
    return bool(_find(config, f"zero_optimization.offload_{what}.device") == "cpu")
