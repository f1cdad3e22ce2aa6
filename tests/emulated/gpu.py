"""A replacement for `cuda.launch` that runs the kernels of csrc/ on CPU tensors.

Most kernels run from their own source, which g++ compiles with the headers in this folder in place
of those that hold PTX. The four kernels that use wgmma have stand-ins in PyTorch, which read and
write the same buffers. Each stand-in takes its kernel's parameters in order, and then its defines.
"""

import ctypes
import shutil
import subprocess
from pathlib import Path

import torch
import torch.nn.functional as F

from sparsetrain import csrc
from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.kernels.signatures import check_arguments, signature, split_kernel_name

# These are constants of the CUDA sources.
TILE = 128
GROUP = 64
BUCKET_WIDTH = 64
TILE_K = 64
K_SHARES = 2**12

MAX_ARGUMENTS = 24  # as in this folder's hopper.cuh
GXX_OPTIONS = "-std=c++20 -O1 -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -w"


class TensorMap:
    """A replacement for `cuda.tensor_map`, which keeps the tensor for the stand-ins."""

    def __init__(self, tensor, rows):
        self.tensor = tensor

    def getPtr(self):
        return self.tensor.data_ptr()


def operand(matrix, scale, is_fp8):
    """Return a GEMM's operand in fp32. In FP8, each 16-bit element holds two values."""
    return matrix.view(torch.float8_e4m3fn).float() * scale if is_fp8 else matrix.float()


