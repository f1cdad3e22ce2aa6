"""Layers that read the same input, such as q, k and v, as one product."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from sparsetrain.compat import torch_internals


class Joint(nn.Module):
    """Keeps a product's result from the first part's call to the last part's."""

    def __init__(self, product: Any, widths: Sequence[int]) -> None:
        super().__init__()
        self.product, self.edges = product, (0, *accumulate(widths))
        self._held: tuple[Tensor, Tensor, int] | None = None

    def columns(self, x: Tensor, part: int) -> Tensor:
        """A part that is called out of turn, or on another input, repeats the product."""
        held = self._held
        y = held[1] if held is not None and held[0] is x and held[2] == part else self.product(x)
        self._held = (x, y, part + 1) if part + 2 < len(self.edges) else None
        return y[..., self.edges[part] : self.edges[part + 1]].contiguous()

    def state_dict(self, *args: Any, destination: Any = None, **kwargs: Any) -> Any:
        """Each part saves its own rows, under the name that they had."""
        return {} if destination is None else destination


class JointPart(nn.Module):
    """Stands in for one of the layers. Only the first has the `Joint` as a child, so that it is moved once."""

    joint: Joint

    def __init__(self, joint: Joint, part: int) -> None:
        super().__init__()
        self.part, self.in_features = part, joint.product.in_features
        self.out_features = joint.edges[part + 1] - joint.edges[part]
        (torch_internals.submodule_table(self) if part == 0 else vars(self))["joint"] = joint

    def forward(self, input: Tensor) -> Tensor:
        return self.joint.columns(input, self.part)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        rows = slice(*self.joint.edges[self.part : self.part + 2])
        for name, whole in self.joint.product.state_dict().items():
            destination[prefix + name] = whole[rows].clone()

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"
