"""A dry run of a config that is meant for another machine."""

import os
import re

import pytest

from sparsetrain.config.load import load_config
from sparsetrain.training.dry_run import describe_run


def activations_gib(*overrides):
    config = load_config("1.5b", ["data.tokenizer=null", *overrides])
    return float(re.search(r"activations ([\d.]+)", describe_run(config))[1])


def test_memory_is_estimated_for_another_cluster():
    def peak_gib(*overrides):
        cluster = ["train.accelerator=gpu", "train.devices=8", "train.nodes=8"]
        config = load_config("1.5b", ["data.tokenizer=null", *cluster, *overrides])
        return float(re.search(r"per GPU: ([\d.]+) GiB for \w+ on 64", describe_run(config))[1])

    peaks = [peak_gib(f"train.strategy={strategy}") for strategy in ("ddp", "zero1", "zero3")]
    assert peaks == sorted(peaks, reverse=True)
    # ZeRO-3 saves nearly all of the 16 bytes per parameter for weights, gradients and moments.
    assert peaks[0] - peaks[2] > 16 * 1.5e9 / 2**30 * 0.9
    assert peak_gib("train.activation_checkpointing=true") < 0.6 * peaks[0]


def test_the_8b_preset_has_llama_3s_size_and_says_how_many_gpus_it_needs():
    def describe(*overrides):
        return describe_run(load_config("8b", ["data.tokenizer=null", *overrides]))

    alone = describe()
    assert "8,030.3M parameters" in alone
    gpus, gib = re.search(r"needs (\d+) under .* ([\d.]+) GiB each", alone).groups()
    enough = describe(f"train.devices={gpus}", "train.accelerator=gpu")
    assert f"per GPU: {gib} GiB" in enough
    assert "80 GB" not in enough
    assert f"needs {gpus} " in describe(f"train.devices={int(gpus) // 2}", "train.accelerator=gpu")
    assert "Lower train.micro_batch_size" in describe("data.seq_len=131072")


def test_only_zero3_need_not_hold_the_model_in_fp32():
    def peak_bytes(strategy):
        small_steps = ["data.seq_len=128", "train.devices=64", "train.offload=true"]
        config = load_config(
            "8b", ["data.tokenizer=null", f"train.strategy={strategy}", *small_steps]
        )
        return float(re.search(r"per GPU: ([\d.]+) GiB", describe_run(config))[1]) * 2**30

    assert peak_bytes("zero2") == pytest.approx(4 * 8.03e9, rel=0.01)
    assert peak_bytes("zero3") < 8.03e9


@pytest.mark.parametrize(
    ("override", "saved_gib"),
    [
        ("train.batch_size=8", 57.9 - 43.8),
        ("train.batch_size=32", 57.9 - 45.5),
        ("train.strategy=zero2", 50.2 - 38.9),
        ("train.strategy=zero3", 53.0 - 40.6),
        ("model.ffn=relu", 0),
        ("train.activation_checkpointing=true", 0),
    ],
)
def test_recomputing_the_dense_path_saves_what_a_sparse_step_does(override, saved_gib):
    """The figures are the peaks of dense and sparse steps that were measured on an H100."""

    def peak_gib(*overrides):
        sizes = ["data.tokenizer=null", "data.vocab_size=49152", "train.batch_size=8"]
        config = load_config("1.5b", [*sizes, override, *overrides])
        return float(re.search(r"per GPU: ([\d.]+) GiB", describe_run(config))[1])

    difference = peak_gib() - peak_gib("train.recompute_dense_path=true")
    assert difference == pytest.approx(saved_gib, abs=1)


@pytest.mark.parametrize("case", ["1.5b", "1.5b model.gated=false", "8b"])
def test_with_activation_checkpointing_a_sparse_run_needs_no_more_than_a_dense_one(case):
    preset, *overrides = case.split()
    overrides += ["data.tokenizer=null", "train.activation_checkpointing=true"]
    sparse, dense = (
        re.search(r"per GPU: ([\d.]+) GiB", describe_run(load_config(preset, [*overrides, ffn])))[1]
        for ffn in ("model.ffn=sparse", "model.ffn=relu")
    )
    assert sparse == dense


def test_without_slices_the_sparse_path_adds_its_scratch_to_a_checkpointed_run():
    key = "train.activation_checkpointing=true"
    added = activations_gib(key, "train.slice_sparse_path=false") - activations_gib(key)
    assert added == pytest.approx(1.0, abs=0.2)


@pytest.mark.parametrize(
    ("override", "is_sliced"),
    [
        ("model.ffn=sparse", True),
        ("model.ffn=silu", False),
        ("train.slice_sparse_path=false", False),
        ("train.activation_checkpointing=false", False),
    ],
)
def test_a_run_in_slices_is_told_how_to_turn_them_off(override, is_sliced):
    keys = ["data.tokenizer=null", "train.activation_checkpointing=true", override]
    assert (
        "set train.slice_sparse_path=false" in describe_run(load_config("1.5b", keys))
    ) == is_sliced


def test_qk_norm_saves_the_queries_and_keys_once_more():
    # Backward holds one more layer's worth, of 8 × 2048 tokens with 2048 bf16 features each.
    expected = (28 + 1) * 2 * 8 * 2048 * 2048 * 2 / 2**30
    assert activations_gib("model.qk_norm=true") - activations_gib() == pytest.approx(
        expected, abs=0.1
    )


def test_a_pipe_is_read_once_and_local_rank_stays_unset(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    read_end, write_end = os.pipe()
    os.write(write_end, b'{"zero_optimization": {"stage": 3}}')
    os.close(write_end)
    with os.fdopen(read_end):
        overrides = [
            f"train.deepspeed=/dev/fd/{read_end}",
            "train.accelerator=cpu",
            "train.devices=2",
        ]
        assert "zero3 on 2 rank(s)" in describe_run(load_config("smoke", overrides))
    # With this variable set, a later Trainer would wait for ranks that nobody starts.
    assert "LOCAL_RANK" not in os.environ
