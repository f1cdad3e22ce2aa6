"""A user's own training loop, which runs in one process or under FSDP2 in a `RankGroup`."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from sparsetrain.common.ranks import SINGLE_PROCESS
from sparsetrain.nn import SparseFFN, SparsityController, SparsitySettings
from sparsetrain.nn.path_costs import PathCosts
from sparsetrain.ops.ffn.backends import reference
from sparsetrain.optim import Muon, Shampoo, muon

# Two ranks divide neither size evenly, and one of them gets no row of the head.
HIDDEN = 9
NEURONS = 21
SILENT = [1, 10, 11, 20]


class Layer(nn.Module):
    def __init__(self, hidden, neurons, gated, recompute):
        super().__init__()
        self.ffn = SparseFFN(hidden, neurons, gated=gated, bias=True)
        self.recompute = recompute

    def forward(self, x):
        return x + (checkpoint(self.ffn, x, use_reentrant=False) if self.recompute else self.ffn(x))


def make_model(hidden=HIDDEN, neurons=NEURONS, recompute=False):
    torch.manual_seed(0)
    layers = [Layer(hidden, neurons, gated, recompute) for gated in (True, False)]
    for layer in layers:
        layer.ffn._relu_proj.bias.data[SILENT] = -100.0
    return nn.Sequential(*layers, nn.Linear(hidden, 1))


def make_optimizers(model, name, **options):
    options |= {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-5}
    if name == "adamw":
        return [torch.optim.AdamW(model.parameters(), **options)]
    if name == "muon":
        return [Muon(model, **options)]
    if name == "shampoo":
        return [Shampoo(model, block_size=8, root_every=4, **options)]
    matrices = [p for p in model[:2].parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [torch.optim.AdamW(others, lr=0.01, eps=1e-5), Muon(matrices, **options)]


def whole(tensor):
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return tensor.detach().cpu()


class Job:
    """A model in fp64, its optimizers and its controller, with neurons that revival has to move.

    `layout` is None for no sharding, `ddp`, `layers`, `ffns`, `root`, or `replicas` for HSDP.
    """

    def __init__(self, ranks, optimizer, layout, path="sparse", recompute=False):
        self.ranks = ranks
        self.model = self.wrapped = make_model(recompute=recompute).double()
        options = {}
        if layout == "ddp":
            self.wrapped = nn.parallel.DistributedDataParallel(self.model)
            options["process_group"] = dist.group.WORLD
        elif layout:
            mesh = init_device_mesh("cpu", (ranks.size,))
            if layout == "replicas":
                mesh = init_device_mesh("cpu", (ranks.size, 1), mesh_dim_names=("copy", "shard"))
            if layout != "root":
                for layer in self.model[:2]:
                    fully_shard(layer.ffn if layout == "ffns" else layer, mesh=mesh)
            fully_shard(self.model, mesh=mesh)
        self.optimizers = make_optimizers(self.model, optimizer, **options)
        settings = SparsitySettings(
            coefficient=None, target=2, path=path, revive=True, dead_after_tokens=32
        )
        self.controller = SparsityController(self.model, settings)

    def train(self, steps, evaluate=False, nan_in_step=None):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(muon, "_iteration_dtype", lambda _: torch.float64)
            for step in steps:
                generator = torch.Generator().manual_seed(step)
                batch = torch.randn(2, 8, HIDDEN, generator=generator, dtype=torch.float64)
                for micro_batch in batch:
                    x = micro_batch.chunk(self.ranks.size)[self.ranks.rank]
                    loss = (self.wrapped(x) - x[:, :1].sin()).square().mean()
                    (self.controller.attach(loss) / len(batch)).backward()
                if step == nan_in_step and self.ranks.rank == self.ranks.size - 1:
                    gradient = self.model[0].ffn.up_proj.weight.grad
                    getattr(gradient, "to_local", lambda g=gradient: g)()[-1] = torch.nan
                for optimizer in self.optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                if evaluate:
                    with torch.no_grad():
                        self.model(x)
                statistics = self.controller.step(self.optimizers)
        return {
            "weights": {name: whole(tensor) for name, tensor in self.model.state_dict().items()},
            "statistics": [getattr(statistics, name) for name in ("dead", "l1", "coefficient")],
            "counts": [each.counts() for each in self.optimizers if hasattr(each, "counts")],
        }

    def state(self, options):
        model, optimizers = dsd.get_state_dict(self.model, self.optimizers, options=options)
        return {"model": model, "optimizers": optimizers, "controller": self.controller}

    def restore(self, state, options):
        dsd.set_model_state_dict(self.model, state["model"], options=options)
        dsd.set_optimizer_state_dict(
            self.model, self.optimizers, state["optimizers"], options=options
        )


def train(optimizer, layout=None, ranks=SINGLE_PROCESS, evaluate=False, nan_in_step=None, **job):
    return Job(ranks, optimizer, layout, **job).train(range(6), evaluate, nan_in_step)


def train_and_save(folder, optimizer, layout, flatten, ranks=SINGLE_PROCESS):
    job = Job(ranks, optimizer, layout)
    job.train(range(3))
    options = dsd.StateDictOptions(flatten_optimizer_state_dict=flatten)
    dcp.save(job.state(options), checkpoint_id=folder)


def load_and_train(folder, optimizer, layout, flatten, ranks=SINGLE_PROCESS):
    job = Job(ranks, optimizer, layout)
    options = dsd.StateDictOptions(flatten_optimizer_state_dict=flatten)
    state = job.state(options)
    dcp.load(state, checkpoint_id=folder)
    job.restore(state, options)
    return job.train(range(3, 6))


def resume_from_a_full_state_dict(optimizer, consolidate, ranks):
    first, second = (Job(ranks, optimizer, "layers") for _ in range(2))
    first.train(range(3))
    if consolidate:
        first.optimizers[0].consolidate_state_dict()
    state = first.state(dsd.StateDictOptions(full_state_dict=True, cpu_offload=True))
    second.restore(state, dsd.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    second.controller.load_state_dict(first.controller.state_dict())
    return second.train(range(3, 6))


def paths_when_one_rank_is_slow(slow_rank, ranks):
    with pytest.MonkeyPatch.context() as monkeypatch:
        cost = 1.3 if ranks.rank == slow_rank else 0.5
        monkeypatch.setattr(PathCosts, "predict", lambda *_: torch.full((2,), cost))
        job = Job(ranks, "adamw", "layers", path="auto")
        job.train(range(3))
    return [ffn.path for ffn in job.controller.blocks]


def train_lora(family, path, ranks=SINGLE_PROCESS):
    """Train LoRA on a patched model, which is sharded if there are several ranks."""
    import peft
    from models.tiny import tiny_model

    from sparsetrain.models import patch

    model = tiny_model(family, use_cache=False)
    patch(model)
    layers = [module for module in model.modules() if "DecoderLayer" in type(module).__name__]
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config).double()
    if ranks.size > 1:
        for module in (*layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (ranks.size,)))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=0.1)
    controller = SparsityController(model, SparsitySettings(coefficient=0.01, path=path))
    for batch in torch.randint(256, (2, 4, 8), generator=torch.Generator().manual_seed(0)):
        ids = batch.chunk(ranks.size)[ranks.rank]
        controller.attach(model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        controller.step(optimizer)
    return {name: whole(parameter) for name, parameter in trained.items()}


def train_patched_module(name, ranks=SINGLE_PROCESS):
    """Train a patched module of `test_patch_any_module`, with revival."""
    from models.test_patch_any_module import MODULES, two_of

    from sparsetrain.models import patch

    model = two_of(MODULES[name]).double().eval()
    patch(model)
    if ranks.size > 1:
        for module in (*model, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (ranks.size,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    controller = SparsityController(
        model, SparsitySettings(coefficient=0.05, path="sparse", revive=True, dead_after_tokens=1)
    )
    for batch in torch.randn(3, 2, 2, 16, generator=torch.Generator().manual_seed(0)):
        x = batch.double().chunk(ranks.size)[ranks.rank]
        controller.attach(model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        controller.step(optimizer)
    return [whole(parameter) for parameter in model.parameters()]


def misuse(case, ranks):
    model = make_model()
    shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (ranks.size,)))
    if case == "projection":
        shard(model[0].ffn.up_proj)
        shard(model)(torch.ones(2, HIDDEN))
    elif case == "columns":
        Muon(shard(nn.Linear(4, 4, bias=False), shard_placement_fn=lambda _: Shard(1)))
    elif case == "partly":
        shard(model[0])
        Muon(model)
    elif case == "other ranks":
        own_group, _ = dist.new_subgroups(1)
        Muon(shard(model), process_group=own_group)


def train_on_gpu(optimizer, sharded, offload, ranks):
    """Train in bf16 on the kernels, and return the losses and the revived rows."""
    model = make_model(128, 512).cuda()
    if sharded:
        options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
        if offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)
        for module in (*model[:2], model):
            fully_shard(module, mesh=init_device_mesh("cuda", (1,)), **options)
    options = {"lr": 1e-3, "weight_decay": 0.0}
    if optimizer is Shampoo:
        # These gradients have a low rank. With less damping, Shampoo magnifies their rounding
        # errors, which differ between FSDP's mixed precision and autocast.
        options["damping"] = 1e-2
    optimizers = [optimizer(model.parameters(), **options)]
    settings = SparsitySettings(target=8, path="sparse", revive=True, dead_after_tokens=1)
    controller = SparsityController(model, settings)
    x = torch.randn(256, 128, generator=torch.Generator().manual_seed(0)).cuda()
    losses = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(reference, "forward", lambda *_: pytest.fail("no kernel ran"))
        for _ in range(4):
            with torch.autocast("cuda", torch.bfloat16, enabled=not sharded):
                loss = (model(x).float() - x[:, :1].sin()).square().mean()
            controller.attach(loss).backward()
            optimizers[0].step()
            optimizers[0].zero_grad()
            controller.step(optimizers)
            losses.append(loss.item())
    gate = model[0].ffn.gate_proj.weight
    return losses, (gate.to_local() if sharded else gate).detach().cpu()[SILENT]
