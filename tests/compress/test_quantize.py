"""Whole models through `quantize`, and back through stock transformers."""

import json
import signal
import threading
import time

import pytest
import torch
from compress_cases import (
    TEXT,
    have_same_tensors,
    load_with_transformers,
    perplexity,
    quantize_on_ranks,
    quantize_onto_a_full_disk,
    read_tensors,
    reference_hessians,
    relative_distance,
    save_tiny_model,
    token_ids,
)
from models.tiny import tiny_model
from training_cases import contents

from sparsetrain import UserError, compress
from sparsetrain.compress import pipeline
from sparsetrain.compress.calibration.data import HeldOutSet
from sparsetrain.compress.quantization import method as gptq_method
from sparsetrain.compress.shards import ShardWriter
from sparsetrain.models.quantized import transformers_loads_zero_points

HELD_OUT = token_ids(4, seed=1)


def quantize(model, out, **keywords):
    defaults = {"data": token_ids(), "group_size": 8, "eval_data": HELD_OUT, "device": "cpu"}
    return compress.quantize(model, out=out, **defaults | keywords)


@pytest.mark.parametrize(
    ("family", "options", "packed_count"),
    [
        ("llama", {"symmetric": False}, 14),
        ("llama", {"bits": 8, "group_size": 0, "symmetric": False, "act_order": False}, 14),
        ("qwen2", {"bits": 8, "skip": ["down_proj", "layers.0.self_attn.*"]}, 8),
        ("llama", {"bits": 3, "symmetric": False}, 14),
        ("opt", {"group_size": 0}, 12),
        ("mixtral", {}, 32),
    ],
)
def test_stock_transformers_computes_what_was_reported(tmp_path, family, options, packed_count):
    if not options.get("symmetric", True) and not transformers_loads_zero_points():
        pytest.skip("Stock transformers needs compressed-tensors 0.21 for zero points.")
    model = save_tiny_model(tmp_path / "model", family)
    source_files = contents(tmp_path / "model")
    out = tmp_path / "out"
    report = quantize(tmp_path / "model", out, **options)
    loaded = load_with_transformers(out)
    assert report.perplexity_before == pytest.approx(perplexity(model, HELD_OUT), rel=1e-5)
    assert report.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=1e-5)
    assert report.perplexity_after != report.perplexity_before

    gptq_error = sum(layer.error for layer in report.layers)
    rounding_error = sum(layer.rounding_error for layer in report.layers)
    assert (
        gptq_error
        < rounding_error
        < (0.24 if options.get("bits") == 3 else 0.12) * len(report.layers)
    )

    names = list(read_tensors(out))
    assert sum(name.endswith("_packed") for name in names) == packed_count
    assert not any("g_idx" in name for name in names)
    assert report.bytes_after == sum(path.stat().st_size for path in out.glob("*.safetensors"))
    assert contents(tmp_path / "model") == source_files
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]


@pytest.mark.parametrize("family", ["gpt2", "gpt_bigcode"])
def test_what_cannot_load_packed_gets_its_quantized_values_and_a_warning(tmp_path, family, caplog):
    model = save_tiny_model(tmp_path / "model", family)
    report = quantize(tmp_path / "model", tmp_path / "out", group_size=0, match_original=False)
    assert "full size" in caplog.text
    loaded = load_with_transformers(tmp_path / "out")
    assert report.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=1e-5)

    # This layer is square, so only its values can show that it was taken the right way round.
    name = "transformer.h.0.attn.c_proj"

    def weight_in(model):
        weight = model.get_submodule(name).weight.detach().double()
        return weight.T if family == "gpt2" else weight

    original = weight_in(model)
    quantized = weight_in(loaded)

    # Each row holds whole multiples of its scale, which is the smallest gap between its values.
    gaps = quantized.sort().values.diff()
    steps = quantized / gaps.where(gaps > 1e-6, 1).amin(1, keepdim=True)
    torch.testing.assert_close(steps, steps.round(), atol=1e-3, rtol=0)

    hessian = reference_hessians(model, token_ids())[name]

    def output_norm(matrix):
        return (matrix @ hessian * matrix).sum().sqrt().item()

    expected_error = output_norm(original - quantized) / output_norm(original)
    errors = {layer.name: layer.error for layer in report.layers}
    assert errors[name] == pytest.approx(expected_error, rel=1e-3)


