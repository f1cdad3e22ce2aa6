"""Functions that tests run on every rank of a `RankGroup`, and patches for `train_patched`.

A patch is a function `(monkeypatch, ranks, records)` that changes the product for one run. What it
appends to the list `records` is returned to the test.
"""

import importlib
import json
import os
import signal
import time
import weakref

import own_module
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from training_cases import smoke

from sparsetrain.common.ranks import SINGLE_PROCESS, _cpu_group
from sparsetrain.compat import deepspeed_internals
from sparsetrain.nn import path_costs
from sparsetrain.runs.folder import RunFolder
from sparsetrain.training import module as training_module
from sparsetrain.training.distributed.strategies import RunningRanksEnvironment
from sparsetrain.training.module import LanguageModel
from sparsetrain.training.zero.setup import import_deepspeed, preserve_local_rank

STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]


def strategy_overrides(strategy, folder, **zero_options):
    """Return the overrides that choose `strategy`, and write its DeepSpeed JSON into `folder`.

    With this JSON even tiny weights are really sharded, and the gradients fill many buckets.
    """
    if strategy == "ddp":
        return ["train.strategy=ddp"]
    small_sizes = {
        "reduce_bucket_size": 20000,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 0,
    }
    file = folder / f"{strategy}.json"
    file.write_text(json.dumps({"zero_optimization": small_sizes | zero_options}))
    return [f"train.strategy={strategy}", f"train.deepspeed={file}"]


def train_patched(folder, *overrides, patches=(), ranks=SINGLE_PROCESS):
    """Train the smoke preset on short sequences. Return its metrics and the patches' records."""
    records = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        for patch in patches:
            patch(monkeypatch, ranks, records)
        return smoke(folder, "data.seq_len=16", *overrides, ranks=ranks), records


def before_each_batch(monkeypatch, action):
    """Call `action(module, batch)` at the start of every micro-batch."""
    original = LanguageModel.on_train_batch_start

    def on_train_batch_start(self, batch, batch_idx):
        action(self, batch)
        original(self, batch, batch_idx)

    monkeypatch.setattr(LanguageModel, "on_train_batch_start", on_train_batch_start)


# Patches


def use_sgd(monkeypatch, ranks, records):
    """Train with plain SGD, whose update shows any error in the gradients' scale."""

    def build_optimizer(model, settings, hardware):
        return torch.optim.SGD(model.parameters(), settings.lr)

    monkeypatch.setattr(training_module, "build_optimizer", build_optimizer)


def make_sparse_path_win(monkeypatch, ranks, records):
    """Make the controller move every FFN to the sparse path after the second step."""

    def no_cost(self, rates, tokens_per_call):
        return rates.new_zeros(len(rates))

    monkeypatch.setattr(path_costs.PathCosts, "predict", no_cost)


