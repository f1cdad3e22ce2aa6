"""The kernels of `gram` and `matmul`, on a GPU if there is one or else in the interpreter."""

import importlib
import itertools
import warnings
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from gemm_cases import (
    assert_is_gram,
    error_ratio,
    error_ratio_with_outliers,
    gram_error,
    randn_with_outliers,
)
from hypothesis import example, given
from hypothesis import strategies as st

from sparsetrain import FallbackWarning, ops
from sparsetrain.bench.ops.common import make_matmul_error, random_left_operand, random_operand
from sparsetrain.formats import TwELL

pytest.importorskip("triton")

from sparsetrain.kernels import tiling
from sparsetrain.kernels.gram import gram_triangle, gram_twell, jobs, norms, strassen_passes
from sparsetrain.ops.strassen import algorithm, function
from sparsetrain.ops.strassen.backends import reference
from sparsetrain.ops.strassen.backends import triton as strassen_backend

# As an attribute of `ops`, this module is shadowed by the function `gram`.
gram_module = importlib.import_module("sparsetrain.ops.gram")

on_gpu = pytest.mark.gpu
# The interpreter multiplies bf16 wrongly.
LOW_PRECISION = [torch.float16, pytest.param(torch.bfloat16, marks=on_gpu)]


@pytest.fixture
def device(kernel_device, monkeypatch):
    """`kernel_device`, with the PyTorch fallbacks of Strassen and of `gram` made to fail."""
    monkeypatch.setattr(reference, "multiply", lambda *_: pytest.fail("fell back to PyTorch"))
    monkeypatch.setattr(gram_module, "_panel_gram", lambda *_, **__: pytest.fail("ran by panels"))
    if kernel_device == "cpu":
        # Otherwise the interpreter spends most of its time past the end of these short rows.
        monkeypatch.setattr(norms, "_K_PER_SPLIT", 512)
        monkeypatch.setattr(norms, "_ROWS_PER_STEP", 256)
        # Its time also goes by the number of programs.
        tile = strassen_passes._Tile(across=64, along=128, warps=8, group=2)
        for name in ("_OPERAND_TILES", "_RESULT_TILES", "_MIRRORED_TILES"):
            monkeypatch.setattr(strassen_passes, name, {2: tile, 4: tile})
    return kernel_device


@pytest.fixture
def small_limits(monkeypatch):
    """Make even small inputs flush their accumulators, use split-K and take several launches."""
    monkeypatch.setattr(gram_triangle, "_CARRY_TOKENS", 128)
    monkeypatch.setattr(gram_triangle, "_MIN_SPLIT_TOKENS", 32)
    monkeypatch.setattr(jobs, "_K_PER_LAUNCH", 1)
    monkeypatch.setattr(tiling, "sm_count", lambda _: 5)


@given(
    matrices=st.integers(1, 3),
    size=st.integers(1, 5000),
    workers=st.integers(1, 140),
    shortest_split=st.sampled_from([16, 128, 1024, 4096]),
)
def test_jobs_cover_each_tiles_k_range_once(matrices, size, workers, shortest_split):
    table, split_tiles, slots = jobs.triangle_jobs(
        matrices, size, 128, 256, workers, shortest_split, torch.device("cpu")
    )
    launches = jobs.launch_slices(len(table) - slots, 30000, workers)
    assert torch.equal(torch.cat([table[rows] for rows in launches]), table)

    # A tile is (matrix, first row, first column), and a job is (*tile, K start, K end, slot).
    uncovered = {
        (matrix, row, column)
        for matrix in range(matrices)
        for row in range(0, size, 128)
        for column in range(0, min(row + 128, size), 256)
    }
    slots_by_tile = {tuple(tile[:3]): range(*tile[3:]) for tile in split_tiles.tolist()}
    for tile, tile_jobs in itertools.groupby(sorted(table.tolist()), lambda job: tuple(job[:3])):
        starts, ends, job_slots = zip(*(job[3:] for job in tile_jobs), strict=True)
        assert (0, *ends) == (*starts, jobs.K_SHARES)
        assert list(job_slots) == list(slots_by_tile.get(tile, [-1]))
        uncovered.remove(tile)
    assert not uncovered


