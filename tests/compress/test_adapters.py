"""The adapters against stand-ins, and against the real packages where those are installed."""

import sys
from types import SimpleNamespace

import pytest
import torch
from models.tiny import VOCABULARY, tiny_model, tiny_tokenizer
from torch import nn
from transformers.pytorch_utils import Conv1D

from sparsetrain import UserError, ops
from sparsetrain.compress.adapters import patch_gptqmodel, patch_llm_compressor

LLM_COMPRESSOR, GPTQMODEL = "llmcompressor.modifiers.gptq.base", "gptqmodel.quantization.gptq"
PATCHES = {LLM_COMPRESSOR: patch_llm_compressor, GPTQMODEL: patch_gptqmodel}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def xtx(x):
    rows = x.double().reshape(-1, x.shape[-1])
    return (rows.T @ rows).float()


def assert_same(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert (ours - theirs).norm() <= 2e-6 * theirs.norm()


@pytest.fixture
def grams(monkeypatch):
    """The type of each input that `ops.gram` has had."""
    seen, gram = [], ops.gram
    monkeypatch.setattr(ops, "gram", lambda x, *out: seen.append(x.dtype) or gram(x, *out))
    return seen


def stand_in(monkeypatch, module, **names):
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**names))
    return sys.modules[module]


def real(monkeypatch, module):
    """The installed module, whose patch is undone after the test."""
    pytest.importorskip(module.partition(".")[0])
    found = pytest.importorskip(module)
    owner, name = (
        (found.GPTQ, "compute_hessian_xtx")
        if module == GPTQMODEL
        else (found, "accumulate_hessian")
    )
    monkeypatch.setattr(owner, name, getattr(owner, name))
    return found


@pytest.fixture(params=["stand-in", "real"])
def compressor(request, monkeypatch):
    def accumulate(inp, module, hessian, num_samples):
        return hessian.add_(xtx(inp), alpha=2), num_samples.add_(1 if inp.dim() == 2 else len(inp))

    if request.param == "real":
        return real(monkeypatch, LLM_COMPRESSOR)
    return stand_in(monkeypatch, LLM_COMPRESSOR, accumulate_hessian=accumulate)


@pytest.fixture
def gptq(monkeypatch):
    class GPTQ:
        staging = torch.float32

        def preferred_staging_dtype(self, input_dtype, device):
            return self.staging

        def compute_hessian_xtx(self, matrix):
            return xtx(matrix.to(self.staging))

    return stand_in(monkeypatch, GPTQMODEL, GPTQ=GPTQ).GPTQ


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7, 24), (3, 7, 24), (2, 3, 7, 24), (0, 24)])
@pytest.mark.parametrize("layer", [nn.Linear, Conv1D])
def test_llm_compressor_scales_and_counts_as_before(compressor, grams, layer, shape, dtype):
    x, start = torch.randn(shape).to(dtype), xtx(torch.randn(5, 24))
    expected = compressor.accumulate_hessian(x, layer(24, 24), start.clone(), torch.tensor(5.0))
    patch_llm_compressor()
    hessian, count = compressor.accumulate_hessian(x, layer(24, 24), start, torch.tensor(5.0))
    assert hessian is start and count == expected[1] and grams == [dtype]
    assert_same(hessian, expected[0])


@pytest.mark.parametrize(
    "compressor", ["stand-in"], indirect=True
)  # 0.15.0 itself fails on a Conv2d
@pytest.mark.parametrize(
    ("layer", "dtype"), [(nn.Conv2d(4, 4, 1), torch.float32), (nn.Linear(4, 4), torch.float64)]
)
def test_llm_compressor_keeps_what_is_not_covered(compressor, grams, layer, dtype):
    x = torch.randn(4, 4, 4, 4, dtype=dtype)
    expected = compressor.accumulate_hessian(x, layer, torch.zeros(4, 4), torch.zeros(()))
    patch_llm_compressor()
    found = compressor.accumulate_hessian(x, layer, torch.zeros(4, 4), torch.zeros(()))
    assert all(map(torch.equal, found, expected)) and not grams


