"""Run linear layers that read the same input, such as q, k and v, as one matmul.

The model's own code still calls each layer by its name. The first call computes the outputs of all
of them, and every call returns its own slice.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from sparsetrain.compat import torch_internals


class FusedLinear(nn.Module):
    """The matmul that several layers share. It keeps its result until the last one has been called.

    Args:
        linear: A linear layer whose weight is the parts' weights, concatenated along the outputs.
        part_outputs: The number of outputs of each part, in the order in which they are called.
    """

    def __init__(self, linear: Any, part_outputs: Sequence[int]) -> None:
        super().__init__()
        self.linear = linear
        self.part_count = len(part_outputs)
        self._offsets = (0, *accumulate(part_outputs))
        # The latest input, its output, and the part that is expected next.
        self._pending: tuple[Tensor, Tensor, int] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "edges" in state:  # Version 0.1.0 pickled it under other names.
            children = torch_internals.submodule_table(self)
            children["linear"] = children.pop("product")
            self._offsets = vars(self).pop("edges")
            self._pending = vars(self).pop("_held")
            self.part_count = len(self._offsets) - 1

    def output_slice(self, part: int) -> slice:
        """Return where a part's outputs lie among all outputs."""
        return slice(self._offsets[part], self._offsets[part + 1])

    def part_output(self, x: Tensor, part: int) -> Tensor:
        """Return one part's output. A call out of turn, or on another input, repeats the matmul."""
        y = None
        if self._pending is not None:
            pending_x, pending_y, expected_part = self._pending
            if pending_x is x and expected_part == part:
                y = pending_y
        if y is None:
            y = self.linear(x)
        self._pending = (x, y, part + 1) if part + 1 < self.part_count else None
        return y[..., self.output_slice(part)].contiguous()

    def state_dict(self, *args: Any, destination: Any = None, **kwargs: Any) -> Any:
        """Save nothing, because each part saves its own rows under its original name."""
        return {} if destination is None else destination


class FusedLinearPart(nn.Module):
    """Takes the place of one of the layers that a `FusedLinear` computes."""

    fused: FusedLinear

    def __init__(self, fused: FusedLinear, part: int) -> None:
        super().__init__()
        outputs = fused.output_slice(part)
        self.part = part
        self.in_features = fused.linear.in_features
        self.out_features = outputs.stop - outputs.start
        # Only the first part has the shared module as a child, so that `to` converts it once.
        if part == 0:
            torch_internals.submodule_table(self)["fused"] = fused
        else:
            vars(self)["fused"] = fused

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for table in (torch_internals.submodule_table(self), vars(self)):
            if "joint" in table:  # Version 0.1.0 pickled it under this name.
                table["fused"] = table.pop("joint")

    def forward(self, input: Tensor) -> Tensor:
        return self.fused.part_output(input, self.part)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        rows = self.fused.output_slice(self.part)
        for name, tensor in self.fused.linear.state_dict().items():
            destination[prefix + name] = tensor[rows].clone()

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"
