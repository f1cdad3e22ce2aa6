"""Calibration toward the original model's outputs, for GPTQ and for SparseGPT."""

import gc
import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from compress_cases import have_same_tensors, load_with_transformers, relative_distance, token_ids

from sparsetrain import UserError, compress
from sparsetrain.compress import pipeline
from sparsetrain.compress.calibration import matching
from sparsetrain.compress.pruning import sparsegpt
from sparsetrain.compress.pruning.masks import SparsityTarget
from sparsetrain.compress.quantization import gptq
from sparsetrain.compress.quantization import method as gptq_method
from sparsetrain.compress.quantization.grid import QuantizationScheme, min_max_grid
from sparsetrain.compress.reconstruction import MatchedHessian, correct_drift, factorize

IDS = token_ids(32)


def quantize(model, out, **keywords):
    return compress.quantize(model, IDS, out, bits=3, group_size=8, device="cpu", **keywords)


def prune(model, out, **keywords):
    return compress.prune(model, IDS, out, sparsity=0.4, device="cpu", **keywords)


def test_the_offsets_aim_both_solvers_at_the_least_squares_weights():
    x = torch.randn(1000, 160) @ (torch.eye(160) + torch.randn(160, 160) / 16)
    weight = torch.randn(24, 160)
    drift = x @ torch.randn(160, 24) / 4 + torch.randn(1000, 24)
    # Two halves that agree show no noise, so the correction is not shrunk.
    hessian = MatchedHessian(x.T @ x, drifts={"layer": (x.T @ drift / 2).expand(2, -1, -1)})
    factor = factorize(hessian.matrix, 0.01, act_order=True)
    offsets, shift = correct_drift(["layer"], hessian, factor)

    damped = hessian.matrix + 0.01 * hessian.matrix.diagonal().mean() * torch.eye(160)
    best = weight + torch.linalg.solve(damped.double(), (x.T @ drift).double()).T.float()
    assert relative_distance(weight + shift, best) < 1e-4

    # One value that rounds the other way changes the rest of its row, so not all rows must agree.
    scheme = QuantizationScheme(bits=4, group_size=32)
    grid = min_max_grid(best, scheme)
    codes = gptq.solve(weight, grid, factor, scheme, offsets)
    assert (codes == gptq.solve(best, grid, factor, scheme)).all(1).float().mean() > 0.8

    rest = hessian.matrix.diagonal(), factor, SparsityTarget(0.5)
    [pruned] = sparsegpt.solve([weight], *rest, offsets)
    assert relative_distance(pruned, sparsegpt.solve([best], *rest)[0]) < 1e-3


def test_a_correction_that_fits_only_noise_is_left_out():
    x = torch.randn(2, 2000, 200)
    change = torch.randn(200, 8) / 4
    drift = torch.cat([x @ change, torch.zeros(2, 2000, 8)], 2) + torch.randn(2, 2000, 16)
    hessian = MatchedHessian((x.mT @ x).sum(0), drifts={"layer": x.mT @ drift})
    shift = correct_drift(["layer"], hessian, factorize(hessian.matrix, 0.01, act_order=True)).shift
    assert relative_distance(shift[:8], change.T) < 0.2
    least_squares = torch.linalg.lstsq(x.flatten(0, 1), drift.flatten(0, 1)).solution.T
    assert shift[8:].norm() < 0.2 * least_squares[8:].norm()


def test_a_token_with_a_huge_output_is_scaled_down():
    output = torch.ones(2, 5, 4)
    output[0, 0] *= 300
    assert (output * matching._token_scales(output)).amax(2).tolist() == [
        pytest.approx([3, 1, 1, 1, 1]),
        [1, 1, 1, 1, 1],
    ]


@torch.no_grad()
def input_of(model, name):
    inputs = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, x: inputs.append(x[0])):
        model(input_ids=IDS)
    return inputs[0].flatten(0, 1)


