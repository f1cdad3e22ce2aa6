"""The adapters against stand-ins, and against the real packages where those are installed."""

import sys
from types import SimpleNamespace

import pytest
import torch
from models.tiny import VOCAB_SIZE, tiny_model, tiny_tokenizer
from torch import nn
from transformers.pytorch_utils import Conv1D

from sparsetrain import UserError, ops
from sparsetrain.compress.adapters import patch_gptqmodel, patch_llm_compressor

LLM_COMPRESSOR = "llmcompressor.modifiers.gptq.base"
GPTQMODEL = "gptqmodel.quantization.gptq"
PATCHES = {LLM_COMPRESSOR: patch_llm_compressor, GPTQMODEL: patch_gptqmodel}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def xtx(x):
    rows = x.double().reshape(-1, x.shape[-1])
    return (rows.T @ rows).float()


def assert_close(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert (ours - theirs).norm() <= 2e-6 * theirs.norm()


@pytest.fixture
def gram_dtypes(monkeypatch):
    """A list that gets the dtype of each input of `ops.gram`."""
    dtypes = []
    gram = ops.gram

    def record_dtype(x, *out):
        dtypes.append(x.dtype)
        return gram(x, *out)

    monkeypatch.setattr(ops, "gram", record_dtype)
    return dtypes


def install_stand_in(monkeypatch, module, **names):
    """Make `module` importable as a fake that has these `names`, and return the fake."""
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**names))
    return sys.modules[module]


def import_real(monkeypatch, module):
    """Return the installed `module`, or skip the test. Our patch is undone after the test."""
    pytest.importorskip(module.partition(".")[0])
    installed = pytest.importorskip(module)
    if module == GPTQMODEL:
        gptq = installed.GPTQ
        monkeypatch.setattr(gptq, "compute_hessian_xtx", gptq.compute_hessian_xtx)
    else:
        monkeypatch.setattr(installed, "accumulate_hessian", installed.accumulate_hessian)
    return installed


@pytest.fixture(params=["stand-in", "real"])
def compressor(request, monkeypatch):
    """The module of llm-compressor that we patch: once a stand-in, and once the real one."""

    def accumulate(inp, module, hessian, num_samples):
        sequences = 1 if inp.dim() == 2 else len(inp)
        return hessian.add_(xtx(inp), alpha=2), num_samples.add_(sequences)

    if request.param == "real":
        return import_real(monkeypatch, LLM_COMPRESSOR)
    return install_stand_in(monkeypatch, LLM_COMPRESSOR, accumulate_hessian=accumulate)


@pytest.fixture
def gptq(monkeypatch):
    """A stand-in for the class of GPTQModel that we patch."""

    class GPTQ:
        staging = torch.float32

        def preferred_staging_dtype(self, input_dtype, device):
            return self.staging

        def compute_hessian_xtx(self, matrix):
            return xtx(matrix.to(self.staging))

    return install_stand_in(monkeypatch, GPTQMODEL, GPTQ=GPTQ).GPTQ


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7, 24), (3, 7, 24), (2, 3, 7, 24), (0, 24)])
@pytest.mark.parametrize("layer", [nn.Linear, Conv1D])
def test_llm_compressor_scales_and_counts_as_before(compressor, gram_dtypes, layer, shape, dtype):
    x = torch.randn(shape).to(dtype)
    start = xtx(torch.randn(5, 24))
    expected, expected_count = compressor.accumulate_hessian(
        x, layer(24, 24), start.clone(), torch.tensor(5.0)
    )
    patch_llm_compressor()
    hessian, count = compressor.accumulate_hessian(x, layer(24, 24), start, torch.tensor(5.0))
    assert hessian is start
    assert count == expected_count
    assert gram_dtypes == [dtype]
    assert_close(hessian, expected)


# Only the stand-in can be used, because llm-compressor 0.15.0 itself fails on a Conv2d.
@pytest.mark.parametrize("compressor", ["stand-in"], indirect=True)
@pytest.mark.parametrize(
    ("layer", "dtype"), [(nn.Conv2d(4, 4, 1), torch.float32), (nn.Linear(4, 4), torch.float64)]
)
def test_llm_compressor_handles_unsupported_layers_itself(compressor, gram_dtypes, layer, dtype):
    x = torch.randn(4, 4, 4, 4, dtype=dtype)
    expected = compressor.accumulate_hessian(x, layer, torch.zeros(4, 4), torch.zeros(()))
    patch_llm_compressor()
    actual = compressor.accumulate_hessian(x, layer, torch.zeros(4, 4), torch.zeros(()))
    assert all(map(torch.equal, actual, expected))
    assert not gram_dtypes


