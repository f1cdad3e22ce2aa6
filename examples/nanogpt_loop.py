"""Train a nanoGPT-style model to be sparse, in a plain PyTorch loop with two optimizers.

    python examples/nanogpt_loop.py --text input.txt

The model knows nothing of sparsetrain. The lines that it adds to the loop are numbered.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsetrain.models import patch
from sparsetrain.nn import SparsityController, SparsitySettings
from sparsetrain.optim import Muon

SEQ_LEN = 64
HEAD_SIZE = 32


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, 4 * width)
        self.gelu = nn.GELU()
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.gelu(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.c_attn = nn.Linear(width, 3 * width)
        self.c_proj = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = MLP(width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.c_attn(self.ln_1(x)).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        x = x + self.c_proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    """A language model whose tokens are bytes."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.wte = nn.Embedding(256, width)
        self.wpe = nn.Embedding(SEQ_LEN, width)
        self.h = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, 256, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm_head(self.ln_f(self.h(self.wte(ids) + self.wpe.weight[: ids.shape[1]])))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT to be sparse.")
    parser.add_argument("--text", type=Path, default=argparse.__file__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--width", type=int, default=64)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = torch.tensor(list(args.text.read_bytes()), device=device).unfold(0, SEQ_LEN + 1, 1)
    model = GPT(args.width, layers=2).to(device)

    # 1. Swap the FFNs. They change from GELU to ReLU over the controller's `relu_steps`.
    print(patch(model, to_relu=True))
    controller = SparsityController(model, SparsitySettings(target=16, relu_steps=args.steps // 10))

    matrices = {p for p in model.h.parameters() if p.dim() == 2}
    optimizers = [
        Muon([p for p in model.parameters() if p in matrices], lr=3e-3),
        torch.optim.AdamW([p for p in model.parameters() if p not in matrices], lr=3e-3),
    ]
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (16,))]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        # 2. Add the L1 penalty to the backward pass.
        controller.attach(loss).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        # 3. Steer the penalty, and move each FFN to its faster path.
        statistics = controller.step(optimizers)
        if step in (1, args.steps) or step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}, non-zeros {statistics.nonzeros.mean():.1f}")


if __name__ == "__main__":
    main()
