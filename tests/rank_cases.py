"""What tests ask of a `RankGroup`. Each twist patches the product for one run."""

import json
import os
import signal
import weakref

import own_module
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from training_cases import smoke

from sparsetrain.common.ranks import SINGLE_PROCESS, _hosts
from sparsetrain.nn import controller
from sparsetrain.training import module
from sparsetrain.training.distributed.strategies import _Started
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.zero.setup import import_deepspeed

STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]
SHORT = "data.seq_len=16"


def under(strategy, folder, **zero):
    """Overrides under which even these tiny weights are really sharded, and gradients fill many buckets."""
    if strategy == "ddp":
        return ["train.strategy=ddp"]
    small = {
        "reduce_bucket_size": 20000,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    }
    file = folder / f"{strategy}.json"
    file.write_text(
        json.dumps({"zero_optimization": small | {"stage3_prefetch_bucket_size": 0} | zero})
    )
    return [f"train.strategy={strategy}", f"train.deepspeed={file}"]


def twisted(folder, *overrides, twists=(), ranks=SINGLE_PROCESS):
    """Returns the metrics, and what the twists noted."""
    notes = []
    with pytest.MonkeyPatch.context() as patch:
        for twist in twists:
            twist(patch, ranks, notes)
        return smoke(folder, SHORT, *overrides, ranks=ranks), notes


def before_each_batch(patch, action):
    start = LanguageModel.on_train_batch_start
    patch.setattr(
        LanguageModel,
        "on_train_batch_start",
        lambda self, *rest: (action(self, rest[0]), start(self, *rest))[1],
    )


def plain_sgd(patch, ranks, notes):
    patch.setattr(
        module,
        "build_optimizer",
        lambda model, settings, _: torch.optim.SGD(model.parameters(), settings.lr),
    )


def sparse_wins(patch, ranks, notes):
    """The controller moves every block after the second step."""
    for cost in ("sparse_cost", "launch_cost"):
        patch.setattr(
            controller, cost, lambda first, *_: torch.zeros(len(first), device=first.device)
        )


def ranks_disagree(patch, ranks, notes):
    def flip(self, batch):
        for index, layer in enumerate(self.model.model.layers):
            layer.mlp.path = ["dense", "sparse"][(ranks.rank + index + self.global_step // 2) % 2]

    before_each_batch(patch, flip)


def note_sequences(patch, ranks, notes):
    before_each_batch(
        patch, lambda self, batch: notes.extend(map(tuple, batch["input_ids"].tolist()))
    )


def note_dtypes(patch, ranks, notes):
    def note(self, batch):
        notes.append((self.model.lm_head.weight.dtype, self.model.model.rotary_emb.inv_freq.dtype))

    before_each_batch(patch, note)


def note_weights_alive(patch, ranks, notes):
    """How many of the layers' gathered weights are still in memory when a forward pass ends."""
    storages, forward = [], LanguageModel.forward

    def remember(layer, *_):
        storages.extend(
            weakref.ref(p.untyped_storage()) for p in layer.parameters() if p.dim() == 2
        )

    def watched(self, batch):
        hooks = [layer.register_forward_pre_hook(remember) for layer in self.model.model.layers]
        storages.clear()
        loss = forward(self, batch)
        notes.append((sum(storage() is not None for storage in storages), len(storages)))
        for hook in hooks:
            hook.remove()
        return loss

    patch.setattr(LanguageModel, "forward", watched)


def sigterm_to_last_rank(patch, ranks, notes):
    def send(self, batch):
        if self.global_step == 2 and ranks.rank == ranks.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    before_each_batch(patch, send)


def nan_on_last_rank(patch, ranks, notes):
    def poisoned(self, batch, batch_idx):
        bad = self.global_step == 7 and ranks.rank == ranks.size - 1
        return self.forward(batch) + (torch.nan if bad else 0)

    patch.setattr(LanguageModel, "training_step", poisoned)


def disk_full_on(rank, patch, ranks, notes):
    def fail(checkpoint, stream, save=torch.save, **options):
        if not isinstance(checkpoint, dict):  # a message between ranks
            return save(checkpoint, stream, **options)
        stream.write(b"half")
        raise OSError("No space left on device")

    if ranks.rank == rank:
        patch.setattr(torch, "save", fail)


def kernels_only(patch, ranks, notes):
    from sparsetrain.ops.ffn.backends import hopper, reference, triton

    patch.setattr(reference, "forward", lambda *_: pytest.fail("fell back to plain torch"))
    for passes in (hopper, triton):
        patch.setattr(
            passes,
            "backward",
            lambda x, *rest, to=passes.backward: notes.append(x.dtype) or to(x, *rest),
        )


def one_each(folders, overrides, ranks):
    """Each rank has its own idea of the run."""
    return smoke(folders[ranks.rank], *overrides[ranks.rank], ranks=ranks)


def own_module_under_zero(folder, stage, ranks):
    deepspeed = import_deepspeed(torch.device("cpu"))

    class OnCpu(DeepSpeedStrategy):
        def setup_environment(self):
            self.parallel_devices = [torch.device("cpu", 0)]
            DDPStrategy.setup_environment(self)

    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 4,
    }
    where = {
        "num_nodes": ranks.size,
        "plugins": [_Started(ranks)],
        "use_distributed_sampler": False,
    }
    trained = own_module.fit(folder, batch_size=4, strategy=OnCpu(config=config), **where)
    return {
        name: deepspeed.utils.safe_get_full_fp32_param(p) for name, p in trained.named_parameters()
    }


def count_graphs(folder, *overrides, ranks):
    """Returns how many graphs were compiled, and why any was broken."""
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    twisted(folder, "train.compile=true", *overrides, twists=[sparse_wins], ranks=ranks)
    return counters["stats"]["unique_graphs"], list(counters["graph_break"])


def gather_between_hosts(ranks):
    """One rank alone skips these messages."""
    found = [None]
    torch.distributed.all_gather_object(found, "word", _hosts(torch.distributed.group.WORLD))
    return found