def test_a_failed_matmul_leaves_the_hessian_as_it_was(compressor, monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    patch_llm_compressor()
    monkeypatch.setattr(ops, "gram", run_out_of_memory)
    hessian = torch.eye(4)
    count = torch.ones(())
    with pytest.raises(torch.OutOfMemoryError):
        compressor.accumulate_hessian(torch.ones(2, 4), nn.Linear(4, 4), hessian, count)
    assert torch.equal(hessian, torch.eye(4))
    assert count == 1


def test_a_running_mean_is_refused(monkeypatch):
    def accumulate(inp, module, H, num_samples):
        total = num_samples + len(inp)
        return (H * num_samples + 2 * xtx(inp)) / total, total

    module = install_stand_in(monkeypatch, LLM_COMPRESSOR, accumulate_hessian=accumulate)
    with pytest.raises(UserError, match="accumulate_hessian scales or counts"):
        patch_llm_compressor()
    assert module.accumulate_hessian is accumulate


@pytest.mark.parametrize("dtype", DTYPES)
def test_gptqmodel_gets_the_unscaled_xtx(gptq, gram_dtypes, dtype):
    x = torch.randn(7, 24).to(dtype)
    patch_gptqmodel()
    assert_close(gptq().compute_hessian_xtx(x), xtx(x))
    assert gram_dtypes == [dtype]


@pytest.mark.parametrize(
    ("dtype", "staging"), [(torch.float16, torch.bfloat16), (torch.float64, torch.float32)]
)
def test_gptqmodel_handles_inputs_that_it_would_round_itself(gptq, gram_dtypes, dtype, staging):
    x = torch.randn(7, 24, dtype=dtype)
    gptq.staging = staging
    patch_gptqmodel()
    assert torch.equal(gptq().compute_hessian_xtx(x), xtx(x.to(staging)))
    assert not gram_dtypes


def test_fp16_inputs_reach_the_kernel(compressor, gptq, kernel_device, monkeypatch):
    gram_module = sys.modules["sparsetrain.ops.gram"]
    monkeypatch.setattr(gram_module, "_panel_gram", lambda *_, **__: pytest.fail("fell back"))
    monkeypatch.setattr(gram_module, "choose_path", lambda *_: "triangle")  # even for a small layer
    patch_llm_compressor()
    patch_gptqmodel()
    x = torch.randn(2, 16, 24, dtype=torch.float16, device=kernel_device)
    start = torch.eye(24, device=kernel_device)
    hessian, _ = compressor.accumulate_hessian(x, nn.Linear(24, 8), start.clone(), torch.zeros(()))
    assert_close(hessian, start + 2 * xtx(x))
    assert_close(gptq().compute_hessian_xtx(x[0]), xtx(x[0]))


def test_patching_draws_no_random_numbers_and_happens_once(compressor, gptq):
    rng_state = torch.get_rng_state()
    patched = set()
    for _ in range(2):
        patch_llm_compressor()
        patch_gptqmodel()
        patched.add((compressor.accumulate_hessian, gptq.compute_hessian_xtx))
    assert len(patched) == 1
    assert torch.equal(torch.get_rng_state(), rng_state)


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
def test_a_missing_or_changed_function_is_refused(module, names, message, monkeypatch):
    install_stand_in(monkeypatch, module, **names)
    with pytest.raises(UserError, match=message):
        PATCHES[module]()


def save_small_llama(folder, dtype):
    model = tiny_model("llama", "silu", hidden_size=64, intermediate_size=288, head_dim=32)
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def samples():
    ids = torch.randint(1, VOCAB_SIZE, (16, 32), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]


def compare_runs(run, patch, gram_dtypes, dtype, first_layers):
    """Check that `run`, which quantizes and returns its Hessians by layer, survives `patch`.

    A weight that rounds the other way changes the Hessians after it. So only those whose names
    start with `first_layers`, and are summed before any weight is rounded, must agree closely.
    """
    theirs = run()
    assert not gram_dtypes
    patch()
    ours = run()
    assert set(gram_dtypes) == {dtype}
    assert ours.keys() == theirs.keys()
    assert len(ours) == 14
    assert any(name.startswith(first_layers) for name in ours)
    for name, hessian in ours.items():
        if name.startswith(first_layers):
            assert_close(hessian, theirs[name])
        assert (hessian - theirs[name]).norm() <= 1e-2 * theirs[name].norm(), name


@pytest.mark.parametrize("dtype", DTYPES)
def test_llm_compressor_end_to_end(monkeypatch, tmp_path, gram_dtypes, dtype):
    modifier = import_real(monkeypatch, LLM_COMPRESSOR).GPTQModifier
    from llmcompressor import oneshot

    folder = save_small_llama(tmp_path, dtype)
    compress_modules = modifier.compress_modules
    hessians = {}

    def record(self):
        for layer, hessian in self._hessians.items():
            hessians[self._module_names[layer]] = hessian / self._num_samples[layer]
        compress_modules(self)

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
    compare_runs(run, patch_llm_compressor, gram_dtypes, dtype, "model.layers.0.")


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
def test_gptqmodel_scales_and_counts_as_before(monkeypatch, gram_dtypes, layer, shape, dtype):
    module = import_real(monkeypatch, GPTQMODEL)
    batches = torch.randn(2, *shape).to(dtype)

    def run():
        task = module.GPTQ(layer)
        for batch in batches:
            task.add_batch(batch, None)
        return task.finalize_hessian(), task.nsamples

    expected, expected_count = run()
    patch_gptqmodel()
    hessian, count = run()
    assert count == expected_count
    assert gram_dtypes == [dtype] * 2
    assert_close(hessian, expected)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_gptqmodel_end_to_end(monkeypatch, tmp_path, gram_dtypes, dtype):
    # On two cores, its default is fewer workers than it needs.
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")
    task = import_real(monkeypatch, GPTQMODEL).GPTQ
    from gptqmodel import GPTQModel, QuantizeConfig

    monkeypatch.chdir(tmp_path)  # It writes logs into the working folder.
    folder = save_small_llama(tmp_path / "model", dtype)
    quantize = task.quantize
    hessians = {}

    def record(self, *args, **kwargs):
        hessians[self._named_module.full_name] = self.finalize_hessian().clone()
        return quantize(self, *args, **kwargs)

    def run():
        hessians.clear()
        model = GPTQModel.load(folder, QuantizeConfig(bits=4, group_size=32), dtype=dtype)
        model.quantize(samples(), batch_size=4)
        return dict(hessians)

    monkeypatch.setattr(task, "quantize", record)
    compare_runs(run, patch_gptqmodel, gram_dtypes, dtype, "model.layers.0.self_attn.q_proj")
