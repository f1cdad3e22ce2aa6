"""The Hessian accumulator, `compute_hessians` on streamed models, and stored Hessians."""

import dataclasses
import gc
import importlib
import json
import re
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compress_cases import (
    TEXT,
    hessians_on_ranks,
    reference_hessians,
    relative_distance,
    save_tiny_model,
    token_ids,
)
from models.tiny import padded_batch, tiny_model, tiny_tokenizer
from safetensors.torch import load_file, save_file
from training_cases import contents

from sparsetrain import UserError, compress
from sparsetrain.compress import precompute
from sparsetrain.compress.calibration.calibrator import Calibrator
from sparsetrain.compress.calibration.data import split_samples
from sparsetrain.compress.calibration.hessians import block_path, write_block
from sparsetrain.formats import TwELL
from sparsetrain.models.streamed import StreamedModel, model_fingerprint


def q_proj(block):
    return f"model.layers.{block}.self_attn.q_proj"


def down_proj(block):
    return f"model.layers.{block}.mlp.down_proj"


def compute(model, data, out, **keywords):
    return compress.compute_hessians(model, data, out, device="cpu", **keywords)


def test_the_accumulator_counts_no_padding():
    mask = torch.tensor([[1, 1, 1, 0, 0], [0] * 5, [0, 1, 1, 1, 1]])
    x = torch.randn(3, 5, 4)
    x[mask == 0] = torch.nan
    sequence = torch.randn(6, 4)

    hessian = compress.Hessian.zeros(4)
    hessian.add(x, mask)
    hessian.add(sequence.double())
    hessian.add(TwELL.from_dense(sequence))
    hessian.add(torch.empty(0, 4))
    rows = torch.cat([x[mask == 1], sequence, sequence])
    torch.testing.assert_close(hessian.matrix, rows.T @ rows)
    assert (hessian.tokens, hessian.sequences) == (19, 4)

    with pytest.raises(UserError, match=r"\[..., tokens, 4\]"):
        hessian.add(torch.ones(3, 5))
    with pytest.raises(UserError, match=r"mask .*\(3, 5\), not \(5, 3\)"):
        hessian.add(x, mask.T)


@pytest.mark.parametrize("family", ["llama", "qwen2", "opt", "gpt2", "mixtral", "gemma2"])
def test_streamed_hessians_are_those_of_the_whole_model(tmp_path, family):
    model = save_tiny_model(tmp_path / "model", family)
    stored = compute(tmp_path / "model", token_ids(), tmp_path / "out", batch_size=3)
    expected = reference_hessians(model, token_ids())
    assert {name for name in stored if "experts" not in name} == set(expected)
    for name, matrix in expected.items():
        assert relative_distance(stored[name].matrix, matrix) < 1e-5, name
        assert (stored[name].tokens, stored[name].sequences) == (128, 8)

    # Layers that share an input share one tensor.
    tensor_count = len(load_file(tmp_path / "out/block-00001.safetensors"))
    assert tensor_count == (10 if family == "mixtral" else 4)


def test_each_expert_counts_the_tokens_that_were_routed_to_it(tmp_path, caplog):
    model = save_tiny_model(tmp_path / "model", "mixtral", num_local_experts=16)
    ids = token_ids(1, 4)
    experts = model.model.layers[1].mlp.experts
    arguments = []
    experts.register_forward_pre_hook(lambda _, args: arguments.extend(args))
    model(input_ids=ids)
    hidden_states, chosen_experts, *_ = arguments

    stored = compute(tmp_path / "model", ids, tmp_path / "out")
    for expert in range(16):
        x = hidden_states[(chosen_experts == expert).any(1)].detach()
        gate, up = (x @ experts.gate_up_proj[expert].detach().T).chunk(2, 1)
        for name, rows in (("gate_up_proj", x), ("down_proj", F.silu(gate) * up)):
            hessian = stored[f"model.layers.1.mlp.experts.{expert}.{name}"]
            torch.testing.assert_close(hessian.matrix, rows.T @ rows, atol=1e-4, rtol=1e-4)
            assert hessian.tokens == len(x)
    assert "no token reached" in caplog.text


