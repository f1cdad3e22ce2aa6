"""The table of checks. Every kernel must be named in it, which a test enforces."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from sparsetrain.common import devices
from sparsetrain.doctor import cases
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.kernels import cuda

# The backends, by the names that the table and `--json` give them under `path`.
HOPPER = "Hopper CUDA"
CUDA = "CUDA"
TRITON = "Triton"
TORCH = "plain torch"


class KernelCheck(NamedTuple):
    """One test case on one backend.

    Attributes:
        name: The name in the table.
        backend: `HOPPER`, `CUDA`, `TRITON` or `TORCH`.
        case: A function from `cases`.
        kernels: The kernels that the case must be seen to launch. A Triton kernel goes by the name
            of its function, and a CUDA kernel by the name that `cuda.launch` takes.
        dtype: The dtype to run in, or None for the bf16 or fp16 that the user asked for.
        needs_fp8: Whether the GPU must have FP8.
    """

    name: str
    backend: str
    case: Callable[[cases.CaseInputs], Iterator[cases.Comparison]]
    kernels: tuple[str, ...] = ()
    dtype: torch.dtype | None = None
    needs_fp8: bool = False

    def unsupported_reason(self, device: torch.device) -> str | None:
        """Return why this check cannot run on `device`, or None if it can."""
        if self.backend == TORCH:
            return None
        # The CUDA backends need all that the Triton backend does.
        if reason := devices.triton_unsupported_reason(device):
            return reason
        if self.needs_fp8 and not devices.has_fp8(device):
            return "FP8 needs compute capability 8.9"
        if self.backend == TRITON:
            return None
        if reason := cuda.compiler_unsupported_reason():
            return f"NVRTC does not load ({reason})"
        if self.backend == HOPPER and not cuda.is_hopper(device):
            return "the kernels need a Hopper GPU"
        return None


_GPU_CHECKS = (
    KernelCheck(
        "sparse FFN, forward and backward",
        HOPPER,
        cases.sparse_ffn,
        kernels=(
            "twell_gate",
            "orders.order_keys",
            "orders.order_parts",
            "unions.token_unions",
            "unions.neuron_unions",
            "union_sample",
            "ffn_entries.entries_forward",
            "ffn_entries.entries_backward",
            "union_products",
            "transpose_kernel",
        ),
    ),
    KernelCheck(
        "sparse FFN, forward and backward",
        TRITON,
        cases.sparse_ffn,
        kernels=(
            "twell_gate_kernel",
            "rank_neurons_kernel",
            "build_unions_kernel",
            "union_sample_kernel",
            "entries_forward_kernel",
            "entries_backward_kernel",
            "expand_kernel",
            "union_rows_kernel",
            "union_columns_kernel",
            "transpose_kernel",
        ),
    ),
    # The square is applied only in these kernels.
    KernelCheck(
        "sparse FFN with squared ReLU",
        HOPPER,
        partial(cases.sparse_ffn, activation="relu2"),
        kernels=("ffn_entries.entries_forward", "ffn_entries.entries_backward"),
    ),
    KernelCheck(
        "sparse FFN with squared ReLU",
        TRITON,
        partial(cases.sparse_ffn, activation="relu2"),
        kernels=("entries_forward_kernel", "entries_backward_kernel"),
    ),
    KernelCheck(
        "few-token FFN",
        TRITON,
        cases.few_token_ffn,
        kernels=("few_hidden_kernel", "skip_columns_kernel"),
    ),
    KernelCheck("gram", HOPPER, cases.gram, kernels=("gram_triangle", "gram_pieces_kernel")),
    KernelCheck("gram", TRITON, cases.gram, kernels=("gram_triangle_kernel", "gram_pieces_kernel")),
    KernelCheck(
        "gram from TwELL",
        TRITON,
        cases.gram_from_twell,
        kernels=(
            "twell_pack_kernel",
            "gram_pairs_kernel",
            "clear_tail_kernel",
            "gram_triangle_kernel",
        ),
    ),
    KernelCheck(
        "Strassen in 16 bits",
        TRITON,
        cases.strassen,
        kernels=(
            "row_squares_kernel",
            "both_squares_kernel",
            "strassen_operands_kernel",
            "strassen_result_kernel",
        ),
    ),
    KernelCheck(
        "Strassen",
        TRITON,
        cases.strassen,
        kernels=("row_squares_kernel", "strassen_sums_kernel", "strassen_combine_kernel"),
        dtype=torch.float32,
    ),
    KernelCheck(
        "GPTQ columns",
        TRITON,
        cases.gptq_columns,
        kernels=("gptq_columns_kernel",),
        dtype=torch.float32,
    ),
    KernelCheck("Muon's momentum", TRITON, cases.muon_momentum, kernels=("nesterov_kernel",)),
    KernelCheck(
        "RoPE and RMSNorm",
        TRITON,
        cases.training_layer,
        kernels=("rope_kernel", "rope_backward_kernel", "rms_norm_backward_kernel"),
    ),
    KernelCheck("FP8 Linear", TRITON, cases.fp8_linear, ("fp8_cast_kernel",), needs_fp8=True),
    KernelCheck("spmm", CUDA, cases.spmm, kernels=("spmm", "spmm.add_slots")),
    KernelCheck(
        "expanding three layers",
        CUDA,
        partial(cases.expand, weight_format=ThreeLayer),
        kernels=("three_layer_expand",),
    ),
    KernelCheck("spmspv on RLC-CSC", CUDA, cases.spmspv, kernels=("spmspv", "spmspv.add_slots")),
    KernelCheck(
        "spmspv on dense columns",
        CUDA,
        partial(cases.spmspv, by_column=True),
        kernels=("spmspv", "spmspv.add_slots"),
    ),
    KernelCheck(
        "expanding RLC-CSC",
        CUDA,
        partial(cases.expand, weight_format=RlcCsc),
        kernels=("rlc_csc_expand",),
    ),
    KernelCheck(
        "4-bit weights by column",
        CUDA,
        cases.int4_columns,
        kernels=(
            "int4_gemv",
            "int4_gemv.add_slots",
            "int4_gemm",
            "int4_gemm.add_slots",
            "int4_gemm.int4_expand",
        ),
    ),
    KernelCheck(
        "quantized weights",
        TRITON,
        cases.quantized,
        kernels=("quantized_gemv_kernel", "quantized_gemm_kernel", "quantized_expand_kernel"),
    ),
    KernelCheck(
        "quantized ReLU FFN",
        TRITON,
        cases.quantized_ffn,
        kernels=("quantized_hidden_kernel",),
    ),
    KernelCheck(
        "decoding attention",
        TRITON,
        cases.attention,
        kernels=("attend_kernel", "join_spans_kernel"),
    ),
)

# Each name above is also checked once on the PyTorch reference backend, if it has one.
_WITHOUT_REFERENCE_BACKEND = ("Strassen in 16 bits", "RoPE and RMSNorm", "decoding attention")
_REFERENCE_CHECKS = {
    check.name: KernelCheck(check.name, TORCH, check.case, dtype=torch.float32)
    for check in _GPU_CHECKS
    if check.name not in _WITHOUT_REFERENCE_BACKEND
}

CHECKS = (*_GPU_CHECKS, *_REFERENCE_CHECKS.values())
