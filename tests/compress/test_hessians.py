"""The accumulator, and Hessians from streamed models."""

import dataclasses
import gc
import importlib
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from compress_cases import TEXT, distance, hessians_on_ranks, hooked_hessians, saved, token_ids
from models.tiny import padded, tiny_model, tiny_tokenizer
from safetensors.torch import load_file, save_file
from training_cases import contents

from sparsetrain import UserError, compress
from sparsetrain.compress import hessian_files
from sparsetrain.compress.calibration import Calibration
from sparsetrain.compress.samples import draw
from sparsetrain.formats import TwELL
from sparsetrain.models.fingerprint import fingerprint
from sparsetrain.models.streamed import StreamedModel

Q, DOWN = "model.layers.{}.self_attn.q_proj", "model.layers.{}.mlp.down_proj"


def compute(model, data, out, **keywords):
    return compress.compute_hessians(model, data, out, device="cpu", **keywords)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved(folder, num_hidden_layers=3)


def test_the_accumulator_counts_no_padding():
    x, mask = torch.randn(3, 5, 4), torch.tensor([[1, 1, 1, 0, 0], [0] * 5, [0, 1, 1, 1, 1]])
    x[mask == 0] = torch.nan
    hessian, more = compress.Hessian.zeros(4), torch.randn(6, 4)
    hessian.add(x, mask)
    hessian.add(more.double())
    hessian.add(TwELL.from_dense(more))
    hessian.add(torch.empty(0, 4))
    rows = torch.cat([x[mask == 1], more, more])
    torch.testing.assert_close(hessian.matrix, rows.T @ rows)
    assert (hessian.tokens, hessian.sequences) == (19, 4)
    with pytest.raises(UserError, match=r"takes \[..., tokens, 4\]"):
        hessian.add(torch.ones(3, 5))
    with pytest.raises(UserError, match="one entry for each token"):
        hessian.add(x, mask.T)


@pytest.mark.parametrize("family", ["llama", "qwen2", "opt", "gpt2", "mixtral", "gemma2"])
def test_streamed_hessians_are_those_of_the_whole_model(tmp_path, family):
    model, ids = saved(tmp_path / "model", family), token_ids()
    found = compute(tmp_path / "model", ids, tmp_path / "out", batch_size=3)
    wanted = hooked_hessians(model, ids)
    assert {name for name in found if "experts" not in name} == set(wanted)
    for name, matrix in wanted.items():
        assert distance(found[name].matrix, matrix) < 1e-5, name
        assert (found[name].tokens, found[name].sequences) == (128, 8)
    assert len(load_file(tmp_path / "out/block-00001.safetensors")) == (
        10 if family == "mixtral" else 4
    )


def test_each_expert_counts_the_tokens_that_it_was_given(tmp_path, caplog):
    model, ids, given = (
        saved(tmp_path / "model", "mixtral", num_local_experts=16),
        token_ids(1, 4),
        [],
    )
    experts = model.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: given.extend(args))
    model(input_ids=ids)
    found = compute(tmp_path / "model", ids, tmp_path / "out")
    for expert in range(16):
        x = given[0][(given[1] == expert).any(1)].detach()
        gate, up = (x @ experts.gate_up_proj[expert].detach().T).chunk(2, 1)
        for name, rows in (("gate_up_proj", x), ("down_proj", torch.nn.functional.silu(gate) * up)):
            hessian = found[f"model.layers.1.mlp.experts.{expert}.{name}"]
            torch.testing.assert_close(hessian.matrix, rows.T @ rows, atol=1e-4, rtol=1e-4)
            assert hessian.tokens == len(x)
    assert "no token reached" in caplog.text


def test_a_layer_that_runs_twice_sums_both_calls(tmp_path, llama, monkeypatch):
    mlp = type(llama[1].model.layers[0].mlp)
    once = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: once(self, once(self, x)))
    found, wanted = compute(llama[0], token_ids(), tmp_path), hooked_hessians(llama[1], token_ids())
    assert found[DOWN.format(2)].tokens == 256
    assert distance(found[DOWN.format(2)].matrix, wanted[DOWN.format(2)]) < 1e-5