def test_a_layer_that_runs_twice_sums_both_calls(tmp_path, llama, monkeypatch):
    mlp_class = type(llama.model.model.layers[0].mlp)
    forward = mlp_class.forward
    monkeypatch.setattr(mlp_class, "forward", lambda self, x: forward(self, forward(self, x)))
    hessian = compute(llama.folder, token_ids(), tmp_path)[down_proj(2)]
    expected = reference_hessians(llama.model, token_ids())[down_proj(2)]
    assert hessian.tokens == 256
    assert relative_distance(hessian.matrix, expected) < 1e-5


@pytest.mark.parametrize("left", [False, True])
def test_padding_never_counts(tmp_path, llama, left):
    batch = padded_batch(left=left)
    hessian = compute(llama.model, [batch], tmp_path)[down_proj(2)]
    expected = sum(
        reference_hessians(llama.model, ids[mask == 1][None])[down_proj(2)]
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    )
    assert relative_distance(hessian.matrix, expected) < 1e-5
    assert (hessian.tokens, hessian.sequences) == (20, 4)


def test_a_sparse_models_down_projection_goes_through_twell(tmp_path, monkeypatch):
    model = tiny_model(intermediate_size=512, mlp_bias=True).eval()
    model.model.layers[0].mlp.gate_proj.bias.data.fill_(-2.2)  # Few of its neurons then fire.
    gram = importlib.import_module("sparsetrain.ops.gram")
    twell_gram = gram._cpu_sparse_gram
    twell_widths = []

    def record_width(twell, *arguments):
        twell_widths.append(twell.width)
        return twell_gram(twell, *arguments)

    monkeypatch.setattr(gram, "_cpu_sparse_gram", record_width)
    matrix = compute(model, token_ids(), tmp_path)[down_proj(0)].matrix
    assert twell_widths == [512]
    assert relative_distance(matrix, reference_hessians(model, token_ids())[down_proj(0)]) < 1e-5
    assert torch.equal(matrix, matrix.T)


def test_only_one_block_is_in_memory_at_a_time(tmp_path, llama, monkeypatch):
    sum_hessians = Calibrator.sum_hessians
    loaded_blocks = []
    earlier_matrices = []

    def check_and_sum(self, *arguments, **keywords):
        blocks = self._model.blocks
        loaded_blocks.append([not any(p.is_meta for p in block.parameters()) for block in blocks])
        assert all(reference() is None for reference in earlier_matrices)
        hessians = sum_hessians(self, *arguments, **keywords)
        earlier_matrices.extend(weakref.ref(hessian.matrix) for hessian in hessians.values())
        return hessians

    monkeypatch.setattr(Calibrator, "sum_hessians", check_and_sum)
    gc.disable()  # A Hessian must be freed at once, and not at some later collection.
    try:
        compute(llama.folder, token_ids(), tmp_path / "hessians")
        compress.quantize(
            llama.folder,
            token_ids(),
            tmp_path / "model",
            group_size=8,
            match_original=False,
            device="cpu",
        )
    finally:
        gc.enable()
    one_at_a_time = torch.eye(3, dtype=torch.bool).tolist()
    assert loaded_blocks == one_at_a_time + one_at_a_time


