"""A reference Shampoo in fp64, and helpers that run the real one on a given list of gradients.

Throughout, `start` is a list of initial weights, and `history` has a list of their gradients for
each step. None in a history stands for a missing gradient.
"""

import itertools

import pytest
import torch

from sparsetrain.optim import Shampoo

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "block_size": 8, "root_every": 5}
SHAPES = [(19, 16), (8, 27), (5, 6), (7,)]
# These are the block boundaries that a block size of 8 gives for each length that it cuts.
BOUNDARIES = {19: [0, 8, 19], 16: [0, 8, 16], 27: [0, 8, 16, 27]}


class ReferenceShampoo:
    """Shampoo for one block, or AdamW for one vector, which it updates in place.

    It follows Shi et al. 2023 (arXiv 2309.06497), with Adam grafting and the relative damping of
    Anil et al. 2020.
    """

    def __init__(
        self, weights, lr, weight_decay=0.0, betas=(0.9, 0.95), eps=1e-8, damping=1e-6, **_
    ):
        self.weights = weights
        self.lr = lr
        self.weight_decay = weight_decay
        self.betas = betas
        self.eps = eps
        self.damping = damping
        self.roots = None
        self.steps = self.exp_avg = self.exp_avg_sq = self.left = self.right = 0

    def step(self, gradient, is_root_step):
        beta1, beta2 = self.betas
        self.steps += 1
        self.exp_avg = beta1 * self.exp_avg + (1 - beta1) * gradient
        self.exp_avg_sq = beta2 * self.exp_avg_sq + (1 - beta2) * gradient**2
        momentum = self.exp_avg / (1 - beta1**self.steps)
        correction = 1 - beta2**self.steps
        update = momentum / ((self.exp_avg_sq / correction).sqrt() + self.eps)
        if gradient.dim() == 2:
            self.left = beta2 * self.left + (1 - beta2) * gradient @ gradient.T
            self.right = beta2 * self.right + (1 - beta2) * gradient.T @ gradient
            if is_root_step:
                factors = (self.left, self.right)
                self.roots = [inverse_root(f / correction, self.damping) for f in factors]
            if self.roots:
                direction = self.roots[0] @ momentum @ self.roots[1]
                update = direction * update.norm() / direction.norm()
        self.weights -= self.lr * (update + self.weight_decay * self.weights)


def inverse_root(factor, damping=1e-6):
    damped = factor + damping * factor.norm() * torch.eye(len(factor)).to(factor)
    values, vectors = torch.linalg.eigh(damped)
    return vectors @ torch.diag(values**-0.25) @ vectors.T


def reference_weights(
    start, history, root_steps=(1, 2, 4, 5, 10), boundaries=BOUNDARIES, **settings
):
    """Return the weights that `ReferenceShampoo` reaches, block by block."""

    def slices(length):
        edges = boundaries.get(length, [0, length])
        return [slice(low, high) for low, high in itertools.pairwise(edges)]

    results = [weights.detach().cpu().double().clone() for weights in start]
    for index, weights in enumerate(results):
        for block in itertools.product(*map(slices, weights.shape)):
            reference = ReferenceShampoo(weights[block], **SETTINGS | settings)
            for step, gradients in enumerate(history, 1):
                if gradients[index] is not None:
                    reference.step(gradients[index].double()[block], step in root_steps)
    return results


def random_problem(steps=12, shapes=SHAPES):
    """Return `start` and `history`. A gradient's rows and columns are correlated and uneven."""
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def mixing_matrix(size):
        return normal(size, size) * torch.logspace(0, -1, size) / size**0.5

    def gradient(shape, mixers):
        return mixers[0] @ normal(*shape) @ mixers[1].T if len(shape) == 2 else normal(*shape)

    mixers = [[mixing_matrix(size) for size in shape] for shape in shapes]
    start = [normal(*shape) * 0.1 for shape in shapes]
    history = [list(map(gradient, shapes, mixers)) for _ in range(steps)]
    return start, history


def make_shampoo(start, device="cpu", dtype=torch.float32, **settings):
    """Return parameters that are copies of `start`, and a `Shampoo` for them."""
    parameters = [
        torch.nn.Parameter(weights.detach().to(device, dtype, copy=True)) for weights in start
    ]
    return parameters, Shampoo(parameters, **SETTINGS | settings)


def take_steps(parameters, optimizer, history):
    """Step `optimizer` through `history`, and return copies of the weights on the CPU."""
    for gradients in history:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)
        optimizer.step()
    return [parameter.detach().cpu().clone() for parameter in parameters]


def shampoo_weights(start, history, device="cpu", dtype=torch.float32, **settings):
    """Return the weights that a new `Shampoo` reaches."""
    return take_steps(*make_shampoo(start, device, dtype, **settings), history)


def assert_updates_close(actual, expected, start, rtol):
    """Check each tensor's error against the distance that it should have moved from `start`."""
    for actual_weights, expected_weights, initial in zip(actual, expected, start, strict=True):
        error = (actual_weights.double() - expected_weights).norm()
        assert error <= rtol * (expected_weights - initial).norm()


def tensors_in(tree):
    """Return all tensors in nested dicts."""
    if isinstance(tree, dict):
        return [tensor for value in tree.values() for tensor in tensors_in(value)]
    return [tree] if torch.is_tensor(tree) else []
