"""The kernels of `gram` and `matmul`: on a GPU, or in Triton's interpreter, whose bf16 products are wrong."""

import importlib
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from product_cases import check_gram, error_ratio, gram_error, with_outliers

from sparsetrain import ops
from sparsetrain.formats import TwELL

pytest.importorskip("triton")

from sparsetrain.kernels import tiling
from sparsetrain.kernels.gram import gram_triangle, jobs, norms
from sparsetrain.ops.strassen import torch_passes

on_gpu = pytest.mark.gpu
NARROW = [torch.float16, pytest.param(torch.bfloat16, marks=on_gpu)]


@pytest.fixture
def device(kernel_device, monkeypatch):
    monkeypatch.setattr(
        torch_passes, "multiply", lambda *_: pytest.fail("fell back to plain torch")
    )
    monkeypatch.setattr(
        importlib.import_module("sparsetrain.ops.gram"),
        "_by_panels",
        lambda *_, **__: pytest.fail("panels"),
    )
    if (
        kernel_device == "cpu"
    ):  # the interpreter would spend most of its time past the end of these short rows
        monkeypatch.setattr(norms, "_DEPTH_PER_PROGRAM", 512)
    return kernel_device


@pytest.fixture
def small_steps(monkeypatch):
    """So that small inputs carry, split their last wave and take several launches."""
    monkeypatch.setattr(gram_triangle, "_CARRY_EVERY", 128)
    monkeypatch.setattr(gram_triangle, "_SHORTEST_PIECE", 32)
    monkeypatch.setattr(jobs, "_DEPTH_PER_LAUNCH", 1)
    monkeypatch.setattr(tiling, "sm_count", lambda _: 5)


@given(
    st.integers(1, 3),
    st.integers(1, 5000),
    st.integers(1, 140),
    st.sampled_from([16, 128, 1024, 4096]),
)
def test_jobs_cover_each_tiles_depth_once(matrices, size, workers, shortest):
    table, split, slots = jobs.triangle_jobs(
        matrices, size, 128, 256, workers, shortest, torch.device("cpu")
    )
    parts = jobs.launches(len(table) - slots, 30000, workers)
    assert torch.equal(torch.cat([table[part] for part in parts]), table)
    wanted = {
        (m, r, c)
        for m in range(matrices)
        for r in range(0, size, 128)
        for c in range(0, min(r + 128, size), 256)
    }
    places = {tuple(tile[:3]): range(*tile[3:]) for tile in split.tolist()}
    for tile, pieces in itertools.groupby(sorted(table.tolist()), lambda job: tuple(job[:3])):
        starts, ends, its_slots = zip(*(piece[3:] for piece in pieces), strict=True)
        assert (0, *ends) == (*starts, jobs.WHOLE)
        assert list(its_slots) == list(places.get(tile, [-1]))
        wanted.remove(tile)
    assert not wanted


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("held", ["rows", "columns", "odd", "batch"])
def test_the_triangle(device, either_kernels, small_steps, dtype, held):
    x = with_outliers(2 * 296, 392, dtype, device)
    x = {
        "rows": x,
        "columns": x.T.contiguous().T,
        "odd": x[1:, 1:260],
        "batch": x.view(2, 296, 392)[..., :136],
    }[held]
    found = ops.gram(x, path="triangle")
    check_gram(found, x, 2e-6)
    before = torch.randn_like(found)
    assert torch.equal(ops.gram(x, before.clone(), path="triangle"), before + found)


def test_infinity_stays_infinity(device, either_kernels, small_steps):
    x = torch.ones(300 if device == "cpu" else 30000, 16, dtype=torch.float16, device=device)
    x[0, 3] = torch.inf
    assert torch.equal(ops.gram(x, path="triangle"), x.float().T @ x.float())


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("tile", [128, 24])
def test_from_twell_with_empty_light_and_full_tokens(device, dtype, tile):
    density = torch.tensor([0, 0.01, 0.04, 0.3, 1], device=device).repeat(6)[:, None]
    x = (torch.randn(30, 301, device=device) * (torch.rand(30, 301, device=device) < density)).to(
        dtype
    )
    packed = TwELL.from_dense(x, tile)
    packed.values.masked_fill_(
        torch.arange(tile, device=device) >= packed.counts[..., None], torch.nan
    )
    found = ops.gram(packed)
    check_gram(found, x, 2e-6)
    check_gram(ops.gram(packed, found) / 2, x, 2e-6)


def test_from_twell_with_many_pairs_to_a_token(device, monkeypatch):
    monkeypatch.setattr(
        importlib.import_module("sparsetrain.kernels.gram.gram_twell"), "_NEURONS_PER_ENTRY", 1
    )
    x = torch.randn(3, 140, device=device).relu().half()
    check_gram(ops.gram(TwELL.from_dense(x)), x, 2e-6)


