"""The patches and functions that Shampoo's tests run in a `RankGroup`. See rank_cases.py."""

import pytest
import torch
import torch.distributed as dist
from optim.shampoo_cases import make_shampoo, take_steps, tensors_in
from rank_cases import before_each_batch

from sparsetrain.optim import Shampoo
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.zero.setup import import_deepspeed


def use_small_rounds(monkeypatch, ranks, records):
    monkeypatch.setattr(Shampoo, "max_batch_numel", 2048)


def record_sizes(monkeypatch, ranks, records):
    """Record the elements in the state of this rank's blocks, and in each all-to-all."""
    all_to_all_single = dist.all_to_all_single

    def record_state(module, batch):
        states = module.trainer.optimizers[0].state.values()
        tensors = [tensor for state in states for tensor in tensors_in(state.get("blocks"))]
        records.append(("state", sum(tensor.numel() for tensor in tensors)))

    def record_message(incoming, outgoing, *args):
        records.append(("sent", max(len(incoming), len(outgoing))))
        return all_to_all_single(incoming, outgoing, *args)

    before_each_batch(monkeypatch, record_state)
    monkeypatch.setattr(dist, "all_to_all_single", record_message)


def nan_gradient_in_step_3(monkeypatch, ranks, records):
    """Give the last rank NaN gradients in one step, while its loss stays finite."""

    def training_step(self, batch, batch_idx):
        loss = self.forward(batch)
        if self.global_step == 2 and ranks.rank == ranks.size - 1:
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss

    monkeypatch.setattr(LanguageModel, "training_step", training_step)


def step_with_process_group(start, history, state_dict, ranks):
    """Return the final weights, this rank's state dict, and the consolidated state dict."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Shampoo, "max_batch_numel", 128)
        parameters, optimizer = make_shampoo(start, process_group=dist.group.WORLD)
        if state_dict:
            optimizer.load_state_dict(state_dict)
        weights = take_steps(parameters, optimizer, history)
        local_state_dict = optimizer.state_dict()
    optimizer.consolidate_state_dict()
    return weights, local_state_dict, optimizer.state_dict()


def step_plain_shampoo_under_zero(stage, ranks):
    model = torch.nn.Linear(4, 4)
    config = {
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "train_batch_size": 2,
    }
    deepspeed = import_deepspeed(torch.device("cpu"))
    engine, *_ = deepspeed.initialize(model=model, optimizer=Shampoo(model), config=config)
    try:
        engine.backward(engine(torch.ones(1, 4)).sum())
        engine.step()
    finally:
        engine.destroy()
