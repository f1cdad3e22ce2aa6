"""The state and update rule of Muon, and of its variant NorMuon.

For each matrix with gradient G:

    M ← μ M + (1 − μ) G                             the momentum
    X = μ M + (1 − μ) G, scaled to a norm of 1      Nesterov's look ahead
    X ← (a I + b A + c A²) X, with A = X Xᵀ         five Newton–Schulz steps, in bf16 on a GPU
    W ← W − 0.2 lr √max(rows, columns) X

This is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`. Here, matrices of one shape are
batched, and the two symmetric products of a large one come from the triangle kernel.

NorMuon (Li et al., arXiv 2510.05491) evens out the neurons before the last line. A neuron is a row
of X, or a column if X has more columns than rows:

    v ← β₂ v + (1 − β₂) ‖neuron‖²
    X ← X / √v for each neuron, scaled back to the norm that X had
"""

import functools
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sparsetrain.common import devices
from sparsetrain.common.versions import format_header
from sparsetrain.ops.gram import rounded_gram
from sparsetrain.optim.matrix_optimizer import BlockBatch, MatrixOptimizer
from sparsetrain.optim.settings import OptimSettings, check_muon_options

_VERSIONS = {"muon": 1, "normuon": 1}

# These three are the defaults of `torch.optim.Muon`.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MIN_NORM = 1e-7

# This is the typical root mean square of AdamW's update, in units of the learning rate.
_UPDATE_RMS = 0.2
# A matrix whose shorter side is below this takes cuBLAS's whole GEMMs, because the triangle saves
# little on few tiles. `bench muon` times both.
_MIN_TRIANGLE_SIZE = 2048
# NorMuon adds this share of the mean v to each neuron's, so none is enlarged over 100 times more
# than a typical one.
_MOMENT_DAMPING = 1e-4


class Muon(MatrixOptimizer):
    """Muon for matrices, and AdamW for all other parameters, with one learning rate for both.

    Its state is fp32, or fp64 for fp64 parameters. `counts()` returns `steps` and `skipped_steps`.

    Args:
        params: Parameters, groups of them, or a model. Vectors get AdamW, and so does a group with
            `precondition=False`. A model's embeddings and head are put in such a group, and its
            vectors get no weight decay.
        lr, weight_decay: As in AdamW. They apply to all parameters.
        betas, eps: As in AdamW. They apply only to the parameters that get AdamW.
        momentum: The decay of the matrices' Nesterov momentum.
        process_group: Under DDP, the ranks that divide the matrices' work and state.
    """

    name = "muon"
    state_header = format_header(name, _VERSIONS[name])
    row_state = ("momentum_buffer",)
    # A square matrix whose gradient is copied needs the most: 3.64 fp32 tensors were measured.
    scratch_tensors = 4
    # On an H100, half of this makes an update 11% slower, and twice this only 1% faster.
    max_batch_numel = 2**26

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        momentum: float = OptimSettings.momentum,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, process_group=process_group, momentum=momentum
        )

    @classmethod
    def fixed_options(cls, settings: OptimSettings) -> dict[str, Any]:
        return {"momentum": settings.momentum}

    def check_options(self, group: Mapping[str, Any]) -> None:
        super().check_options(group)
        check_muon_options(SimpleNamespace(**group), self._title())

    @staticmethod
    def state_shapes(rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        return {"momentum_buffer": (rows, columns)}

    def compute_updates(self, batch: BlockBatch, group: Mapping[str, Any]) -> Tensor:
        return self._orthogonal_momentum(batch, group, -group["lr"])

    @staticmethod
    def _orthogonal_momentum(batch: BlockBatch, group: Mapping[str, Any], lr: float) -> Tensor:
        """Advance the momentum, and return the update that the signed rate `lr` gives."""
        x = look_ahead(batch, group["momentum"])
        # A masked matrix is divided by infinity. The iteration keeps its zeros.
        norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=_MIN_NORM)
        x /= norms.div_(batch.mask)
        # An orthogonal matrix has a root mean square of 1 / √max(rows, columns).
        scale = lr * _UPDATE_RMS * math.sqrt(max(x.shape[1:]))
        return orthogonalize(x, scale, use_triangle=min(x.shape[1:]) >= _MIN_TRIANGLE_SIZE)


