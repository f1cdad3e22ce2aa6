"""The magnitudes of a layer's inputs, in 2 MB however many there are."""

import torch
from torch import Tensor

_DROPPED = 13  # of fp32's bits. The ten that stay of its fraction are as many as fp16 has.
_INFINITY = 0x7F800000
_BINS = (_INFINITY >> _DROPPED) + 1
_CHUNK = 2**22


class Histogram:
    """A bin ends at the number whose leading bits are its index, and includes it.

    So zero has a bin of its own, and the counts up to a bin are exactly those of |x| <= its end.
    """

    def __init__(self, device: torch.device) -> None:
        self.counts = torch.zeros(_BINS, dtype=torch.int64, device=device)

    def add(self, x: Tensor) -> None:
        for part in x.flatten().split(_CHUNK):
            bits = part.abs().float().view(torch.int32).clamp_(0, _INFINITY)
            bins = bits.add_((1 << _DROPPED) - 1).bitwise_right_shift_(_DROPPED)
            self.counts += torch.bincount(bins, minlength=_BINS)

    @property
    def finite(self) -> bool:
        return not self.counts[-1]

    def cut(self, sparsity: float) -> tuple[float, float]:
        """The least threshold that comes nearest to this share of zeros, and the share that it gives."""
        below = self.counts.cumsum(0)
        total = int(below[-1])
        at = int((below - round(sparsity * total)).abs().argmin())
        return float(torch.tensor(at << _DROPPED, dtype=torch.int32).view(torch.float32)), int(
            below[at]
        ) / total