def mix_paths_across_ranks(monkeypatch, ranks, records):
    """Put neighbouring layers and ranks on different paths, and swap them every second step."""

    def set_paths(module, batch):
        for index, layer in enumerate(module.model.model.layers):
            parity = (ranks.rank + index + module.global_step // 2) % 2
            layer.mlp.path = ["dense", "sparse"][parity]

    before_each_batch(monkeypatch, set_paths)


def check_the_folder_slowly_on_other_ranks(monkeypatch, ranks, records):
    """Give rank 0 the time to write a new run's files before the other ranks look for them."""
    original = RunFolder._check_no_foreign_files

    def check_after_a_pause(self):
        time.sleep(0 if ranks.is_rank_zero else 1)
        original(self)

    monkeypatch.setattr(RunFolder, "_check_no_foreign_files", check_after_a_pause)


def record_sequences(monkeypatch, ranks, records):
    def record(module, batch):
        records.extend(tuple(sequence) for sequence in batch["input_ids"].tolist())

    before_each_batch(monkeypatch, record)


def record_dtypes(monkeypatch, ranks, records):
    """Record the dtypes of the head and of the RoPE frequencies."""

    def record(module, batch):
        model = module.model
        records.append((model.lm_head.weight.dtype, model.model.rotary_emb.inv_freq.dtype))

    before_each_batch(monkeypatch, record)


def record_live_weights(monkeypatch, ranks, records):
    """Record how many gathered matrices are still in memory after a forward pass, of how many."""
    storages = []
    original = LanguageModel.forward

    def watch_matrices(layer, *_):
        matrices = [p for p in layer.parameters() if p.dim() == 2]
        storages.extend(weakref.ref(matrix.untyped_storage()) for matrix in matrices)

    def forward(self, batch):
        layers = self.model.model.layers
        hooks = [layer.register_forward_pre_hook(watch_matrices) for layer in layers]
        storages.clear()
        loss = original(self, batch)
        records.append((sum(storage() is not None for storage in storages), len(storages)))
        for hook in hooks:
            hook.remove()
        return loss

    monkeypatch.setattr(LanguageModel, "forward", forward)


def record_whole_matrices(monkeypatch, ranks, records):
    """Record how many matrices are whole in memory, each time that ZeRO-3 is about to shard one."""
    original = deepspeed_internals.shard_like
    modules = []

    def shard_like(parameter, other):
        matrices = [p for p in modules[0].parameters() if p.dim() == 2]
        records.append(sum(p.untyped_storage().nbytes() >= p.nbytes for p in matrices))
        original(parameter, other)

    monkeypatch.setattr(LanguageModel, "setup", lambda self, stage: modules.append(self))
    monkeypatch.setattr(deepspeed_internals, "shard_like", shard_like)


def build_whole(monkeypatch, ranks, records):
    """Build the whole model on each rank, and leave it to DeepSpeed to shard it."""
    monkeypatch.setattr("sparsetrain.training.run.DeferredWeights", lambda device: None)


def sigterm_to_last_rank(monkeypatch, ranks, records):
    """Send SIGTERM to the last rank during step 3."""

    def send(module, batch):
        if module.global_step == 2 and ranks.rank == ranks.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    before_each_batch(monkeypatch, send)


def nan_loss_on_last_rank(monkeypatch, ranks, records):
    """Make the last rank's loss NaN in step 8."""

    def training_step(self, batch, batch_idx):
        is_nan = self.global_step == 7 and ranks.rank == ranks.size - 1
        return self.forward(batch) + (torch.nan if is_nan else 0)

    monkeypatch.setattr(LanguageModel, "training_step", training_step)


def disk_full_on(rank, monkeypatch, ranks, records):
    """Make `rank` fail halfway through writing a checkpoint. Bind `rank` to get a patch."""
    original = torch.save

    def save(value, stream, **options):
        # Collectives on objects call `torch.save` too.
        if not isinstance(value, dict):
            return original(value, stream, **options)
        stream.write(b"half")
        raise OSError("No space left on device")

    if ranks.rank == rank:
        monkeypatch.setattr(torch, "save", save)


def share_one_gpu(monkeypatch, ranks, records):
    """Put every rank on GPU 0. NCCL refuses that, so the ranks must have joined over gloo."""
    assert torch.distributed.get_backend() == "gloo"
    monkeypatch.setattr(
        "sparsetrain.training.hardware._choose_gpu", lambda ranks: torch.device("cuda", 0)
    )
    # Over gloo, DeepSpeed copies a collective's tensors to the CPU, and all of them back. ZeRO-3's
    # output is a part of its input, so the unreduced input would overwrite it.
    with preserve_local_rank():
        import_deepspeed(torch.device("cuda", 0))
    backend = importlib.import_module("deepspeed.comm.torch").TorchBackend
    reduce_scatter = backend.reduce_scatter_tensor

    def reduce_scatter_a_copy(self, output_tensor, input_tensor, **options):
        return reduce_scatter(self, output_tensor, input_tensor.clone(), **options)

    monkeypatch.setattr(backend, "reduce_scatter_tensor", reduce_scatter_a_copy)


def require_kernels(monkeypatch, ranks, records):
    """Fail if the sparse FFN runs its PyTorch reference, and record each backward's dtype."""
    from sparsetrain.ops.ffn.backends import hopper, reference, triton

    def recording(backward):
        def record_and_run(x, *args, **kwargs):
            records.append(x.dtype)
            return backward(x, *args, **kwargs)

        return record_and_run

    monkeypatch.setattr(reference, "forward", lambda *_: pytest.fail("the PyTorch reference ran"))
    for backend in (hopper, triton):
        monkeypatch.setattr(backend, "backward", recording(backend.backward))


# Other functions to run on every rank


def train_with_per_rank_configs(folders, overrides, ranks):
    """Train with this rank's own entry of `folders` and of `overrides`."""
    return smoke(folders[ranks.rank], *overrides[ranks.rank], ranks=ranks)


def fit_own_module_under_zero(folder, stage, ranks):
    """Train a user's module under Lightning's own DeepSpeed strategy, and return its weights."""
    deepspeed = import_deepspeed(torch.device("cpu"))

    class DeepSpeedOnCpu(DeepSpeedStrategy):
        def setup_environment(self):
            self.parallel_devices = [torch.device("cpu", 0)]
            DDPStrategy.setup_environment(self)

    config = {
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
        },
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 4,
    }
    trained = own_module.fit(
        folder,
        batch_size=4,
        strategy=DeepSpeedOnCpu(config=config),
        num_nodes=ranks.size,
        plugins=[RunningRanksEnvironment(ranks)],
        use_distributed_sampler=False,
    )
    return {
        name: deepspeed.utils.safe_get_full_fp32_param(p) for name, p in trained.named_parameters()
    }


def count_graphs(folder, *overrides, ranks):
    """Train with compilation. Return the number of graphs, and the reasons for any graph breaks."""
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    train_patched(
        folder, "train.compile=true", *overrides, patches=[make_sparse_path_win], ranks=ranks
    )
    return counters["stats"]["unique_graphs"], list(counters["graph_break"])


def gather_over_cpu_group(ranks):
    """Use the gloo group directly, because `Ranks.gather` skips it when there is only one rank."""
    gathered = [None]
    torch.distributed.all_gather_object(gathered, "word", _cpu_group(torch.distributed.group.WORLD))
    return gathered