class NorMuon(Muon):
    """Muon in which every neuron's update has about the same size. The arguments are `Muon`'s.

    Under Muon, a neuron that seldom fires gets a small share of its matrix's update. The second of
    `betas` is also the decay of the neurons' second moments.
    """

    name = "normuon"
    state_header = format_header(name, _VERSIONS[name])

    @classmethod
    def _title(cls) -> str:
        return "NorMuon"

    @staticmethod
    def state_shapes(rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        neurons = (rows, 1) if rows >= columns else (1, columns)
        return Muon.state_shapes(rows, columns) | {"neuron_moment": neurons}

    def compute_updates(self, batch: BlockBatch, group: Mapping[str, Any]) -> Tensor:
        # The rate comes last, so that the moments do not follow its schedule.
        x = self._orthogonal_momentum(batch, group, 1.0)
        moment = batch.state["neuron_moment"]
        features = 2 if x.shape[1] >= x.shape[2] else 1
        squares = torch.linalg.vector_norm(x, dim=features, keepdim=True, dtype=moment.dtype) ** 2
        moment.lerp_(squares, (1 - group["betas"][1]) * batch.mask)

        total = functools.partial(torch.sum, dim=(1, 2), keepdim=True)
        tiny = torch.finfo(moment.dtype).tiny
        shares = moment / total(moment).clamp(min=tiny)
        gains = 1 / (shares * max(x.shape[1:]) + _MOMENT_DAMPING)
        gains *= total(squares) / total(squares * gains).clamp(min=tiny)
        return x.mul_(gains.sqrt_() * -group["lr"])


def look_ahead(batch: BlockBatch, decay: float) -> Tensor:
    """Advance a batch's momentum, free its gradients, and return Nesterov's look-ahead."""
    momentum = batch.state["momentum_buffer"]
    x = torch.empty_like(momentum, dtype=_iteration_dtype(momentum))
    if momentum.dtype != torch.float32 or devices.triton_unsupported_reason(momentum.device):
        momentum.lerp_(batch.gradients, (1 - decay) * batch.mask)
        torch.lerp(batch.gradients, momentum, decay, out=x)
        del batch.gradients
        return x

    from sparsetrain.kernels.nesterov import nesterov

    for gradient, state, out, mask in zip(
        batch.raw_gradients, momentum, x, batch.mask, strict=True
    ):
        nesterov(gradient, state, out, mask, decay)
    del batch.raw_gradients
    return x


def _iteration_dtype(momentum: Tensor) -> torch.dtype:
    """Return bf16 as torch does, except on a CPU, where it can be 20 times slower than fp32."""
    return momentum.dtype if momentum.is_cpu else torch.bfloat16


def orthogonalize(x: Tensor, scale: float, use_triangle: bool) -> Tensor:
    """Take the singular values of x [matrices, rows, columns] from at most 1 to roughly `scale`.

    Each step multiplies a small singular value by `a`, so those below about 1 / a⁵ fall short. A
    row or column of zeros stays exactly zero. With `use_triangle`, the symmetric products come from
    `rounded_gram`.
    """
    a, b, c = _COEFFICIENTS
    is_tall = x.shape[1] > x.shape[2]
    for iteration in range(1, _ITERATIONS + 1):
        # The polynomial is taken on the shorter side, and x is never transposed in memory.
        polynomial = _gram_polynomial(x if is_tall else x.mT, b / c, use_triangle)
        # With `a` on the diagonal and all factors in `alpha`, the GEMM is the only pass over x.
        polynomial.diagonal(dim1=1, dim2=2).add_(a / c)
        alpha = c * scale if iteration == _ITERATIONS else c
        left, right = (x, polynomial) if is_tall else (polynomial, x)
        x = torch.baddbmm(x, left, right, beta=0, alpha=alpha)
    return x


def _gram_polynomial(x: Tensor, coefficient: float, use_triangle: bool) -> Tensor:
    """Return A² + coefficient × A in x's dtype, where A is xᵀx for each matrix of the stack x."""
    if not use_triangle:
        product = x.mT @ x
        return torch.baddbmm(product, product, product, beta=coefficient)
    # A is symmetric, so its own Gram matrix is A².
    return rounded_gram(rounded_gram(x), beta=coefficient)