@pytest.mark.parametrize("dtype", LOW_PRECISION)
@pytest.mark.parametrize("layout", ["row-major", "column-major", "misaligned", "batch"])
def test_the_triangle(device, each_kernel_backend, small_limits, dtype, layout):
    x = randn_with_outliers(2 * 296, 392, dtype, device)
    x = {
        "row-major": x,
        "column-major": x.T.contiguous().T,
        "misaligned": x[1:, 1:260],
        "batch": x.view(2, 296, 392)[..., :136],
    }[layout]
    actual = ops.gram(x, path="triangle")
    assert_is_gram(actual, x, 2e-6)
    before = torch.randn_like(actual)
    assert torch.equal(ops.gram(x, before.clone(), path="triangle"), before + actual)


@pytest.mark.parametrize("dtype", LOW_PRECISION)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 136, 264),
        pytest.param((8, 1000, 2048), marks=on_gpu),
        pytest.param((2, 5632, 2056), marks=on_gpu),
    ],
)
def test_the_triangle_rounds_once_and_adds_a_multiple_of_its_input(
    device, each_kernel_backend, request, dtype, shape
):
    if device == "cpu":
        request.getfixturevalue("small_limits")
    x = (torch.randn(shape, device=device) * shape[1] ** -0.5).to(dtype)
    product = gram_module.rounded_gram(x)
    assert torch.equal(product, ops.gram(x, path="triangle").to(dtype))
    column_major = x.mT.contiguous().mT
    torch.testing.assert_close(gram_module.rounded_gram(column_major), product)

    actual = gram_module.rounded_gram(product, beta=-2.35)
    exact = product.double() @ product.double() - 2.35 * product.double()
    assert torch.equal(actual, actual.mT)
    # On the diagonal, the tensor cores truncate sums of about 3, most of which then cancels.
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-4)


@pytest.mark.parametrize("tma", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(131, 139), (128, 136), (256, 256)])
def test_blocks_load_with_and_without_tma(device, monkeypatch, tma, rows, columns):
    if tma and device == "cuda" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs TMA")
    monkeypatch.setattr(tiling, "tuning", lambda _: tiling.PORTABLE._replace(tma=tma))
    monkeypatch.setattr(gram_triangle.cuda, "is_hopper", lambda _: False)
    # Each matrix is a window with two ragged edges, one or none, and NaN lies all around it.
    storage = torch.full((2, 264, 264), torch.nan, dtype=torch.float16, device=device)
    x = storage[:, :rows, :columns].normal_()
    for matrices in (x, x.mT):
        assert gram_triangle.is_tma_readable(matrices)
        assert_is_gram(ops.gram(matrices, path="triangle"), matrices, 2e-6)


def test_strassen_reads_nothing_outside_its_operands(device):
    storage = torch.full((2, 144, 144), torch.nan, dtype=torch.float16, device=device)
    x = storage[:, :131, :139].normal_()
    exact = x[0].double() @ x[1].double().T
    actual = ops.matmul(x[0], x[1].T, path="strassen")
    assert (actual - exact).norm() < 4 * torch.finfo(torch.float16).eps * exact.norm()


def test_infinity_stays_infinity(device, each_kernel_backend, small_limits):
    x = torch.ones(300 if device == "cpu" else 30000, 16, dtype=torch.float16, device=device)
    x[0, 3] = torch.inf
    assert torch.equal(ops.gram(x, path="triangle"), x.float().T @ x.float())


@pytest.mark.parametrize("dtype", LOW_PRECISION)
@pytest.mark.parametrize("tile", [128, 24])
def test_from_twell_with_empty_sparse_and_dense_tokens(device, dtype, tile):
    density = torch.tensor([0, 0.01, 0.04, 0.3, 1], device=device).repeat(6)[:, None]
    x = torch.randn(30, 301, device=device) * (torch.rand(30, 301, device=device) < density)
    x = x.to(dtype)
    packed = TwELL.from_dense(x, tile)
    is_unused = torch.arange(tile, device=device) >= packed.counts[..., None]
    packed.values.masked_fill_(is_unused, torch.nan)
    actual = ops.gram(packed)
    assert_is_gram(actual, x, 2e-6)
    assert_is_gram(ops.gram(packed, actual) / 2, x, 2e-6)


def test_from_twell_with_many_pairs_to_a_token(device, monkeypatch):
    monkeypatch.setattr(gram_twell, "_NEURONS_PER_NONZERO", 1)
    x = torch.randn(3, 140, device=device).relu().half()
    assert_is_gram(ops.gram(TwELL.from_dense(x)), x, 2e-6)