@pytest.mark.parametrize("left", [False, True])
def test_padding_never_counts(tmp_path, llama, left):
    batch = padded(left=left)
    found = compute(llama[1], [batch], tmp_path)[DOWN.format(2)]
    rows = [
        ids[mask == 1][None]
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    assert (
        distance(found.matrix, sum(hooked_hessians(llama[1], ids)[DOWN.format(2)] for ids in rows))
        < 1e-5
    )
    assert (found.tokens, found.sequences) == (20, 4)


def test_a_sparse_models_down_projection_goes_through_twell(tmp_path, monkeypatch):
    model, packed = tiny_model(intermediate_size=512, mlp_bias=True).eval(), []
    model.model.layers[0].mlp.gate_proj.bias.data.fill_(-2.2)
    gram = importlib.import_module("sparsetrain.ops.gram")
    by_entries = gram._by_entries
    monkeypatch.setattr(
        gram, "_by_entries", lambda h, *rest: (packed.append(h), by_entries(h, *rest))
    )
    found = compute(model, token_ids(), tmp_path)[DOWN.format(0)].matrix
    assert [h.width for h in packed] == [512]
    assert distance(found, hooked_hessians(model, token_ids())[DOWN.format(0)]) < 1e-5
    assert torch.equal(found, found.T)


def test_only_one_block_is_in_memory_at_a_time(tmp_path, llama, monkeypatch):
    hessians, loaded, earlier = Calibration.hessians, [], []

    def watched(self, *arguments):
        loaded.append(
            [not any(p.is_meta for p in block.parameters()) for block in self._model.blocks]
        )
        assert not any(reference() is not None for reference in earlier)
        found = hessians(self, *arguments)
        earlier.extend(weakref.ref(hessian.matrix) for hessian in found.values())
        return found

    monkeypatch.setattr(Calibration, "hessians", watched)
    gc.disable()
    try:
        compute(llama[0], token_ids(), tmp_path / "hessians")
        compress.quantize(llama[0], token_ids(), tmp_path / "model", group_size=8, device="cpu")
    finally:
        gc.enable()
    assert loaded == 2 * torch.eye(3, dtype=torch.bool).tolist()


def test_parts_and_interrupted_jobs_add_up_to_the_whole(tmp_path, llama, monkeypatch, caplog):
    caplog.set_level("INFO", "sparsetrain")
    options = {"samples": 4, "seq_len": 16}
    compute(llama[0], TEXT, tmp_path / "whole", **options)
    assert set(compute(llama[0], TEXT, tmp_path / "parts", layers=[1], **options)) >= {
        Q.format(1),
        DOWN.format(1),
    }
    written, write = [], hessian_files.write_block

    def interrupted(folder, block, *rest):
        written.append(block)
        if written == [0, 2]:
            raise KeyboardInterrupt
        write(folder, block, *rest)

    monkeypatch.setattr(hessian_files, "write_block", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compute(llama[0], TEXT, tmp_path / "parts", **options)
    parts, whole = (
        compute(llama[0], TEXT, tmp_path / "parts", **options),
        compress.load_hessians(tmp_path / "whole"),
    )
    assert written == [0, 2, 2]
    assert "Kept the finished blocks" in caplog.text
    assert list(parts) == list(whole)
    assert all(torch.equal(parts[name].matrix, whole[name].matrix) for name in whole)
    before = contents(tmp_path / "parts")
    with pytest.raises(UserError, match=r"other samples \(4 × 16 tokens"):
        compute(llama[0], TEXT, tmp_path / "parts", samples=5, seq_len=16)
    assert contents(tmp_path / "parts") == before


def test_skipped_blocks_are_not_probed(tmp_path, llama, monkeypatch):
    probed, real = [], Calibration.groups
    monkeypatch.setattr(
        Calibration, "groups", lambda self: probed.append(self._block) or real(self)
    )
    compute(llama[0], token_ids(), tmp_path, layers=[2])
    assert probed == [0, 2]  # the first tells how much disk is needed


@pytest.mark.parametrize("sequences", [5, 1])
def test_ranks_share_the_samples(tmp_path, pair, sequences):
    saved(tmp_path / "model", "mixtral")
    assert pair.each(
        hessians_on_ranks, tmp_path / "model", token_ids(sequences), tmp_path / "two"
    ) == [True, False]
    one, two = (
        compute(tmp_path / "model", token_ids(sequences), tmp_path / "one"),
        compress.load_hessians(tmp_path / "two"),
    )
    for name in one:
        torch.testing.assert_close(two[name].matrix, one[name].matrix, atol=1e-3, rtol=1e-4)
        assert (two[name].tokens, two[name].sequences) == (one[name].tokens, sequences)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            TEXT,
            {"samples": 10**5, "seq_len": 32},
            r"Too little calibration text: .* need 3,200,000",
        ),
        (TEXT, {"seq_len": 33}, "only 32 positions"),
        (TEXT, {"samples": 0}, "samples must be a positive"),
        (token_ids(), {"layers": [3]}, "blocks are 0 to 2"),
        (token_ids() + 10**4, {}, "holds the token"),
        (["words"], {}, "must be a tensor of token ids"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, llama, data, options, message):
    with pytest.raises(UserError, match=message):
        compute(llama[0], data, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_disk_and_the_folder_are_checked_first(tmp_path, llama, monkeypatch):
    with pytest.raises(UserError, match="the model's own folder"):
        compute(llama[0], token_ids(), llama[0])
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="something other than Hessians"):
        compute(llama[0], token_ids(), tmp_path)
    needed, usage = 3 * 4 * (3 * 16**2 + 40**2), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed - 1))
    with pytest.raises(UserError, match="--layers computes a part"):
        compute(llama[0], token_ids(), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed))
    assert len(compute(llama[0], token_ids(), tmp_path / "out")) == 21