@pytest.mark.parametrize("dtype", NARROW)
def test_gram_by_strassen(device, small_steps, dtype):
    x = with_outliers(250, 501, dtype, device)
    found = ops.gram(x, path="strassen")
    check_gram(found, x, 5e-4)
    check_gram(ops.gram(x, found, path="strassen") / 2, x, 5e-4)


@pytest.mark.parametrize(
    ("dtype", "path"),
    [
        (torch.float16, "strassen"),
        (torch.float32, "strassen"),
        (torch.float16, "strassen2"),
        *(pytest.param(torch.bfloat16, path, marks=on_gpu) for path in ("strassen", "strassen2")),
        pytest.param(torch.float32, "strassen2", marks=on_gpu),
    ],
)
def test_matmul_with_outliers(device, dtype, path):
    size, bound = (250, 4) if path == "strassen" else (500, 16)
    size *= 1 if device == "cpu" else 8
    a, b = (
        with_outliers(size, size + 1, dtype, device),
        with_outliers(size + 1, size - 3, dtype, device) / 16,
    )
    found = ops.matmul(a, b, path=path)
    assert max(error_ratio(found, a @ b, a, b, dim) for dim in (0, 1)) <= bound
    assert not found[:, (size - 3) // 3].any()


@pytest.mark.parametrize("path", ["strassen", pytest.param("strassen2", marks=on_gpu)])
def test_int8_is_exact_and_fp64_nearly(device, path):
    a, b = (
        torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
        for shape in ((200, 250), (250, 140))
    )
    a[0], b[:, 0] = -128, -128
    exact = a.double() @ b.double()
    assert torch.equal(ops.matmul(a, b, path=path).double(), exact)
    torch.testing.assert_close(
        ops.matmul(a.double() / 3, b.double(), path=path), exact / 3, rtol=0, atol=1e-8
    )


@on_gpu
def test_fp8(device):
    a, b = (with_outliers(512, 512, torch.float8_e4m3fn, device) for _ in range(2))
    assert error_ratio(ops.matmul(a, b, path="strassen"), ops.matmul(a, b), a, b, 1) <= 4


@on_gpu
@pytest.mark.parametrize("tokens", [2048, 262144])
def test_the_triangles_error_does_not_grow_with_depth(device, either_kernels, tokens):
    x = (with_outliers(tokens, 4096, torch.float32, device) + 0.1).bfloat16()
    found = ops.gram(x)
    check_gram(found, x, 2e-5)
    assert gram_error(found, x) <= 2 * gram_error(torch.mm(x.T, x, out_dtype=torch.float32), x)
    assert torch.equal(ops.gram(x), found)


@on_gpu
@pytest.mark.parametrize(
    "shape", [(1, 8), (9, 1), (3, 700, 1001), (5000, 3329), (9000, 2056), (70, 100, 256)]
)
@pytest.mark.parametrize("by_rows", [True, False])
def test_the_triangle_at_ragged_sizes(device, either_kernels, shape, by_rows):
    x = torch.randn(shape, device=device).bfloat16()
    x = x if by_rows else x.mT.contiguous().mT
    found = ops.gram(x, path="triangle")
    check_gram(found, x, 2e-5)
    assert torch.equal(ops.gram(x, found.clone(), path="triangle"), 2 * found)


@on_gpu
@pytest.mark.parametrize("shape", [(262144, 11008), (512, 47104)], ids=["input", "result"])
@pytest.mark.parametrize("path", ["triangle", "strassen"])
def test_past_two_to_the_31_elements(device, shape, path):
    x = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_()
    x[-1] *= 8
    chosen = torch.tensor([0, 1, 5000, *range(shape[1] - 130, shape[1])], device=device)
    check_gram(
        ops.gram(x, path=path)[chosen[:, None], chosen],
        x[:, chosen],
        2e-5 if path == "triangle" else 5e-4,
    )


@on_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("path", ["stock", "triangle"])
def test_each_type_on_a_gpu(dtype, path):
    x = with_outliers(1000, 777, dtype, "cuda")
    check_gram(ops.gram(x, path=path), x, 1e-14 if dtype == torch.float64 else 1e-5)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("shape", [(1, 1), (37, 300), (5, 128)])
def test_packing_keeps_every_non_zero(device, dtype, shape, monkeypatch):
    monkeypatch.setattr(TwELL, "from_dense", lambda *_: pytest.fail("fell back to plain torch"))
    x = torch.randn(shape, device=device).to(dtype)
    x[1:] *= torch.rand_like(x[1:]) < 0.05
    x[-1, -1] = torch.nan
    packed = importlib.import_module("sparsetrain.ops.gram").packed(x)
    torch.testing.assert_close(packed.to_dense(), x, atol=0, rtol=0, equal_nan=True)
    assert packed.counts.sum() == x.count_nonzero()