def test_a_failed_product_leaves_the_sums_as_they_were(compressor, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    patch_llm_compressor()
    monkeypatch.setattr(ops, "gram", run_out)
    hessian, count = torch.eye(4), torch.ones(())
    with pytest.raises(torch.OutOfMemoryError):
        compressor.accumulate_hessian(torch.ones(2, 4), nn.Linear(4, 4), hessian, count)
    assert torch.equal(hessian, torch.eye(4)) and count == 1


def test_a_running_mean_is_refused(monkeypatch):
    def accumulate(inp, module, H, num_samples):
        total = num_samples + len(inp)
        return (H * num_samples + 2 * xtx(inp)) / total, total

    module = stand_in(monkeypatch, LLM_COMPRESSOR, accumulate_hessian=accumulate)
    with pytest.raises(UserError, match="scales or counts in another way"):
        patch_llm_compressor()
    assert module.accumulate_hessian is accumulate


@pytest.mark.parametrize("dtype", DTYPES)
def test_gptqmodel_gets_the_plain_product(gptq, grams, dtype):
    x = torch.randn(7, 24).to(dtype)
    patch_gptqmodel()
    assert_same(gptq().compute_hessian_xtx(x), xtx(x))
    assert grams == [dtype]


@pytest.mark.parametrize(
    ("dtype", "staging"), [(torch.float16, torch.bfloat16), (torch.float64, torch.float32)]
)
def test_gptqmodel_keeps_what_it_would_round(gptq, grams, dtype, staging):
    x, gptq.staging = torch.randn(7, 24, dtype=dtype), staging
    patch_gptqmodel()
    assert torch.equal(gptq().compute_hessian_xtx(x), xtx(x.to(staging))) and not grams


def test_16_bit_inputs_reach_the_kernel(compressor, gptq, kernel_device, monkeypatch):
    monkeypatch.setattr(
        sys.modules["sparsetrain.ops.gram"], "_by_panels", lambda *_, **__: pytest.fail("fell back")
    )
    patch_llm_compressor()
    patch_gptqmodel()
    x = torch.randn(2, 16, 24, dtype=torch.float16, device=kernel_device)
    start = torch.eye(24, device=kernel_device)
    hessian, _ = compressor.accumulate_hessian(x, nn.Linear(24, 8), start.clone(), torch.zeros(()))
    assert_same(hessian, start + 2 * xtx(x))
    assert_same(gptq().compute_hessian_xtx(x[0]), xtx(x[0]))


def test_patching_draws_no_random_numbers_and_happens_once(compressor, gptq):
    state, patched = torch.get_rng_state(), set()
    for _ in range(2):
        patch_llm_compressor()
        patch_gptqmodel()
        patched.add((compressor.accumulate_hessian, gptq.compute_hessian_xtx))
    assert len(patched) == 1 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("module", PATCHES)
@pytest.mark.parametrize(("source", "message"), [(None, "is not installed"), ("", "does not load")])
def test_a_missing_package_or_module_is_named(module, source, message, monkeypatch, tmp_path):
    package = module.partition(".")[0]
    if source is not None:
        (tmp_path / f"{package}.py").write_text(source)
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(UserError, match=f"{message}.*pip install {package}=="):
        PATCHES[module]()
    sys.modules.pop(package, None)


@pytest.mark.parametrize(
    ("module", "names", "message"),
    [
        (LLM_COMPRESSOR, {}, "has no accumulate_hessian"),
        (LLM_COMPRESSOR, {"accumulate_hessian": lambda inp, mask: None}, r"takes \(inp, mask\)"),
        (GPTQMODEL, {}, "has no GPTQ.compute_hessian_xtx"),
        (
            GPTQMODEL,
            {"GPTQ": SimpleNamespace(compute_hessian_xtx=lambda self, x: None)},
            r"takes \(self, x\)",
        ),
    ],
)
def test_a_changed_plug_in_point_is_refused(module, names, message, monkeypatch):
    stand_in(monkeypatch, module, **names)
    with pytest.raises(UserError, match=message):
        PATCHES[module]()


def small_llama(folder, dtype):
    model = tiny_model("llama", "silu", hidden_size=64, intermediate_size=288, head_dim=32)
    for part in (model.to(dtype), tiny_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def samples():
    ids = torch.randint(1, VOCABULARY, (16, 32), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]


def compare_runs(run, patch, grams, dtype, first):
    """`run` quantizes and returns its Hessians by layer. A weight that rounds the other way changes later ones."""
    theirs = run()
    assert not grams
    patch()
    ours = run()
    assert set(grams) == {dtype} and ours.keys() == theirs.keys() and len(ours) == 14
    assert any(name.startswith(first) for name in ours)
    for name, hessian in ours.items():
        if name.startswith(first):  # calibrated before any weight is rounded
            assert_same(hessian, theirs[name])
        assert (hessian - theirs[name]).norm() <= 1e-2 * theirs[name].norm(), name


@pytest.mark.parametrize("dtype", DTYPES)
def test_llm_compressor_end_to_end(monkeypatch, tmp_path, grams, dtype):
    modifier = real(monkeypatch, LLM_COMPRESSOR).GPTQModifier
    from llmcompressor import oneshot

    folder, compress, hessians = small_llama(tmp_path, dtype), modifier.compress_modules, {}

    def record(self):
        hessians.update(
            {
                self._module_names[layer]: h / self._num_samples[layer]
                for layer, h in self._hessians.items()
            }
        )
        compress(self)

    def run():
        hessians.clear()
        weights = {"num_bits": 4, "strategy": "group", "group_size": 32}
        recipe = modifier(
            config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
        )
        oneshot(
            model=folder,
            dataset=torch.utils.data.DataLoader(samples(), batch_size=4),
            recipe=recipe,
        )
        return dict(hessians)

    monkeypatch.setattr(modifier, "compress_modules", record)
    compare_runs(run, patch_llm_compressor, grams, dtype, "model.layers.0.")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(32, 8), (3, 7, 32)),
        (Conv1D(8, 32), (7, 32)),
        (nn.Conv1d(16, 8, 2), (3, 16, 7)),
        (nn.Conv2d(8, 8, 2), (3, 8, 5, 5)),
    ],
)
def test_gptqmodel_scales_and_counts_as_before(monkeypatch, grams, layer, shape, dtype):
    module, batches = real(monkeypatch, GPTQMODEL), torch.randn(2, *shape).to(dtype)

    def run():
        task = module.GPTQ(layer)
        for batch in batches:
            task.add_batch(batch, None)
        return task.finalize_hessian(), task.nsamples

    expected = run()
    patch_gptqmodel()
    hessian, count = run()
    assert count == expected[1] and grams == [dtype] * 2
    assert_same(hessian, expected[0])


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_gptqmodel_end_to_end(monkeypatch, tmp_path, grams, dtype):
    monkeypatch.setenv(
        "GPTQMODEL_CPU_WORKERS", "2"
    )  # its default is too few for itself on two cores
    task = real(monkeypatch, GPTQMODEL).GPTQ
    from gptqmodel import GPTQModel, QuantizeConfig

    monkeypatch.chdir(tmp_path)  # it writes logs
    folder, quantize, hessians = small_llama(tmp_path / "model", dtype), task.quantize, {}

    def record(self, *args, **kwargs):
        hessians[self._named_module.full_name] = self.finalize_hessian().clone()
        return quantize(self, *args, **kwargs)

    def run():
        hessians.clear()
        model = GPTQModel.load(folder, QuantizeConfig(bits=4, group_size=32), dtype=dtype)
        model.quantize(samples(), batch_size=4)
        return dict(hessians)

    monkeypatch.setattr(task, "quantize", record)
    compare_runs(run, patch_gptqmodel, grams, dtype, "model.layers.0.self_attn.q_proj")
