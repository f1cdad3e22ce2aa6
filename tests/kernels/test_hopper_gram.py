"""The launcher of gram_triangle.cu on a CPU, where the emulator checks each launch's arguments.

On a GPU, the other tests of `ops.gram` run the kernel itself.
"""

import pytest
import torch

pytest.importorskip("triton")

from sparsetrain.kernels import cuda, tiling
from sparsetrain.kernels.gram.gram_triangle import gram_triangle

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the emulator")


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("row_major", [True, False])
def test_whole_and_split_tiles_cover_the_result(csrc_device, monkeypatch, row_major, add):
    """Five clusters take the six tiles, so the last tile is split along K."""
    emulated_launch = cuda.launch
    slots = []

    def recording_launch(*args, arguments, **kwargs):
        slots.extend(arguments["job_table"][:, -1].tolist())
        emulated_launch(*args, arguments=arguments, **kwargs)

    monkeypatch.setattr(cuda, "launch", recording_launch)
    monkeypatch.setattr(cuda, "is_hopper", lambda _: True)
    monkeypatch.setattr(tiling, "sm_count", lambda _: 10)

    x = torch.randint(-2, 3, (2, 1200, 264)).bfloat16()  # Small integers have exact sums.
    if not row_major:
        x = x.mT.contiguous().mT
    out = torch.ones(2, 264, 264)
    gram_triangle(x, out, add)

    assert sorted(slots) == [-1] * 5 + [0, 1]
    expected = x.float().mT @ x.float()
    assert torch.equal(out, expected + 1 if add else expected)


def test_the_blocks_that_strassen_computes_are_left_untouched(csrc_device, monkeypatch):
    monkeypatch.setattr(cuda, "is_hopper", lambda _: True)
    monkeypatch.setattr(tiling, "sm_count", lambda _: 4)
    x = torch.randint(-2, 3, (1, 64, 264)).bfloat16()
    out = torch.full((1, 264, 264), 0.5)
    gram_triangle(x, out, add=False, split=256)
    expected = x.float().mT @ x.float()
    expected[:, 256:, :256] = 0.5
    expected[:, :256, 256:] = 0.5
    assert torch.equal(out, expected)
