"""A launch's arguments are matched to the kernel's C signature by name and type."""

import re
from pathlib import Path

import pytest
import torch

from sparsetrain import csrc
from sparsetrain.kernels.signatures import (
    KernelParameter,
    check_arguments,
    in_signature_order,
    signature,
)

KERNEL = "spmspv.add_slots"


def make_arguments(**changes):
    """Return valid arguments for `KERNEL`, with the given changes."""
    valid = {
        "partial_sums": torch.empty(1),
        "bias": None,
        "y": torch.empty(1, dtype=torch.bfloat16),
        "rows": 7,
        "warps_per_job": 3,
    }
    return valid | changes


def test_every_kernels_signature_is_parsed():
    kernels = [
        f"{path.stem}.{name}"
        for path in Path(csrc.__file__).parent.glob("*.cu")
        for name in re.findall(r"(\w+)_hopper\(", path.read_text())
    ]
    assert len(kernels) >= 16
    for kernel in kernels:
        by_value = {parameter.c_type for parameter in signature(kernel) if not parameter.is_pointer}
        assert by_value <= {"TensorMap", "int", "u32", "i64"}, kernel
    assert signature(KERNEL)[0] == KernelParameter("partial_sums", "float", is_pointer=True)


def test_arguments_come_out_in_the_signatures_order():
    reversed_arguments = dict(reversed(make_arguments().items()))
    assert in_signature_order(KERNEL, (), reversed_arguments)[-2:] == [7, 3]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("partial_sums", torch.empty(1, dtype=torch.int32)),
        ("y", torch.empty(1)),
        ("bias", 0),
        ("rows", None),
        ("rows", 7.0),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=rf"{KERNEL}.* {name} "):
        check_arguments(KERNEL, make_arguments(**{name: value}))


def test_a_missing_or_unknown_argument_is_named():
    incomplete = make_arguments()
    del incomplete["warps_per_job"]
    # Only the first launch with a set of defines is checked, so these must be new.
    with pytest.raises(TypeError, match="warps_per_job"):
        in_signature_order(KERNEL, (("UNSEEN", 1),), incomplete)
    with pytest.raises(TypeError, match="extra"):
        check_arguments(KERNEL, make_arguments(extra=1))