@pytest.mark.parametrize(
    ("sparsity", "options"),
    [("2:4", {}), (0.6, {"symmetric": False, "bits": 3, "match_original": False})],
)
def test_a_pruned_model_keeps_every_zero(tmp_path, llama, sparsity, options):
    pruned = tmp_path / "pruned"
    compress.prune(llama.folder, None, pruned, method="magnitude", sparsity=sparsity, device="cpu")
    quantize(pruned, tmp_path / "both", **options)
    quantized = load_with_transformers(tmp_path / "both").state_dict()
    at_zeros = torch.cat([quantized[name][w == 0] for name, w in read_tensors(pruned).items()])
    assert len(at_zeros) > 4000
    assert not at_zeros.any()


def test_a_block_is_calibrated_on_the_quantized_blocks_before_it(tmp_path, llama, monkeypatch):
    quantize_group = gptq_method.quantize_group
    used_hessians = {}

    def record_hessian(weights, hessian, options):
        used_hessians.update(dict.fromkeys(weights, hessian))
        return quantize_group(weights, hessian, options)

    monkeypatch.setattr(gptq_method, "quantize_group", record_hessian)
    quantize(llama.folder, tmp_path / "out")

    name = "model.layers.2.self_attn.k_proj"
    of_quantized = reference_hessians(load_with_transformers(tmp_path / "out"), token_ids())[name]
    of_original = reference_hessians(llama.model, token_ids())[name]
    assert relative_distance(used_hessians[name].matrix, of_quantized) < 1e-5
    assert relative_distance(used_hessians[name].matrix, of_original) > 1e-2