@pytest.mark.parametrize("dtype", LOW_PRECISION)
@pytest.mark.parametrize("levels", [1, 2])
def test_gram_by_strassen(device, small_limits, monkeypatch, dtype, levels):
    monkeypatch.setattr(gram_module, "gram_levels", lambda *_: levels)
    form_result = Mock(wraps=strassen_backend.form_result)
    monkeypatch.setattr(strassen_backend, "form_result", form_result)
    x = randn_with_outliers(250 * levels, 501, dtype, device)
    actual = ops.gram(x, path="strassen")
    assert len(form_result.call_args.kwargs["products"]) == 7**levels
    assert_is_gram(actual, x, 5e-4)
    before = torch.randn_like(actual)
    assert torch.equal(ops.gram(x, before.clone(), path="strassen"), before + actual)
    assert not torch.equal(actual[256:, :256], ops.gram(x, path="triangle")[256:, :256])


@on_gpu
@pytest.mark.parametrize("shape", [(2, 3000, 1001), (70000, 2304)])
@pytest.mark.parametrize("row_major", [True, False])
@pytest.mark.parametrize("levels", [1, 2])
def test_gram_by_strassen_in_parts(
    device, each_kernel_backend, monkeypatch, shape, row_major, levels
):
    monkeypatch.setattr(gram_module, "gram_levels", lambda *_: levels)
    monkeypatch.setattr(strassen_backend, "_max_sum_bytes", lambda *_: 2**22)
    x = torch.randn(shape, device=device).bfloat16()
    x = x if row_major else x.mT.contiguous().mT
    assert_is_gram(ops.gram(x, path="strassen"), x, 5e-4)


def test_the_triangle_kernel_stands_in_if_strassen_has_no_room(
    device, each_kernel_backend, monkeypatch
):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(strassen_backend, "form_operands", out_of_memory)
    x = torch.randn(32, 264, device=device).half()
    with pytest.warns(FallbackWarning, match="scratch"):
        actual = ops.gram(x, path="strassen")
        assert_is_gram(actual, x, 2e-6)
        assert torch.equal(ops.gram(x, actual.clone(), path="strassen"), 2 * actual)


@pytest.mark.parametrize(
    ("layout", "shape", "levels"),
    [("nt", (256, 256, 768), 1), ("tn", (250, 131, 600), 1), ("tt", (400, 512, 512), 2)],
)
def test_bf16_in_parts_with_every_kind_of_scale(device, monkeypatch, layout, shape, levels):
    monkeypatch.setattr(strassen_backend, "_max_sum_bytes", lambda *_: 0)
    m, n, k = shape
    m_scale, n_scale, k_scale = (100 ** torch.randn(size, device=device) for size in shape)
    a = (torch.randn(m, k, device=device) * m_scale[:, None] * k_scale).bfloat16()
    b = (torch.randn(k, n, device=device) * n_scale / k_scale[:, None]).bfloat16()
    a = a if layout[0] == "n" else a.T.contiguous().T
    b = b if layout[1] == "n" else b.T.contiguous().T
    actual = ops.matmul(a, b, path="strassen" if levels == 1 else "strassen2")
    exact = a.double() @ b.double()
    errors = (actual - exact) / m_scale[:, None] / n_scale
    rounding = (exact.bfloat16() - exact) / m_scale[:, None] / n_scale
    assert errors.norm() <= 4**levels * rounding.norm()


@on_gpu
@pytest.mark.parametrize("layout", ["nt", "tn", "nn"])
@pytest.mark.parametrize(("path", "levels"), [("strassen", 1), ("strassen2", 2)])
def test_a_large_bf16_gemm_is_accurate_in_its_worst_row_and_column(device, layout, path, levels):
    a = random_left_operand(8192, 8200, layout[0], torch.bfloat16, torch.device(device))
    b = random_operand(8200, 9000, layout[1], torch.bfloat16, torch.device(device))
    error = make_matmul_error(a, b)
    assert error(ops.matmul(a, b, path=path)) <= 4**levels * error(a @ b)


@on_gpu
@pytest.mark.parametrize("path", ["strassen", "strassen2"])
def test_strassen_runs_in_a_cuda_graph(device, path):
    x = torch.randn(1024, 1024, device=device).bfloat16()
    ops.matmul(x, x, path=path)  # Kernels must be compiled before they are captured.
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(action="error", category=FallbackWarning), torch.cuda.graph(graph):
        replayed = ops.matmul(x, x, path=path)
    x.normal_()
    graph.replay()
    assert torch.equal(replayed, ops.matmul(x, x, path=path))