def test_parts_and_interrupted_jobs_add_up_to_the_whole(tmp_path, llama, monkeypatch, caplog):
    caplog.set_level("INFO", "sparsetrain")
    parts_folder = tmp_path / "parts"

    def compute_from_text(out, samples=4, layers=None):
        return compute(llama.folder, TEXT, out, samples=samples, seq_len=16, layers=layers)

    compute_from_text(tmp_path / "whole")
    assert set(compute_from_text(parts_folder, layers=[1])) >= {q_proj(1), down_proj(1)}

    attempted_blocks = []

    def interrupt_second_write(folder, block, *arguments):
        attempted_blocks.append(block)
        if attempted_blocks == [0, 2]:
            raise KeyboardInterrupt
        write_block(folder, block, *arguments)

    monkeypatch.setattr(precompute, "write_block", interrupt_second_write)
    with pytest.raises(KeyboardInterrupt):
        compute_from_text(parts_folder)
    parts = compute_from_text(parts_folder)
    whole = compress.load_hessians(tmp_path / "whole")
    assert attempted_blocks == [0, 2, 2]
    assert re.search(f"Kept .*{re.escape(str(parts_folder))}", caplog.text)
    assert list(parts) == list(whole)
    assert all(torch.equal(parts[name].matrix, whole[name].matrix) for name in whole)

    before = contents(parts_folder)
    with pytest.raises(UserError, match=r"samples \(4 × 16 tokens"):
        compute_from_text(parts_folder, samples=5)
    assert contents(parts_folder) == before


def test_skipped_blocks_are_not_traced(tmp_path, llama, monkeypatch):
    find_input_groups = Calibrator.find_input_groups
    traced_blocks = []

    def record_block(self):
        traced_blocks.append(self._next_block)
        return find_input_groups(self)

    monkeypatch.setattr(Calibrator, "find_input_groups", record_block)
    compute(llama.folder, token_ids(), tmp_path, layers=[2])
    assert traced_blocks == [0, 2]  # Block 0 tells how much disk space is needed.


@pytest.mark.parametrize("sequences", [5, 1])
def test_ranks_share_the_samples(tmp_path, pair, sequences):
    save_tiny_model(tmp_path / "model", "mixtral")
    ids = token_ids(sequences)
    got_hessians = pair.each(hessians_on_ranks, tmp_path / "model", ids, tmp_path / "two")
    assert got_hessians == [True, False]

    one = compute(tmp_path / "model", ids, tmp_path / "one")
    two = compress.load_hessians(tmp_path / "two")
    for name in one:
        torch.testing.assert_close(two[name].matrix, one[name].matrix, atol=1e-3, rtol=1e-4)
        assert (two[name].tokens, two[name].sequences) == (one[name].tokens, sequences)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TEXT, {"samples": 10**5, "seq_len": 32}, r"squares\.txt .* need 3,200,000"),
        (TEXT, {"seq_len": 33}, "32 positions"),
        (TEXT, {"samples": 0}, "samples .* not 0"),
        (token_ids(), {"layers": [3]}, "block 3.* 0 to 2"),
        (token_ids() + 10**4, {}, r"token 10\d\d\d.* 320"),
        (["words"], {}, "tensor of token ids"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, llama, data, options, message):
    with pytest.raises(UserError, match=message):
        compute(llama.folder, data, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_disk_and_the_folder_are_checked_first(tmp_path, llama, monkeypatch):
    with pytest.raises(UserError, match="model's own folder"):
        compute(llama.folder, token_ids(), llama.folder)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="other than Hessians"):
        compute(llama.folder, token_ids(), tmp_path)

    # Each of the 3 blocks has three fp32 Hessians of 16 inputs, and one of 40.
    needed_bytes = 3 * 4 * (3 * 16**2 + 40**2)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed_bytes - 1))
    with pytest.raises(UserError, match=r"GB free.*`layers`"):
        compute(llama.folder, token_ids(), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed_bytes))
    assert len(compute(llama.folder, token_ids(), tmp_path / "out")) == 21


