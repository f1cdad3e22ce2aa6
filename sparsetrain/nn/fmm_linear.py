"""A Linear layer that uses fast matrix multiplication (Strassen's algorithm) where it wins."""

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from sparsetrain.nn.report import PatchReport
from sparsetrain.nn.sparse_ffn import sparse_ffn_projections
from sparsetrain.ops.matmul import linear


class FmmLinear(nn.Linear):
    """An `nn.Linear` whose forward GEMM and two backward GEMMs go through `ops.matmul`.

    It takes the arguments of `nn.Linear`. Each GEMM uses Strassen's algorithm only inside the
    atlas's win zones. Outside them, the results equal those of `nn.Linear` bit for bit.

    Attributes:
        path: `"auto"`, or another of the paths of `ops.matmul`, to force it.
    """

    path = "auto"

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.path)


def patch_linears(model: nn.Module) -> PatchReport:
    """Turn every plain `nn.Linear` of a model into an `FmmLinear`, in place.

    Parameters and hooks are kept. Subclasses of `nn.Linear`, parametrized layers, layers whose
    `forward` was replaced and the projections of a `SparseFFN` are skipped.

    Args:
        model: Any module.

    Returns:
        A report, which is also logged, with the names of the `swapped` layers and the reason for
        each `skipped` one.
    """
    ffn_projections = sparse_ffn_projections(model)
    swapped = []
    skipped = {}
    for name, module in model.named_modules():
        # GPT-2's linear layers are of the class Conv1D. They are reported as skipped.
        if not isinstance(module, nn.Linear) and type(module).__name__ != "Conv1D":
            continue
        if type(module) is FmmLinear:
            skipped[name] = "it is an FmmLinear already"
        elif module in ffn_projections:
            skipped[name] = "it is part of a SparseFFN"
        elif type(module) is not nn.Linear or is_parametrized(module) or "forward" in vars(module):
            skipped[name] = f"it is a {type(module).__name__}, or has a forward of its own"
        else:
            module.__class__ = FmmLinear
            swapped.append(name)
    note = "They change only at sizes where `sparsetrain atlas` shows a win." if swapped else ""
    return PatchReport(swapped, skipped, "Linear layers", note).log()
