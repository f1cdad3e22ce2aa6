"""A Linear layer whose three products take Strassen's path where it wins."""

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from sparsetrain.nn.report import PatchReport
from sparsetrain.nn.sparse_ffn import SparseFFN
from sparsetrain.ops.matmul import linear


class FmmLinear(nn.Linear):
    """`nn.Linear`, bit for bit outside the atlas's win zones. Set `path` to force one of `ops.matmul`'s."""

    path = "auto"

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.path)


def patch_linears(model: nn.Module) -> PatchReport:
    """Turn every plain `nn.Linear` of `model` into an `FmmLinear`, in place. Parameters and hooks stay."""
    blocks = [module for module in model.modules() if isinstance(module, SparseFFN)]
    read_by_a_block = {layer for block in blocks for layer in block._layers()}
    swapped, skipped = [], {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) and type(module).__name__ != "Conv1D":  # GPT-2's
            continue
        if type(module) is FmmLinear:
            skipped[name] = "it is an FmmLinear already"
        elif module in read_by_a_block:
            skipped[name] = "it is part of a sparse block"
        elif type(module) is not nn.Linear or is_parametrized(module) or "forward" in vars(module):
            skipped[name] = f"it is a {type(module).__name__}, or has a forward of its own"
        else:
            module.__class__ = FmmLinear
            swapped.append(name)
    note = "They change only at sizes where `sparsetrain atlas` shows a win." if swapped else ""
    return PatchReport(swapped, skipped, "Linear layers", note).logged()