@torch.no_grad()
def test_the_drifts_are_those_between_the_two_whole_models(tmp_path, llama, monkeypatch):
    quantize_group = gptq_method.quantize_group
    hessians = {}

    def record_hessian(weights, hessian, options):
        hessians.update(dict.fromkeys(weights, hessian))
        return quantize_group(weights, hessian, options)

    monkeypatch.setattr(gptq_method, "quantize_group", record_hessian)
    quantize(llama.folder, tmp_path / "out", batch_size=12)
    quantized = load_with_transformers(tmp_path / "out")

    def difference_before(name):
        return input_of(llama.model, name) - input_of(quantized, name)

    # The outputs of the last two layers are added to the residual stream, whose error counts too.
    for layer, stream in [
        ("self_attn.k_proj", None),
        ("mlp.up_proj", None),
        ("self_attn.o_proj", "input_layernorm"),
        ("mlp.down_proj", "post_attention_layernorm"),
    ]:
        name = f"model.layers.1.{layer}"
        x = input_of(quantized, name)
        drift = difference_before(name) @ llama.model.get_submodule(name).weight.T
        if stream:
            drift += difference_before(f"model.layers.1.{stream}")
        assert relative_distance(hessians[name].matrix, x.T @ x) < 1e-5
        assert relative_distance(hessians[name].drifts[name].sum(0), x.T @ drift) < 1e-3


@pytest.mark.parametrize(
    ("command", "dtype"), [(quantize, "fp32"), (quantize, "bf16"), (prune, "fp32")]
)
@torch.no_grad()
def test_by_default_the_predictions_stay_closer_to_the_original(tmp_path, llama, command, dtype):
    def divergence(name, **options):
        command(llama.folder, tmp_path / name, dtype=dtype, **options)
        ours, original = (
            model(input_ids=token_ids(32, seed=1)).logits.log_softmax(-1)
            for model in (load_with_transformers(tmp_path / name), llama.model)
        )
        return F.kl_div(ours, original, reduction="sum", log_target=True)

    assert divergence("default") < 0.9 * divergence("plain", match_original=False)


def test_only_one_block_and_its_sums_are_in_memory_at_a_time(tmp_path, llama, monkeypatch):
    sum_matched = matching.MatchingCalibrator._sum_matched
    earlier_sums = []

    def check_and_sum(self, *arguments):
        blocks = self._model.blocks
        assert sum(not any(p.is_meta for p in block.parameters()) for block in blocks) == 1
        assert all(reference() is None for reference in earlier_sums[:-1])
        hessian = sum_matched(self, *arguments)
        earlier_sums.append(weakref.ref(hessian.matrix))
        return hessian

    monkeypatch.setattr(matching.MatchingCalibrator, "_sum_matched", check_and_sum)
    gc.disable()  # They must be freed at once, and not at some later collection.
    try:
        quantize(llama.folder, tmp_path / "out")
    finally:
        gc.enable()
    assert len(earlier_sums) == 3 * 4


def test_a_job_that_the_first_release_began_goes_on_without_matching(tmp_path, llama, monkeypatch):
    process_block = pipeline._process_block

    def stop_at_second_block(method, data, shards, block, on_progress):
        if block == 1:
            raise KeyboardInterrupt
        return process_block(method, data, shards, block, on_progress)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "_process_block", stop_at_second_block)
        quantize(llama.folder, tmp_path / "out", match_original=False)
    path = tmp_path / ".out.unfinished/purpose.json"
    settings = json.loads(path.read_text())
    del settings["match_original"]
    path.write_text(json.dumps(settings))

    with pytest.raises(UserError, match="match_original False, not True"):
        quantize(llama.folder, tmp_path / "out", match_original=True)
    quantize(llama.folder, tmp_path / "out")
    quantize(llama.folder, tmp_path / "plain", match_original=False)
    assert have_same_tensors(tmp_path / "out", tmp_path / "plain")


@pytest.mark.parametrize("options", [{"hessians": "stored"}, {"method": "wanda"}])
def test_matching_is_refused_where_it_cannot_work(tmp_path, llama, options):
    with pytest.raises(UserError, match=f"match.original.*{next(iter(options))}"):
        prune(llama.folder, tmp_path / "out", match_original=True, **options)
