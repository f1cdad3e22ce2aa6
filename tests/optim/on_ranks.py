"""What Shampoo's tests ask of a `RankGroup`."""

import pytest
import torch
import torch.distributed as dist
from optim.cases import build, feed, tensors_in
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from sparsetrain.optim import Shampoo, blocks, exchange
from sparsetrain.training import module
from sparsetrain.training.zero.setup import import_deepspeed


def small_rounds(patch, ranks, notes):
    patch.setattr(blocks, "_NUMBERS_IN_A_BATCH", 2048)


def note_sizes(patch, ranks, notes):
    """Notes the numbers in this rank's blocks' state, and in each message."""
    start, send = module.LanguageModel.on_train_batch_start, exchange.dist.all_to_all_single

    def note(self, *rest):
        states = self.trainer.optimizers[0].state.values()
        notes.append(
            (
                "state",
                sum(
                    tensor.numel() for state in states for tensor in tensors_in(state.get("blocks"))
                ),
            )
        )
        start(self, *rest)

    patch.setattr(module.LanguageModel, "on_train_batch_start", note)
    patch.setattr(
        dist,
        "all_to_all_single",
        lambda *a: notes.append(("sent", max(map(len, a[:2])))) or send(*a),
    )


def nan_gradient_in_step_3(patch, ranks, notes):
    def poisoned(self, batch, batch_idx):
        loss = self.forward(batch)
        if self.global_step == 2 and ranks.rank == ranks.size - 1:
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss

    patch.setattr(module.LanguageModel, "training_step", poisoned)


def divided(start, history, state, ranks):
    """Returns the weights, this rank's state, and the consolidated one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_NUMBERS_IN_A_BATCH", 128)
        parameters, optimizer = build(start, process_group=dist.group.WORLD)
        if state:
            optimizer.load_state_dict(state)
        weights, own = feed(parameters, optimizer, history), optimizer.state_dict()
    optimizer.consolidate_state_dict()
    return weights, own, optimizer.state_dict()


def straight_into_zero(stage, ranks):
    model = torch.nn.Linear(4, 4)
    config = {
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "train_batch_size": 2,
    }
    engine, *_ = import_deepspeed(torch.device("cpu")).initialize(
        model=model, optimizer=Shampoo(model), config=config
    )
    try:
        engine.backward(engine(torch.ones(1, 4)).sum())
        engine.step()
    finally:
        engine.destroy()


def on_a_dtensor(ranks):
    Shampoo(
        [distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (ranks.size,)), [Shard(0)])]
    )