def test_an_input_that_is_not_finite_names_its_layer(tmp_path):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.inf
    with pytest.raises(UserError, match=f"input of {down_proj(1)} is not finite"):
        compute(model, token_ids(), tmp_path)
    assert q_proj(0) in compress.load_hessians(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [("truncated", r"\.safetensors is damaged"), ("missing", rf"1 tensor.*{down_proj(2)}\.weight")],
)
def test_a_damaged_model_is_refused_before_any_block_runs(tmp_path, llama, damage, message):
    folder = Path(shutil.copytree(llama.folder, tmp_path / "model"))
    key = f"{down_proj(2)}.weight"
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shard = folder / weight_map[key]
    if damage == "truncated":
        shard.write_bytes(shard.read_bytes()[:-9])
    else:
        others = {name: tensor.clone() for name, tensor in load_file(shard).items() if name != key}
        save_file(others, shard)
    with pytest.raises(UserError, match=message):
        compute(folder, token_ids(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damaged_foreign_and_newer_hessians_are_refused(tmp_path, llama):
    origin = compute(llama.folder, token_ids(), tmp_path).origin
    path = block_path(tmp_path, 1)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match=r"block-00001.safetensors is damaged"):
        compress.load_hessians(tmp_path)

    write_block(tmp_path, 1, dataclasses.replace(origin, model_digest=""), {}, {})
    with pytest.raises(UserError, match=r"block-00001.safetensors .*another model"):
        compress.load_hessians(tmp_path)

    (tmp_path / "hessians.json").write_text('{"format": "sparsetrain/hessians", "version": 2}')
    with pytest.raises(UserError, match=r"hessians\.json .*version 2"):
        compress.load_hessians(tmp_path)


def test_a_flipped_bit_is_found_by_every_reader_before_any_work(tmp_path, llama):
    folder = tmp_path / "hessians"
    compute(llama.folder, token_ids(), folder)
    path = block_path(folder, 2)
    data = bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    for read in (
        lambda: dict(compress.load_hessians(folder)),
        lambda: compute(llama.folder, token_ids(), folder),
        lambda: compress.quantize(
            llama.folder, None, tmp_path / "out", hessians=folder, group_size=0
        ),
    ):
        with pytest.raises(UserError, match=r"block-00002.safetensors is damaged.*checksum"):
            read()
    assert list(tmp_path.iterdir()) == [folder]


def test_a_second_job_on_the_same_folder_is_refused(tmp_path, llama, monkeypatch):
    def start_another_job_and_write(*arguments):
        with pytest.raises(UserError, match="Another process is writing"):
            compute(llama.folder, token_ids(), tmp_path, layers=[1])
        write_block(*arguments)

    monkeypatch.setattr(precompute, "write_block", start_another_job_and_write)
    compute(llama.folder, token_ids(), tmp_path, layers=[0])
    assert {path.name for path in tmp_path.iterdir()} == {
        "hessians.json",
        "block-00000.safetensors",
    }


def test_version_1_still_opens_and_knows_its_model(tmp_path):
    folder = Path(__file__).parents[1] / "stored" / "hessians-1"
    stored = compress.load_hessians(folder / "hessians")
    fresh = compute(folder / "model", torch.arange(24).view(3, 8), tmp_path)
    assert stored.origin.describe_difference(fresh.origin) is None
    assert list(stored) == list(fresh)
    for name in stored:
        assert relative_distance(stored[name].matrix, fresh[name].matrix) < 1e-5
        assert (stored[name].tokens, stored[name].sequences) == (24, 3)


def test_the_digest_sees_experts_and_settings_but_not_storage_or_dtype(tmp_path):
    def digest(source):
        return model_fingerprint(StreamedModel(source, torch.device("cpu"), torch.float32))

    model = save_tiny_model(tmp_path, "mixtral")
    original = digest(tmp_path)
    assert digest(model) == digest(model.bfloat16()) == original
    model.model.layers[1].mlp.experts.down_proj.data[2] *= 2
    changed_expert = digest(model)
    model.config.rope_parameters["rope_theta"] *= 2
    assert len({original, changed_expert, digest(model)}) == 3


def test_a_head_that_is_tied_in_name_only_is_refused(tmp_path):
    save_tiny_model(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    with pytest.raises(UserError, match="tie_word_embeddings"):
        compute(tmp_path / "model", token_ids(), tmp_path / "out")


def test_samples_start_with_bos_if_the_tokenizer_adds_it():
    tokenizer = tiny_tokenizer()

    def first_tokens():
        return {int(ids[0]) for ids in split_samples(TEXT, tokenizer, 8, 16).calibration}

    assert first_tokens() != {0}
    tokenizer.add_bos_token = True
    assert first_tokens() == {0}
