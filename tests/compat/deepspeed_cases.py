"""The checks of test_deepspeed_internals.py, each of which runs on both ranks of a `RankGroup`."""

import contextlib
import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from sparsetrain.compat import deepspeed_internals
from sparsetrain.training.zero.setup import import_deepspeed

CPU = torch.device("cpu")


@contextlib.contextmanager
def zero_engine(stage):
    """Yield an engine for a small layer, and an unsharded copy of that layer."""
    deepspeed = import_deepspeed(CPU)
    torch.manual_seed(0)
    # The sizes are odd, so that shards end in padding. At stage 3 the bias stays gathered.
    layer = torch.nn.Linear(5, 3)
    unsharded = copy.deepcopy(layer)
    config = {
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 4},
        "zero_allow_untested_optimizer": True,
        "train_batch_size": 2,
        "gradient_clipping": 100.0,
    }
    # With this optimizer a step changes no weight, and the first moment equals the gradient.
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0, betas=(0.0, 0.9))
    engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)
    try:
        assert deepspeed_internals.wrapped_optimizer(engine) is optimizer
        yield engine, unsharded
    finally:
        engine.destroy()


def take_step(engine, unsharded):
    x = torch.arange(5.0)[None]
    unsharded(x).sum().backward()
    engine.backward(engine(x).sum())
    engine.step()


def check_marks(stage, ranks):
    with zero_engine(stage) as (engine, unsharded):
        weight = engine.module.weight
        assert not deepspeed_internals.is_sharded(unsharded.weight)
        assert deepspeed_internals.is_sharded(weight)
        assert deepspeed_internals.is_zero3_parameter(weight) == (stage == 3)
        assert deepspeed_internals.full_shape(weight) == (3, 5)
        assert not deepspeed_internals.is_swapped_to_nvme(weight)


def check_fragments(stage, ranks):
    with zero_engine(stage) as (engine, unsharded):
        take_step(engine, unsharded)
        optimizer = deepspeed_internals.wrapped_optimizer(engine)
        (flat,) = deepspeed_internals.flat_partitions(engine)
        if stage == 3:
            (parameters,) = deepspeed_internals.zero3_partition_parameters(engine)
            assert set(parameters) == set(engine.module.parameters())

        for parameter, expected in zip(engine.parameters(), unsharded.parameters(), strict=True):
            fragment = deepspeed_internals.find_fragment(parameter, optimizer)
            size = 0 if fragment is None else len(fragment.weights)
            assert sum(ranks.gather(size)) == expected.numel()
            if fragment is not None:
                elements = slice(fragment.start, fragment.start + size)
                assert fragment.flat is flat
                assert torch.equal(fragment.weights, expected.flatten()[elements])
                moment = fragment.optimizer.state[flat]["exp_avg"][fragment.flat_range]
                torch.testing.assert_close(moment, expected.grad.flatten()[elements])


def check_copy_to_model(stage, ranks):
    with zero_engine(stage) as (engine, _), torch.no_grad():
        for parameter in engine.parameters():
            fragment = deepspeed_internals.find_fragment(parameter, None)
            weights = torch.empty(0) if fragment is None else fragment.weights.fill_(2)
            deepspeed_internals.copy_master_weights_to_model(parameter, weights)
        assert engine(torch.ones(1, 5)).eq(5 * 2 + 2).all()


def check_gradient_norm(stage, ranks):
    with zero_engine(stage) as (engine, unsharded):
        norms = []
        deepspeed_internals.wrapped_optimizer(engine).register_step_pre_hook(
            lambda *_: norms.append(float(deepspeed_internals.current_gradient_norm(engine)))
        )
        take_step(engine, unsharded)
        expected = torch.nn.utils.get_total_norm([p.grad for p in unsharded.parameters()])
        assert norms == [pytest.approx(float(expected))]


def check_loss_scaler(stage, ranks):
    import_deepspeed(CPU)
    from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler

    with zero_engine(stage) as (engine, _):
        assert deepspeed_internals.loss_scaler_state(engine) == {}
        assert not engine.optimizer.dynamic_loss_scale
        assert engine.optimizer.loss_scaler.cur_scale == 1

    def fp16_engine():
        """Return a stand-in with a real scaler, because fp16 needs a GPU."""
        options = {
            "init_scale": 2**16,
            "scale_window": 3,
            "min_scale": 1,
            "delayed_shift": 2,
            "consecutive_hysteresis": False,
        }
        scaler = CreateLossScaler(torch.float16, 1, True, options)
        optimizer = SimpleNamespace(loss_scaler=scaler, dynamic_loss_scale=True)
        return SimpleNamespace(optimizer=optimizer, fp16_enabled=lambda: True)

    saved = fp16_engine()
    for overflow in (False, True, True, False):
        saved.optimizer.loss_scaler.update_scale(overflow)
    loaded = fp16_engine()
    deepspeed_internals.load_loss_scaler_state(loaded, deepspeed_internals.loss_scaler_state(saved))
    assert loaded.optimizer.loss_scaler.cur_scale == 2**15
    assert vars(loaded.optimizer.loss_scaler) == vars(saved.optimizer.loss_scaler)


def check_disabled_features(ranks):
    # Setting a name that DeepSpeed no longer reads would raise nothing, so look at its source.
    deepspeed = import_deepspeed(CPU)
    from deepspeed.comm.torch import build_shm_op

    assert "enable_nvtx" in inspect.getsource(deepspeed.utils.nvtx)
    assert "see_memory_usage(" in inspect.getsource(deepspeed.runtime.bf16_optimizer)
    assert "__compatible_ops__" in inspect.getsource(build_shm_op)
    assert build_shm_op() is None


def check_closed_process_group(ranks):
    groups = import_deepspeed(CPU).utils.groups
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(groups, "_WORLD_GROUP", dist.new_group())
        deepspeed_internals.forget_closed_process_group()
        assert groups._WORLD_GROUP is not None
        dist.destroy_process_group(groups._WORLD_GROUP)
        deepspeed_internals.forget_closed_process_group()
        assert groups._WORLD_GROUP is None