def test_an_input_that_is_not_finite_names_its_layer(tmp_path):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.inf
    with pytest.raises(UserError, match=f"input of {DOWN.format(1)} is not finite"):
        compute(model, token_ids(), tmp_path)
    assert Q.format(0) in compress.load_hessians(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"), [("cut", "safetensors is damaged"), ("lost", "lacks 1 tensor")]
)
def test_a_damaged_model_is_refused_before_any_block_runs(tmp_path, llama, damage, message):
    folder = Path(shutil.copytree(llama[0], tmp_path / "model"))
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    file = folder / places[key := f"{DOWN.format(2)}.weight"]
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-9])
    else:
        save_file(
            {name: tensor.clone() for name, tensor in load_file(file).items() if name != key}, file
        )
    with pytest.raises(UserError, match=message):
        compute(folder, token_ids(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damaged_foreign_and_newer_hessians_are_refused(tmp_path, llama):
    origin = compute(llama[0], token_ids(), tmp_path).origin
    file = hessian_files.block_file(tmp_path, 1)
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(UserError, match=r"block-00001.safetensors is damaged"):
        compress.load_hessians(tmp_path)
    hessian_files.write_block(tmp_path, 1, dataclasses.replace(origin, model_digest=""), {}, {})
    with pytest.raises(UserError, match="comes from another model"):
        compress.load_hessians(tmp_path)
    (tmp_path / "hessians.json").write_text('{"format": "sparsetrain/hessians", "version": 2}')
    with pytest.raises(UserError, match="Upgrade sparsetrain"):
        compress.load_hessians(tmp_path)


def test_version_1_still_opens_and_knows_its_model(tmp_path):
    folder = Path(__file__).parents[1] / "stored" / "hessians-1"
    stored, anew = (
        compress.load_hessians(folder / "hessians"),
        compute(folder / "model", torch.arange(24).view(3, 8), tmp_path),
    )
    assert stored.origin.difference(anew.origin) is None
    assert list(stored) == list(anew)
    for name in stored:
        assert distance(stored[name].matrix, anew[name].matrix) < 1e-5
        assert (stored[name].tokens, stored[name].sequences) == (24, 3)


def test_the_digest_sees_experts_and_settings_but_not_how_a_model_is_held(tmp_path):
    def digest(source):
        return fingerprint(StreamedModel(source, torch.device("cpu"), torch.float32))

    model = saved(tmp_path, "mixtral")
    digests = [digest(tmp_path)]
    assert digest(model) == digest(model.bfloat16()) == digests[0]
    model.model.layers[1].mlp.experts.down_proj.data[2] *= 2
    digests.append(digest(model))
    model.config.rope_parameters["rope_theta"] *= 2
    assert len({*digests, digest(model)}) == 3


def test_a_head_that_is_tied_in_name_only_is_refused(tmp_path):
    saved(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    with pytest.raises(UserError, match="but they differ"):
        compute(tmp_path / "model", token_ids(), tmp_path / "out")


def test_samples_start_as_the_tokenizer_starts_a_text():
    tokenizer = tiny_tokenizer()
    assert {int(ids[0]) for ids in draw(TEXT, tokenizer, 8, 16).calibration} != {0}
    tokenizer.add_bos_token = True
    assert {int(ids[0]) for ids in draw(TEXT, tokenizer, 8, 16).calibration} == {0}
