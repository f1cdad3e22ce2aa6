"""The checks of test_deepspeed_gradients.py, each of which runs on every rank of a `RankGroup`."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparsetrain.compat import deepspeed_gradients, deepspeed_internals
from sparsetrain.config.deepspeed_json import deepspeed_config
from sparsetrain.config.schema import TrainSettings
from sparsetrain.training.zero.setup import import_deepspeed

# The sizes are odd, so that parameters straddle the ranks and shards end in padding.
SHAPES = [(301, 33), (33,), (65, 127), (7,), (129, 31)]


class GivenGradients(nn.Module):
    """A model whose gradients are its inputs, so that they do not depend on earlier steps."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((weight * gradient).float().sum() for weight, gradient in pairs)


def given_gradients(step, micro_batch, rank):
    """Return multiples of 1/16, whose sums over a few ranks are exact in every dtype."""
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_batch + rank)
    return [torch.randint(-8, 9, shape, generator=generator) / 16 for shape in SHAPES]


@contextlib.contextmanager
def sgd_engine(stage, precision, micro_batches, ranks, clip=1.0, fused=True, options=None):
    """Yield an engine with our config. Its optimizer is SGD, which shows the gradients' scale."""
    deepspeed = import_deepspeed(torch.device("cpu"))
    settings = TrainSettings(
        strategy=f"zero{stage}",
        batch_size=ranks.size * micro_batches,
        micro_batch_size=1,
        clip=clip,
    )
    config = deepspeed_config(settings, precision, ranks.size)
    config["zero_optimization"] |= {"reduce_bucket_size": 15000, "sub_group_size": 4000}
    # The scale doubles after every step.
    config["fp16"] |= {"initial_scale_power": 4, "loss_scale_window": 1, "hysteresis": 1}
    for key, value in (options or {}).items():
        config[key] = config[key] | value if isinstance(value, dict) else value

    model = GivenGradients()
    groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)
        optimizer = torch.optim.SGD(groups, lr=1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        if fused:
            deepspeed_gradients.fuse_gradient_passes(engine)
        try:
            yield engine
        finally:
            engine.destroy()


def backward(engine, gradients):
    # If the loss were the engine's own output, a hook on it would divide it by the micro-batches.
    engine.backward(engine(gradients).clone(), scale_wrt_gas=False)


def master_weights(engine):
    from deepspeed.utils import safe_get_full_fp32_param

    return [
        safe_get_full_fp32_param(p).view(shape)
        for p, shape in zip(engine.parameters(), SHAPES, strict=True)
    ]


def mean_gradients(step, micro_batches, ranks):
    """Return a step's gradients in fp64: summed over the micro-batches, averaged over the ranks."""
    given = [given_gradients(step, m, r) for m in range(micro_batches) for r in range(ranks.size)]
    return [sum(parts).double() / ranks.size for parts in zip(*given, strict=True)]


def check_steps(stage, precision, micro_batches, clip, options, ranks):
    expected = [torch.zeros(shape, dtype=torch.float64) for shape in SHAPES]
    with sgd_engine(stage, precision, micro_batches, ranks, clip, options=options) as engine:
        for step in range(3):
            gradients = mean_gradients(step, micro_batches, ranks)
            for micro_batch in range(micro_batches):
                backward(engine, given_gradients(step, micro_batch, ranks.rank))
                if micro_batch == micro_batches - 1:
                    seen = deepspeed_internals.unscaled_gradient(engine, engine.module.weights[0])
                    torch.testing.assert_close(seen.view(SHAPES[0]), gradients[0].float())
                engine.step()
            norm = torch.nn.utils.get_total_norm(gradients).item()
            # Stage 3 divides the norm that it reports by the next step's loss scale.
            if engine.get_global_grad_norm() is not None and (stage, precision) != (3, "fp16"):
                assert float(engine.get_global_grad_norm()) == pytest.approx(norm, rel=1e-5)
            factor = min(clip / norm, 1) if clip else 1
            expected = [w - factor * g for w, g in zip(expected, gradients, strict=True)]
        expected = [weight.float() for weight in expected]
        torch.testing.assert_close(master_weights(engine), expected, rtol=1e-5, atol=1e-7)
        if precision == "fp16":
            assert engine.optimizer.loss_scale > 2**4


def check_skip(stage, precision, micro_batches, value, ranks):
    with sgd_engine(stage, precision, micro_batches, ranks, clip=0.0) as engine:
        for step in range(2):
            for micro_batch in range(micro_batches):
                gradients = given_gradients(step, micro_batch, ranks.rank)
                if (step, micro_batch, ranks.rank) == (0, 0, 0):
                    gradients[-1][-1, -1] = value  # The last rank owns this element.
                backward(engine, gradients)
                engine.step()
            assert engine.skipped_steps == 1
            if (step, precision) == (0, "fp16"):
                assert engine.optimizer.loss_scale == 2**3
        expected = [-gradient.float() for gradient in mean_gradients(1, micro_batches, ranks)]
        torch.testing.assert_close(master_weights(engine), expected, rtol=0, atol=0)


class Traffic(TorchDispatchMode):
    """Counts host syncs, and the bytes that ops other than collectives read and write."""

    def __init__(self):
        super().__init__()
        self.bytes = 0
        self.syncs = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        self.syncs += name == "_local_scalar_dense"
        tensors = [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]
        if name == "copy_":
            # PyTorch skips the copy of a tensor to itself.
            tensors = args[:2] if args[0].data_ptr() != args[1].data_ptr() else []
        moves_nothing = op.is_view or name.startswith(("empty", "is_pinned"))
        if op.namespace == "aten" and not moves_nothing:
            self.bytes += sum(tensor.nbytes for tensor in tensors)
        return result


def count_traffic(stage, micro_batches, ranks):
    """Return the bytes for each parameter that the overrides save in a step, and its host syncs."""
    size = sum(math.prod(shape) for shape in SHAPES)
    one_bucket = {"zero_optimization": {"reduce_bucket_size": size, "sub_group_size": size}}
    totals = []
    for fused in (False, True):
        with sgd_engine(stage, "bf16", micro_batches, ranks, 1.0, fused, one_bucket) as engine:
            for _ in range(3):  # Stage 3 records and checks its trace in the first two steps.
                with Traffic() as traffic:
                    for micro_batch in range(micro_batches):
                        backward(engine, given_gradients(0, micro_batch, ranks.rank))
                        engine.step()
        totals.append(traffic.bytes)
    return (totals[0] - totals[1]) / size, traffic.syncs


def check_bf16_gradients_are_freed(ranks):
    with sgd_engine(1, "bf16", 2, ranks) as engine:
        backward(engine, given_gradients(0, 0, ranks.rank))
        assert all(parameter.grad is None for parameter in engine.parameters())
