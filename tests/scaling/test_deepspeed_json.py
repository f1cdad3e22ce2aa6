"""How a user's own DeepSpeed JSON is read, merged and refused."""

import copy
import json

import pytest
from training_cases import smoke

from sparsetrain import UserError
from sparsetrain.config.deepspeed_json import deepspeed_config
from sparsetrain.config.load import load_config
from sparsetrain.training.dry_run import describe_run
from sparsetrain.training.hardware import choose_strategy


def train_settings(*overrides):
    return load_config("smoke", overrides).train


def test_the_file_is_read_once_for_a_launcher_and_its_ranks(tmp_path):
    (tmp_path / "z.json").write_text('{"zero_optimization": {"reduce_bucket_size": 5}}')
    launcher = train_settings("train.strategy=zero2", f"train.deepspeed={tmp_path}/z.json")
    choose_strategy(launcher, 2)
    (tmp_path / "z.json").unlink()
    deepspeed_config(launcher, "bf16", 2)["zero_optimization"].clear()
    on_a_rank = deepspeed_config(copy.deepcopy(launcher), "bf16", 2)
    assert on_a_rank["zero_optimization"]["reduce_bucket_size"] == 5


def test_auto_values_keep_our_settings(tmp_path):
    zero = {
        "stage": 3,
        "offload_param": {"device": "cpu"},
        "reduce_bucket_size": "auto",
        "overlap_comm": False,
    }
    user_config = {
        "zero_optimization": zero,
        "bf16": {"enabled": "auto"},
        "gradient_clipping": None,
        "train_batch_size": 8,
    }
    (tmp_path / "Z.JSON").write_text(
        json.dumps(user_config, indent=1), encoding="utf-8-sig", newline="\r\n"
    )
    merged = deepspeed_config(
        train_settings(f"train.deepspeed={tmp_path}/Z.JSON", "train.clip=0.5"), "bf16", 2
    )
    assert merged["zero_optimization"]["offload_param"] == {"device": "cpu"}
    assert merged["zero_optimization"]["overlap_comm"] is False
    assert merged["zero_optimization"]["reduce_bucket_size"] > 0
    assert merged["gradient_clipping"] == 0.5
    assert merged["bf16"] == {"enabled": True, "immediate_grad_update": True}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "z.json .*not .*JSON"),
        ("[]", "z.json .*object"),
        ('{"gradient_clipping": 0.3}', "gradient_clipping is 0.3 .*1.0 .*train.clip"),
        ('{"zero_optimization": {"stage": 3}}', "stage is 3 .* 2 .*train.strategy"),
        ('{"fp16": {"enabled": true}}', "fp16.enabled .*train.precision"),
        ('{"gradient_cliping": 0.3}', "gradient_cliping.*gradient_clipping"),
        ('{"zero_optimization": {"cpu_offload": true}}', "train.offload=true"),
        ('{"optimizer": {"type": "Lamb"}}', "remove optimizer"),
        ('{"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}', "NVMe"),
        ('{"zero_optimization": {"overlap_com": true}}', "DeepSpeed refuses.*overlap_com"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(tmp_path, pair, content, message):
    (tmp_path / "z.json").write_text(content)
    with pytest.raises(UserError, match=message):
        pair(smoke, tmp_path / "run", "train.strategy=zero2", f"train.deepspeed={tmp_path}/z.json")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel.autotp_size"),
        ({"sequence_parallel_size": 2, "data_parallel_size": 1}, "sequence_parallel_size"),
        ({"expert_parallel": {"enabled": True}}, "expert_parallel.enabled"),
        ({"pipeline": {"stages": 2}}, "pipeline.stages"),
        ({"hybrid_engine": {"enabled": True}}, "hybrid_engine.enabled"),
    ],
)
def test_a_dry_run_refuses_any_other_parallelism(tmp_path, section, key):
    (tmp_path / "z.json").write_text(json.dumps(section))
    with pytest.raises(UserError, match=f"remove {key} "):
        describe_run(load_config("smoke", [f"train.deepspeed={tmp_path}/z.json"]))


def test_parallelism_that_is_switched_off_is_accepted(tmp_path):
    off = {"tensor_parallel": {"autotp_size": 0}, "hybrid_engine": {"enabled": False}}
    (tmp_path / "z.json").write_text(json.dumps(off))
    assert choose_strategy(train_settings(f"train.deepspeed={tmp_path}/z.json"), 2) == "zero2"


def test_settings_that_deepspeed_refuses_only_together_are_a_user_error(tmp_path, pair):
    (tmp_path / "z.json").write_text(
        '{"zero_optimization": {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}}'
    )
    with pytest.raises(UserError, match="DeepSpeed refuses"):
        pair(smoke, tmp_path / "run", "train.strategy=zero3", f"train.deepspeed={tmp_path}/z.json")
