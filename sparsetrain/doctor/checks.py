"""Every check: its case, what it needs of the machine, and the kernels that it must be seen to launch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from sparsetrain.common import devices
from sparsetrain.doctor import cases
from sparsetrain.doctor.trial import Comparison, Trial
from sparsetrain.formats import RlcCsc, ThreeLayer
from sparsetrain.kernels import cuda

HOPPER, CUDA, TRITON, TORCH = "Hopper CUDA", "CUDA", "Triton", "plain torch"


class Check(NamedTuple):
    name: str
    path: str
    case: Callable[[Trial], Iterator[Comparison]]
    kernels: str = ""
    """Apart by spaces: Triton's by their function, and those of csrc/ as `cuda.launch` names them."""
    dtype: torch.dtype | None = None
    """If not the 16-bit type that was asked for."""

    def obstacle(self, device: torch.device) -> str | None:
        """Say why it cannot run, or return None if it can."""
        if self.path == TORCH:
            return None
        if (why := devices.triton_unsupported_reason(device)) or self.path == TRITON:
            return why
        if why := cuda.why_no_compiler():
            return f"NVRTC does not load ({why})"
        return (
            None if self.path == CUDA or cuda.is_hopper(device) else "the kernels need a Hopper GPU"
        )


_HOPPER_FFN = (
    "twell_gate orders.order_keys orders.order_parts unions.token_unions unions.neuron_unions union_sample "
    "ffn_entries.entries_forward ffn_entries.entries_backward union_products transpose_kernel"
)
_TRITON_FFN = (
    "twell_gate_kernel rank_neurons_kernel build_unions_kernel union_sample_kernel entries_forward_kernel "
    "entries_backward_kernel expand_kernel union_rows_kernel union_columns_kernel transpose_kernel"
)
_FROM_TWELL = "twell_pack_kernel gram_pairs_kernel clear_tail_kernel gram_triangle_kernel"
_STRASSEN = "row_squares_kernel strassen_sums_kernel"

_KERNELS = (
    Check("sparse FFN, forward and backward", HOPPER, cases.sparse_ffn, _HOPPER_FFN),
    Check("sparse FFN, forward and backward", TRITON, cases.sparse_ffn, _TRITON_FFN),
    Check("few-token FFN", TRITON, cases.few_token_ffn, "few_hidden_kernel skip_columns_kernel"),
    Check("gram", HOPPER, cases.gram, "gram_triangle gram_pieces_kernel"),
    Check("gram", TRITON, cases.gram, "gram_triangle_kernel gram_pieces_kernel"),
    Check("gram from TwELL", TRITON, cases.gram_from_twell, _FROM_TWELL),
    Check("Strassen, fused", TRITON, cases.strassen, f"{_STRASSEN} strassen_kernel"),
    Check(
        "Strassen", TRITON, cases.strassen, f"{_STRASSEN} strassen_combine_kernel", torch.float32
    ),
    Check("GPTQ columns", TRITON, cases.gptq_columns, "gptq_columns_kernel", torch.float32),
    Check("spmm", CUDA, cases.spmm, "spmm spmm.add_slots"),
    Check(
        "expanding three layers", CUDA, partial(cases.expand, form=ThreeLayer), "three_layer_expand"
    ),
    Check("spmspv on RLC-CSC", CUDA, cases.spmspv, "spmspv spmspv.add_slots"),
    Check(
        "spmspv on dense columns",
        CUDA,
        partial(cases.spmspv, by_column=True),
        "spmspv spmspv.add_slots",
    ),
    Check("expanding RLC-CSC", CUDA, partial(cases.expand, form=RlcCsc), "rlc_csc_expand"),
    Check("decoding attention", TRITON, cases.attention, "attend_kernel join_spans_kernel"),
)
_ONLY_IN_KERNELS = ("Strassen, fused", "decoding attention")
_PLAIN = {
    check.name: Check(check.name, TORCH, check.case, dtype=torch.float32)
    for check in _KERNELS
    if check.name not in _ONLY_IN_KERNELS
}
CHECKS = (*_KERNELS, *_PLAIN.values())
