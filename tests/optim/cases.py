"""Shampoo as published, in fp64, and what the tests feed it."""

import itertools

import pytest
import torch

from sparsetrain.optim import Shampoo

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "block_size": 8, "root_every": 5}
SHAPES = [(19, 16), (8, 27), (5, 6), (7,)]
CUTS = {19: [0, 8, 19], 16: [0, 8, 16], 27: [0, 8, 16, 27]}


class Published:
    """Shi et al. 2023 (arXiv 2309.06497), with Adam grafting and the relative damping of Anil et al. 2020.

    It handles one block, or one tensor that gets AdamW.
    """

    def __init__(
        self, weights, lr, weight_decay=0.0, betas=(0.9, 0.95), eps=1e-8, damping=1e-6, **_
    ):
        self.weights, self.settings, self.roots = (
            weights,
            (lr, weight_decay, *betas, eps, damping),
            None,
        )
        self.steps = self.mean = self.square = self.left = self.right = 0

    def step(self, gradient, new_roots):
        lr, weight_decay, first, second, eps, damping = self.settings
        self.steps += 1
        self.mean = first * self.mean + (1 - first) * gradient
        self.square = second * self.square + (1 - second) * gradient**2
        mean, correction = self.mean / (1 - first**self.steps), 1 - second**self.steps
        update = mean / ((self.square / correction).sqrt() + eps)
        if gradient.dim() == 2:
            self.left = second * self.left + (1 - second) * gradient @ gradient.T
            self.right = second * self.right + (1 - second) * gradient.T @ gradient
            if new_roots:
                self.roots = [
                    inverse_root(factor / correction, damping) for factor in (self.left, self.right)
                ]
            if self.roots:
                direction = self.roots[0] @ mean @ self.roots[1]
                update = direction * update.norm() / direction.norm()
        self.weights -= lr * (update + weight_decay * self.weights)


def inverse_root(factor, damping=1e-6):
    values, vectors = torch.linalg.eigh(
        factor + damping * factor.norm() * torch.eye(len(factor)).to(factor)
    )
    return vectors @ torch.diag(values**-0.25) @ vectors.T


def published(start, history, root_steps=(1, 2, 4, 5, 10), cuts=CUTS, **settings):
    """The weights after a `history` of gradients, in which None stands for none."""
    results = [weights.detach().cpu().double().clone() for weights in start]
    for index, weights in enumerate(results):
        sides = [
            itertools.starmap(slice, itertools.pairwise(cuts.get(n, [0, n]))) for n in weights.shape
        ]
        for place in itertools.product(*sides):
            block = Published(weights[place], **SETTINGS | settings)
            for step, gradients in enumerate(history, 1):
                if gradients[index] is not None:
                    block.step(gradients[index].double()[place], step in root_steps)
    return results


def draw(steps=12, shapes=SHAPES):
    """Weights, and gradients whose rows and columns are correlated and unequal in size."""
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    mixes = [[normal(n, n) * torch.logspace(0, -1, n) / n**0.5 for n in shape] for shape in shapes]

    def gradient(shape, mix):
        return mix[0] @ normal(*shape) @ mix[1].T if len(shape) == 2 else normal(*shape)

    return [normal(*shape) * 0.1 for shape in shapes], [
        list(map(gradient, shapes, mixes)) for _ in range(steps)
    ]


def build(start, device="cpu", dtype=torch.float32, **settings):
    parameters = [
        torch.nn.Parameter(weights.detach().to(device, dtype, copy=True)) for weights in start
    ]
    return parameters, Shampoo(parameters, **SETTINGS | settings)


def feed(parameters, optimizer, history):
    for gradients in history:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)
        optimizer.step()
    return [parameter.detach().cpu().clone() for parameter in parameters]


def run(start, history, *where, **settings):
    return feed(*build(start, *where, **settings), history)


def assert_moved_alike(found, expected, start, within):
    for ours, theirs, before in zip(found, expected, start, strict=True):
        assert (ours.double() - theirs).norm() <= within * (theirs - before).norm()


def tensors_in(tree):
    if isinstance(tree, dict):
        return [tensor for value in tree.values() for tensor in tensors_in(value)]
    return [tree] if torch.is_tensor(tree) else []