def twell_gate(
    x,
    weight,
    bias,
    words,
    counts,
    firing,
    token_mask,
    tokens,
    hidden,
    neurons,
    x_scale,
    weight_scale,
    FP8=0,
):
    """Stand in for twell_gate.cu."""
    assert hidden == x.shape[1]
    gate = F.linear(operand(x, x_scale, FP8), operand(weight, weight_scale, FP8), bias).to(x.dtype)
    twell_tiles = counts.shape[1]
    fired = ~(gate <= 0)  # A NaN fires too.
    fired = F.pad(fired, (0, twell_tiles * TILE - neurons)).view(tokens, twell_tiles, TILE)
    counts.copy_(fired.sum(2))

    token, tile, column = fired.nonzero().T
    slot = fired.cumsum(2)[fired] - 1
    neuron = tile * TILE + column
    value_bits = gate.view(torch.int16)[token, neuron].long() & 0xFFFF
    words[token, slot // 4, tile, slot % 4] = (neuron << 16 | value_bits).int()

    if token_mask is not None:
        neuron = neuron[token_mask[token]]
    firing += neuron.bincount(minlength=neurons)


def union_sample(
    x,
    weight,
    bias,
    token_order,
    union_indices,
    union_lengths,
    spans,
    counters,
    out,
    span_list,
    tokens,
    hidden,
    capacity,
    x_scale,
    weight_scale,
    FP8=0,
):
    """Stand in for union_sample.cu."""
    assert hidden == x.shape[1]
    x = operand(x, x_scale, FP8)
    weight = operand(weight, weight_scale, FP8)
    span_count = counters.view(torch.int32)[4 + span_list]  # `FfnCounters::span_counts`
    for code in spans[span_list, :span_count].tolist():
        first_bucket, further_buckets = divmod(code, 4)
        tile, start = divmod(first_bucket * BUCKET_WIDTH, capacity)
        end = min(start + (1 + further_buckets) * BUCKET_WIDTH, union_lengths[tile])
        rows = x[token_order[tile * TILE :][:TILE]]
        neurons = union_indices[tile, start:end]
        span_bias = None if bias is None else bias[neurons]
        result = F.linear(rows, weight[neurons], span_bias)
        out[tile * TILE :][: len(rows), start:end] = result


def union_products(
    entries,
    bucket_sizes,
    union_indices,
    union_lengths,
    row_order,
    dense,
    second_dense,
    bias,
    out,
    second_out,
    third_out,
    tiles,
    capacity,
    *_,
    BY_COLUMNS,
    MATRICES,
    FP32_OUT,
    ACCUMULATE,
):
    """Stand in for union_products.cu."""
    assert bucket_sizes[-1] == 0  # The kernel needs it as its job counter.
    tile_rows = GROUP if BY_COLUMNS else TILE
    entry_values = MATRICES + 1 if BY_COLUMNS else MATRICES
    operands = [dense] * (entry_values - 1) + [second_dense]
    outs = [out, second_out, third_out]
    sizes = bucket_sizes[:-1].view(tiles, -1)
    # [tiles, buckets, slots, 16-bit fields]
    fields = entries.view(torch.int16).view(*sizes.shape, tile_rows * BUCKET_WIDTH, -1)

    for tile, length in enumerate(union_lengths.tolist()):
        # Expand the tile's buckets into one dense matrix for each value of an entry.
        left = torch.zeros(entry_values, tile_rows, capacity)
        for bucket in range(max(ceil_div(length, BUCKET_WIDTH), 1)):
            used = fields[tile, bucket, : sizes[tile, bucket]]
            coordinate = used[:, 0].long()
            row = coordinate // BUCKET_WIDTH
            position = bucket * BUCKET_WIDTH + coordinate % BUCKET_WIDTH
            left[:, row, position] = used.view(dense.dtype)[:, 1 : entry_values + 1].T.float()

        union = union_indices[tile, :length]
        results = [
            matrix[:, :length] @ operand[union].float()
            for matrix, operand in zip(left, operands, strict=True)
        ]
        if not BY_COLUMNS:
            results = [sum(results, 0 if bias is None else bias)]

        rows = row_order[tile * tile_rows :][:tile_rows]
        for index, result in enumerate(results):
            old = outs[index][rows] if ACCUMULATE and index < MATRICES else 0
            outs[index][rows] = (result[: len(rows)] + old).to(outs[index].dtype)


def gram_triangle(
    x,
    job_table,
    out,
    partial_sums,
    addend,
    beta_bits,
    jobs,
    features,
    tokens,
    *,
    ROW_MAJOR,
    ACCUMULATE,
    ROUNDED,
    CARRY_STEPS,
):
    """Stand in for gram_triangle.cu."""
    assert out.dtype == (x.dtype if ROUNDED else torch.float32)
    assert partial_sums.dtype == torch.float32
    beta = torch.tensor(beta_bits, dtype=torch.int32).view(torch.float32)
    side = partial_sums.shape[1]
    x = F.pad((x if ROW_MAJOR else x.mT).float(), (0, side))  # TMA reads zeros past the edge.
    steps = ceil_div(tokens, TILE_K)
    for matrix, row, column, first_share, end_share, slot in job_table[:jobs].tolist():
        start, end = (steps * share // K_SHARES * TILE_K for share in (first_share, end_share))
        rows = slice(row, row + side)
        columns = slice(column, column + side)
        tile = x[matrix, start:end, rows].T @ x[matrix, start:end, columns]
        if addend is not None and first_share == 0:
            tile += beta * F.pad(addend[matrix].float(), (0, side, 0, side))[rows, columns]
        if slot >= 0:
            partial_sums[slot] = tile
            continue
        tile = tile[: features - row, : features - column]
        if row == column:
            tile = tile.tril() + tile.tril(-1).T
        if ACCUMULATE:
            tile = tile + out[matrix, rows, columns]
        out[matrix, rows, columns] = tile
        out[matrix, columns, rows] = tile.T


def block_size(kernel, defines):
    """Return the threads in a kernel's launch bounds, which g++ ignores."""
    if kernel == "spmm":
        return 32 * defines["WARPS_M"] * defines["WARPS_K"]
    if kernel in ("spmspv", "int4_gemv"):
        return 32 * defines["WARPS"]
    if kernel == "int4_gemm":
        return 128 * defines["WARPS_K"]
    return {
        "orders.order_keys": 1024,
        "orders.order_parts": 1024,
        "unions.token_unions": 1024,
        "unions.neuron_unions": 1024,
        "ffn_entries.entries_forward": 128,
        "ffn_entries.entries_backward": 128,
        "spmm.add_slots": 256,
        "spmspv.add_slots": 128,
        "int4_gemv.add_slots": 256,
        "int4_gemm.add_slots": 256,
        "int4_gemm.int4_expand": 128,
        "three_layer_expand": 128,
        "rlc_csc_expand": 256,
    }[kernel]


def as_integer(argument):
    """Return the 64 bits that a kernel receives for a tensor, a null pointer or an integer."""
    if argument is None:
        return 0
    return argument.data_ptr() if torch.is_tensor(argument) else argument


class EmulatedGpu:
    """Compiles the kernels for the CPU in `folder`, and launches them."""

    def __init__(self, folder):
        self._folder = folder
        self._libraries = {}
        shutil.copytree(Path(csrc.__file__).parent, folder, dirs_exist_ok=True)
        for header in Path(__file__).parent.glob("*.cuh"):
            shutil.copy(header, folder)

    def _load_library(self, source, defines):
        macros = [f"-D{name}={value}" for name, value in defines.items()]
        path = self._folder / f"{source}{''.join(macros)}.so"
        if path not in self._libraries:
            source_path = self._folder / f"{source}.cu"
            command = ["g++", *GXX_OPTIONS.split(), *macros, "-o", path, "-x", "c++", source_path]
            subprocess.run(command, check=True)
            library = ctypes.CDLL(path)
            library.emulate.restype = ctypes.c_bool
            self._libraries[path] = library
        return self._libraries[path]

    def launch(self, kernel, like, *, grid, arguments, shared_bytes=0, defines=None, pdl=False):
        """Run a kernel as `cuda.launch` would, but check the arguments of every launch."""
        defines = defines or {}
        check_arguments(kernel, arguments)
        values = [arguments[parameter.name] for parameter in signature(kernel)]

        stand_ins = {
            "twell_gate": twell_gate,
            "union_sample": union_sample,
            "union_products": union_products,
            "gram_triangle": gram_triangle,
        }
        if kernel in stand_ins:
            values = [value.tensor if isinstance(value, TensorMap) else value for value in values]
            stand_ins[kernel](*values, **defines)
            return

        source, c_name = split_kernel_name(kernel)
        library = self._load_library(source, defines)
        integers = (ctypes.c_int64 * MAX_ARGUMENTS)(*map(as_integer, values))
        threads = block_size(kernel, defines)
        finished = library.emulate(library[c_name], grid, threads, shared_bytes, integers)
        assert finished, f"{kernel} deadlocked"