@pytest.mark.parametrize("is_gram", [False, True])
def test_the_scratch_does_not_grow_with_the_tokens(monkeypatch, is_gram):
    monkeypatch.setattr(strassen_backend, "_max_sum_bytes", lambda *_: 2**30)
    product_bytes = 4 * 8192**2 * (7 / 4 + is_gram)
    for tokens in (2**17, 2**20 + 1):
        a = torch.empty(8192, tokens, dtype=torch.bfloat16, device="meta")
        sum_bytes = strassen_backend.scratch_bytes(a, a, 1, is_gram) - product_bytes
        assert 2**29 < sum_bytes <= 2**30


@pytest.fixture
def gpu_of_80_gib(monkeypatch):
    """Make Strassen plan for meta tensors as it does on an H100."""
    monkeypatch.setattr(function.devices, "triton_unsupported_reason", lambda _: None)
    gpu = SimpleNamespace(total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    max_sum_bytes = strassen_backend._max_sum_bytes
    monkeypatch.setattr(
        strassen_backend,
        "_max_sum_bytes",
        lambda _, other: max_sum_bytes(torch.device("cuda"), other),
    )
    return gpu


@pytest.mark.parametrize(
    ("k", "gib", "block_ks"), [(32768, 14, [8192]), (65536, 19.3, [11648, 4736])]
)
def test_the_first_part_of_k_also_takes_the_room_of_the_products(gpu_of_80_gib, k, gib, block_ks):
    a = torch.empty(32768, k, dtype=torch.bfloat16, device="meta")
    size, widths = strassen_backend._plan_scratch(a, a, levels=2, is_gram=False)
    assert (size / 2**30, widths) == (pytest.approx(gib, abs=0.2), block_ks)


@pytest.mark.parametrize("shape", [(130, 140, 2100), (1100, 600, 1100)], ids=["long", "wide"])
@pytest.mark.parametrize("max_sum_bytes", [0, 2**30], ids=["parts", "whole"])
@pytest.mark.parametrize("levels", [1, 2])
def test_no_product_overwrites_a_sum_before_it_is_used(
    device, monkeypatch, shape, max_sum_bytes, levels
):
    monkeypatch.setattr(strassen_backend, "_max_sum_bytes", lambda *_: max_sum_bytes)
    m, n, k = shape
    a = torch.randint(-128, 128, (m, k), dtype=torch.int8, device=device)
    b = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device)
    out = torch.empty(m, n, dtype=torch.int32, device=device)
    strassen_backend.multiply(a, b, out, levels, None)
    assert torch.equal(out.double(), a.double() @ b.double().T)


@given(
    shape=st.tuples(*[st.integers(1, 50000)] * 3),
    levels=st.sampled_from([1, 2]),
    max_sum_bytes=st.sampled_from([0, 2**26, 2**30, 2**40]),
)
@example(shape=(20000, 9000, 50000), levels=2, max_sum_bytes=2**30)
def test_a_plan_covers_k_and_keeps_each_batchs_products_off_its_sums(shape, levels, max_sum_bytes):
    m, n, k = shape
    a, b = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
    with patch.object(strassen_backend, "_max_sum_bytes", return_value=max_sum_bytes):
        size, block_ks = strassen_backend._plan_scratch(a, b, levels, is_gram=False)
    assert sum(block_ks[:-1]) * 2**levels < k <= sum(block_ks) * 2**levels

    a_rows, b_rows = (strassen_backend._block_size(rows, levels) for rows in (m, n))
    count, batch_size = 7**levels, strassen_backend._BATCH_SIZES[levels]
    for part, block_k in enumerate(block_ks):
        for first in range(0, count, batch_size):
            written = count if part else first + batch_size
            unused_sum_bytes = (count - first) * (a_rows + b_rows) * block_k * 2
            assert written * a_rows * b_rows * 4 + unused_sum_bytes <= size


