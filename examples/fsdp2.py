"""Train a Llama to be sparse under FSDP2, with Muon and `torch.distributed.checkpoint`.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2.py --out runs/fsdp2

Run it again with more `--steps`, on any number of GPUs or CPU ranks, and it resumes.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from sparsetrain.models import patch
from sparsetrain.nn import SparsityController, SparsitySettings
from sparsetrain.optim import Muon

SEQ_LEN = 64
BATCH_SIZE = 16  # over all ranks


def train(text: Path, out: Path, steps: int, device: str) -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        hidden_act="relu",
        use_cache=False,
    )
    model = LlamaForCausalLM(config)

    # PyTorch's caches keep a mesh's group until the exit, where a Gloo thread that has just worked
    # can abort the process. So the mesh does not get the default group, which saves the checkpoint.
    mesh = DeviceMesh.from_group(dist.new_group(), device)

    # Patch, then shard whole layers, and then make the optimizer and the controller.
    patch(model)
    policy = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = Muon(model, lr=3e-3)
    controller = SparsityController(model, SparsitySettings(target=16, revive=True))

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "controller": controller, "step": step}

    done = 0
    if finished := sorted(out.glob("step-*/.metadata")):
        loaded = state(0)
        dcp.load(loaded, checkpoint_id=finished[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        done = loaded["step"]

    windows = torch.tensor(list(text.read_bytes()), device=device).unfold(0, SEQ_LEN, 1)
    for step in range(done + 1, steps + 1):
        generator = torch.Generator().manual_seed(step)
        starts = torch.randint(len(windows), (BATCH_SIZE,), generator=generator)
        ids = windows[starts[dist.get_rank() :: dist.get_world_size()]]
        loss = model(input_ids=ids, labels=ids).loss
        controller.attach(loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        statistics = controller.step(optimizer)
        if dist.get_rank() == 0 and (step in (done + 1, steps) or step % 100 == 0):
            print(f"step {step}: loss {loss:.3f}, non-zeros {statistics.nonzeros.mean():.1f}")
    if steps > done:
        dcp.save(state(steps), checkpoint_id=out / f"step-{steps:08d}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small Llama to be sparse under FSDP2.")
    parser.add_argument("--text", type=Path, default=argparse.__file__)
    parser.add_argument("--out", type=Path, default="runs/fsdp2")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(args.text, args.out, args.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