def test_stored_dtypes_are_kept_and_a_model_in_memory_is_not_changed(tmp_path):
    model = save_tiny_model(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    quantize(tmp_path / "model", tmp_path / "from-folder")
    quantize(model, tmp_path / "from-memory")
    assert have_same_tensors(tmp_path / "from-folder", tmp_path / "from-memory")

    dtypes = {tensor.dtype for tensor in read_tensors(tmp_path / "from-folder").values()}
    assert dtypes == {torch.bfloat16, torch.int32, torch.int64}
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    loaded = load_with_transformers(tmp_path / "from-folder")
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_stored_hessians_take_the_place_of_calibration(tmp_path, llama, monkeypatch):
    hessians = tmp_path / "hessians"
    init_held_out = HeldOutSet.__init__
    held_out_sets = []

    def record_held_out(self, model, ranks, sequences):
        held_out_sets.append(sequences)
        init_held_out(self, model, ranks, sequences)

    def compute_hessians(layers):
        compress.compute_hessians(
            llama.folder, TEXT, hessians, samples=6, seq_len=16, layers=layers, device="cpu"
        )

    def quantize_into(name, data=TEXT, eval_data=None, **keywords):
        return quantize(llama.folder, tmp_path / name, data=data, eval_data=eval_data, **keywords)

    monkeypatch.setattr(HeldOutSet, "__init__", record_held_out)
    compute_hessians(layers=[0, 2])
    with pytest.raises(UserError, match=r"Hessians of block\(s\) 1\."):
        quantize(llama.folder, tmp_path / "out", hessians=hessians)
    compute_hessians(layers=None)

    stored = quantize_into("stored", hessians=hessians)
    fresh = quantize_into("fresh", samples=6, seq_len=16, match_original=False)
    # Only the first block's seven layers get the same inputs in both ways.
    assert stored.layers[:7] == fresh.layers[:7]

    # All three jobs leave the calibration samples out of what they evaluate on.
    quantize_into("same-text", eval_data=TEXT, samples=6, seq_len=16)
    first, *others = held_out_sets
    assert all(torch.equal(torch.cat(first), torch.cat(other)) for other in others)

    without_data = quantize_into("no-data", data=None, hessians=hessians)
    assert without_data.layers == stored.layers
    assert without_data.perplexity_after is None

    fine_tuned = tiny_model("llama", "silu", num_hidden_layers=3)
    fine_tuned.model.layers[1].mlp.up_proj.weight.data *= 1.05
    with pytest.raises(UserError, match="another model"):
        quantize(fine_tuned, tmp_path / "out", hessians=hessians)


def test_an_interrupted_job_keeps_its_finished_blocks(tmp_path, llama, monkeypatch, caplog):
    caplog.set_level("INFO", "sparsetrain")
    out = tmp_path / "out"
    whole = quantize(llama.folder, tmp_path / "whole", skip="o_proj")
    quantize_block = gptq_method.quantize_block
    calls = 0

    def interrupt_third_call(*arguments):
        nonlocal calls
        calls += 1
        if calls == 3:
            raise KeyboardInterrupt
        return quantize_block(*arguments)

    monkeypatch.setattr(gptq_method, "quantize_block", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        quantize(llama.folder, out, skip="o_proj")
    assert not out.exists()
    assert "Kept 2 of 3 blocks" in caplog.text
    with pytest.raises(UserError, match="bits 4, not 8"):
        quantize(llama.folder, out, bits=8, skip="o_proj")

    damaged = next(tmp_path.glob(".out.unfinished/model-00002-*"))
    damaged.write_bytes(b"cut")
    with pytest.raises(UserError, match=r"model-00002-of-00004.safetensors is damaged"):
        quantize(llama.folder, out, skip="o_proj")
    damaged.unlink()

    assert quantize(llama.folder, out, skip=["o_proj"]) == whole
    assert calls == 5  # The deleted block and the interrupted one were quantized again.
    assert have_same_tensors(out, tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


def test_repeated_interrupts_wait_for_the_shard_that_is_being_written(tmp_path, llama, monkeypatch):
    write = ShardWriter.write

    def interrupt_twice_and_write(*arguments):
        for _ in range(2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
        write(*arguments)

    # A shell's background job starts with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardWriter, "write", interrupt_twice_and_write)
        quantize(llama.folder, tmp_path / "out")
    signal.signal(signal.SIGINT, handler)
    kept = sorted(path.name for path in (tmp_path / ".out.unfinished").iterdir())
    assert kept == ["model-00001-of-00004.safetensors", "purpose.json"]
    assert quantize(llama.folder, tmp_path / "out") == quantize(llama.folder, tmp_path / "whole")


def test_a_shard_that_cannot_be_written_fails_every_rank(tmp_path, llama, pair):
    arguments = (quantize_onto_a_full_disk, llama.folder, token_ids(), tmp_path / "out")
    assert pair.each(*arguments, group_size=8) == ["No space left", "No space left"]
    assert not any(tmp_path.iterdir())


def test_an_expert_without_tokens_is_rounded_only_when_allowed(tmp_path):
    save_tiny_model(tmp_path / "model", "mixtral", num_local_experts=16)
    four_tokens = token_ids(1, 4)
    with pytest.raises(UserError, match=r"experts\.\d+\.gate_up_proj: no calibration token"):
        quantize(tmp_path / "model", tmp_path / "out", data=four_tokens)
    with pytest.raises(UserError, match=r"experts.*`symmetric=False`"):
        quantize(tmp_path / "model", tmp_path / "out", symmetric=False)

    report = quantize(tmp_path / "model", tmp_path / "out", data=four_tokens, allow_rounding=True)
    rounded = [layer for layer in report.layers if layer.damping is None]
    assert {layer.tokens for layer in rounded} == {0}
    assert f"{len(rounded)} of them by plain rounding" in str(report)


def test_ranks_quantize_as_one_process_does(tmp_path, llama, pair):
    out = tmp_path / "two"
    report, other_report = pair.each(
        quantize_on_ranks, llama.folder, token_ids(), out, group_size=8, eval_data=HELD_OUT
    )
    assert report == other_report
    loaded = load_with_transformers(out)
    assert report.perplexity_after == pytest.approx(perplexity(loaded, HELD_OUT), rel=1e-5)

    alone = quantize(llama.folder, tmp_path / "one")
    expected_errors = [layer.error for layer in alone.layers]
    assert [layer.error for layer in report.layers] == pytest.approx(expected_errors, rel=0.05)
    with pytest.raises(UserError, match=r"two .*exists"):
        pair(quantize_on_ranks, llama.folder, token_ids(), out, group_size=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 16}, r"down_proj has 40 inputs, .*`group_size` 16 .*Try 8\b"),
        ({"bits": 5}, "`bits` .*3, 4 or 8"),
        ({"damping": float("nan")}, "`damping` .* not nan"),
        ({"skip": ["dwon_proj"]}, "`skip` dwon_proj"),
        ({"skip": ["*"]}, "no layer left"),
        ({"hessians": "nowhere"}, r"nowhere .*hessians\.json"),
        ({"data": TEXT, "samples": 10**5}, r"squares\.txt .*100,000 samples"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, llama, options, message, monkeypatch):
    monkeypatch.setattr(pipeline, "_process_block", lambda *_: pytest.fail("work began"))
    with pytest.raises(UserError, match=message):
        quantize(llama.folder, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_source_cannot_be_overwritten_and_a_result_cannot_be_quantized(tmp_path, llama):
    (tmp_path / "link").symlink_to(llama.folder)
    with pytest.raises(UserError, match=r"link .*model's own folder"):
        quantize(llama.folder, tmp_path / "link")

    quantize(llama.folder, tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["quantization_config"]["ignore"] == ["lm_head"]
    with pytest.raises(UserError, match=r"model is (already )?quantized"):
        quantize(tmp_path / "out", tmp_path / "again")