@pytest.mark.parametrize(
    ("features", "tokens", "levels"),
    [(53248, 32768, 2), (53248, 16384, 1), (28672, 32768, 1), (81920, 32768, 1)],
)
def test_gram_takes_two_levels_if_it_is_large_and_they_fit(gpu_of_80_gib, features, tokens, levels):
    half = torch.empty(features // 2, tokens, dtype=torch.bfloat16, device="meta")
    assert function.gram_levels(half, half) == levels


def test_a_gpu_runs_strassen_unless_its_scratch_or_a_setting_forbids_it(gpu_of_80_gib, monkeypatch):
    def plan(side):
        a = torch.empty(side, side, dtype=torch.bfloat16, device="meta")
        rows = function._part_rows(a, a, levels=1)
        return rows, function._unsupported_reason(a[: rows[0]], a[: rows[1]], 1, is_gram=False)

    assert plan(32768) == ((32768, 32768), None)
    assert plan(262144) == ((32768, 32768), None)
    gpu_of_80_gib.total_memory = 4 * 2**30
    assert "GiB of scratch" in plan(32768)[1]
    monkeypatch.setattr(
        torch.backends.cuda, "matmul", SimpleNamespace(allow_fp16_accumulation=True)
    )
    assert "allow_fp16_accumulation" in plan(32768)[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
def test_many_rows_are_taken_in_parts(device, monkeypatch, dtype, transposed):
    part_rows = []
    multiply = strassen_backend.multiply

    def record_part(a, b, *args):
        part_rows.append((len(a), len(b)))
        multiply(a, b, *args)

    monkeypatch.setattr(strassen_backend, "multiply", record_part)
    monkeypatch.setattr(function, "_MIN_PART_ROWS", 128)
    monkeypatch.setattr(
        function, "_unsupported_reason", lambda a, b, *_, **__: max(len(a), len(b)) > 256 or None
    )
    a = randn_with_outliers(301, 200, dtype, device)
    b = randn_with_outliers(200, 261, dtype, device)
    a = a.T.contiguous().T if transposed else a
    assert error_ratio_with_outliers(ops.matmul(a, b, path="strassen"), a @ b, a, b) <= 4
    assert part_rows == [(151, 131), (151, 130), (150, 131), (150, 130)]


@on_gpu
@pytest.mark.parametrize("levels", [1, 2])
def test_the_scratch_is_as_large_as_estimated(device, monkeypatch, levels):
    monkeypatch.setattr(strassen_backend, "_max_sum_bytes", lambda *_: 2**27)
    a = torch.randn(8192, 32768, device=device, dtype=torch.bfloat16)
    out = a.new_empty(8192, 8192)
    strassen_backend.multiply(a, a, out, levels, None)  # cuBLAS allocates its workspace
    torch.cuda.reset_peak_memory_stats()
    strassen_backend.multiply(a, a, out, levels, None)
    used = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert used == pytest.approx(strassen_backend.scratch_bytes(a, a, levels, False), rel=0.1)


@pytest.mark.parametrize("sample_misleads", [False, True])
def test_an_operand_is_read_again_only_if_its_sample_misled(device, monkeypatch, sample_misleads):
    monkeypatch.setattr(algorithm, "_MIN_SAMPLE", 64)
    a = randn_with_outliers(200, 200, torch.float16, device)
    b = randn_with_outliers(200, 200, torch.float16, device)
    if sample_misleads:
        a[:64, 150] = 0
        b[150, :] *= 64
    second_reads = []
    row_norms = norms.row_norms

    def record_second_read(*args, only_if=None, **kwargs):
        if only_if is not None:
            second_reads.append(bool(only_if))
        return row_norms(*args, only_if=only_if, **kwargs)

    monkeypatch.setattr(norms, "row_norms", record_second_read)
    actual = ops.matmul(a, b, path="strassen")
    assert second_reads == [sample_misleads] * 2
    assert error_ratio_with_outliers(actual, a @ b, a, b) <= 4


@on_gpu
def test_strassen_in_a_cuda_graph_follows_its_inputs(device):
    x = torch.randn(1024, 1024, device=device).bfloat16()

    def run():
        return ops.matmul(x, x, path="strassen"), ops.gram(x, path="strassen")

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    x.copy_(randn_with_outliers(1024, 1024, x.dtype, device))
    x[:512, 700] = 0
    graph.replay()
    assert all(map(torch.equal, replayed, run()))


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
    size = 250 if path == "strassen" else 500
    if device != "cpu":
        size *= 8
    max_error_ratio = 4 if path == "strassen" else 16
    a = randn_with_outliers(size, size + 1, dtype, device)
    b = randn_with_outliers(size + 1, size - 3, dtype, device) / 16
    actual = ops.matmul(a, b, path=path)
    assert error_ratio_with_outliers(actual, a @ b, a, b) <= max_error_ratio
    assert error_ratio(actual, a @ b, a, b, dim=1) <= max_error_ratio
    assert not actual[:, (size - 3) // 3].any()  # this column of b is zero


@pytest.mark.parametrize("path", ["strassen", pytest.param("strassen2", marks=on_gpu)])
def test_int8_is_exact_and_fp64_nearly(device, path):
    a = torch.randint(-128, 128, (200, 250), dtype=torch.int8, device=device)
    b = torch.randint(-128, 128, (250, 140), dtype=torch.int8, device=device)
    a[0] = -128
    b[:, 0] = -128
    exact = a.double() @ b.double()
    assert torch.equal(ops.matmul(a, b, path=path).double(), exact)
    torch.testing.assert_close(
        ops.matmul(a.double() / 3, b.double(), path=path), exact / 3, rtol=0, atol=1e-8
    )


@on_gpu
def test_fp8(device):
    a = randn_with_outliers(512, 512, torch.float8_e4m3fn, device)
    b = randn_with_outliers(512, 512, torch.float8_e4m3fn, device)
    assert error_ratio(ops.matmul(a, b, path="strassen"), ops.matmul(a, b), a, b, 1) <= 4


@on_gpu
@pytest.mark.parametrize("tokens", [2048, 262144])
def test_the_triangles_error_does_not_grow_with_the_tokens(device, each_kernel_backend, tokens):
    x = (randn_with_outliers(tokens, 4096, torch.float32, device) + 0.1).bfloat16()
    actual = ops.gram(x, path="triangle")
    assert_is_gram(actual, x, 2e-5)
    assert gram_error(actual, x) <= 2 * gram_error(torch.mm(x.T, x, out_dtype=torch.float32), x)
    assert torch.equal(ops.gram(x, path="triangle"), actual)


@on_gpu
@pytest.mark.parametrize(
    "shape", [(1, 8), (9, 1), (3, 700, 1001), (5000, 3329), (9000, 2056), (70, 100, 256)]
)
@pytest.mark.parametrize("row_major", [True, False])
def test_the_triangle_at_ragged_sizes(device, each_kernel_backend, shape, row_major):
    x = torch.randn(shape, device=device).bfloat16()
    x = x if row_major else x.mT.contiguous().mT
    actual = ops.gram(x, path="triangle")
    assert_is_gram(actual, x, 2e-5)
    assert torch.equal(ops.gram(x, actual.clone(), path="triangle"), 2 * actual)


@on_gpu
@pytest.mark.parametrize("shape", [(262144, 11008), (512, 47104)], ids=["input", "result"])
@pytest.mark.parametrize("path", ["triangle", "strassen"])
def test_past_two_to_the_31_elements(device, shape, path):
    x = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_()
    x[-1] *= 8
    sampled = torch.tensor([0, 1, 5000, *range(shape[1] - 130, shape[1])], device=device)
    actual = ops.gram(x, path=path)[sampled[:, None], sampled]
    assert_is_gram(actual, x[:, sampled], 2e-5 if path == "triangle" else 5e-4)


@on_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("path", ["stock", "triangle"])
def test_each_dtype_on_a_gpu(dtype, path):
    x = randn_with_outliers(1000, 777, dtype, "cuda")
    assert_is_gram(ops.gram(x, path=path), x, 1e-14 if dtype == torch.float64 else 1e-5)


@pytest.mark.parametrize("dtype", LOW_PRECISION)
@pytest.mark.parametrize("shape", [(1, 1), (37, 300), (5, 128)])
def test_packing_keeps_every_non_zero(device, dtype, shape, monkeypatch):
    monkeypatch.setattr(TwELL, "from_dense", lambda *_: pytest.fail("fell back to PyTorch"))
    x = torch.randn(shape, device=device).to(dtype)
    x[1:] *= torch.rand_like(x[1:]) < 0.05
    x[-1, -1] = torch.nan
    packed = gram_module.pack_twell(x)
    torch.testing.assert_close(packed.to_dense(), x, atol=0, rtol=0, equal_nan=True)
    assert packed.counts.sum() == x.count_nonzero()
