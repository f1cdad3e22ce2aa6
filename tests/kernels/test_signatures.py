"""A launch's arguments are matched to the kernel's C signature by name and type."""

import re
from pathlib import Path

import pytest
import torch

from sparsetrain import csrc
from sparsetrain.kernels.signatures import Parameter, check_arguments, in_signature_order, signature

KERNEL = "spmspv.add_slots"


def arguments(**changes):
    valid = {
        "slots": torch.empty(1),
        "bias": None,
        "y": torch.empty(1, dtype=torch.bfloat16),
        "rows": 7,
        "team": 3,
    }
    return valid | changes


def test_every_kernels_signature_is_read():
    sources = Path(csrc.__file__).parent.glob("*.cu")
    kernels = [
        f"{path.stem}.{name}"
        for path in sources
        for name in re.findall(r"(\w+)_hopper\(", path.read_text())
    ]
    assert len(kernels) >= 16
    for kernel in kernels:
        assert all(
            p.is_pointer or p.c_type in ("TensorMap", "int", "u32", "i64")
            for p in signature(kernel)
        ), kernel
    assert signature(KERNEL)[0] == Parameter("slots", "float", is_pointer=True)


def test_arguments_come_out_in_the_signatures_order():
    backward = dict(reversed(arguments().items()))
    assert in_signature_order(KERNEL, (), backward)[-2:] == [7, 3]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("slots", torch.empty(1, dtype=torch.int32)),
        ("y", torch.empty(1)),
        ("bias", 0),
        ("rows", None),
        ("rows", 7.0),
    ],
)
def test_a_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=rf"{KERNEL}.* {name} "):
        check_arguments(KERNEL, arguments(**{name: value}))


def test_a_missing_or_unknown_argument_is_named():
    with pytest.raises(TypeError, match="team"):
        in_signature_order(
            KERNEL, (("UNSEEN", 1),), {k: v for k, v in arguments().items() if k != "team"}
        )
    with pytest.raises(TypeError, match="extra"):
        check_arguments(KERNEL, arguments(extra=1))
