"""A gated ReLU FFN on quantized weights, in which one token reads only the rows that fire."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsetrain.compat import torch_internals
from sparsetrain.formats.quantized import QuantizedMatrix
from sparsetrain.inference.packing.fused_linear import FusedLinearPart
from sparsetrain.inference.packing.plan import is_hooked
from sparsetrain.models.ffn_probe import FfnRoles
from sparsetrain.models.ffn_sites import FfnSite
from sparsetrain.nn.packed_linear import PackedLinear
from sparsetrain.ops.derivatives import in_transform
from sparsetrain.ops.ffn.quantized import can_skip_rows, quantized_hidden

_ROLES = FfnRoles("gate_proj", "up_proj", "down_proj")


def fused_gate_and_up(ffn: Any) -> PackedLinear | None:
    """Return the layer that holds gate and up by row, unless something else has to call it."""
    parts = (ffn.gate_proj, ffn.up_proj)
    for part in parts:
        if not isinstance(part, FusedLinearPart) or torch_internals.has_forward_hooks(part):
            return None
    layer = parts[0].fused.linear
    if isinstance(layer, PackedLinear) and isinstance(layer.packed, QuantizedMatrix):
        return layer
    return None


class QuantizedReluFFN(nn.Module):
    """Replaces a Llama's MLP. It keeps the three layers, and calls them for several tokens."""

    def __init__(self, site: FfnSite) -> None:
        super().__init__()
        self.gate_proj: Any = site.module.gate_proj
        self.up_proj: Any = site.module.up_proj
        self.down_proj: Any = site.module.down_proj
        self.squared = site.activation == "relu2"

    @staticmethod
    def can_replace(site: FfnSite) -> bool:
        """Return whether this class computes all that a ReLU FFN's module does."""
        form = site.form
        return (
            form is not None
            and form.roles == _ROLES
            and form.is_alone
            and form.dropout is None
            and not isinstance(site.module, QuantizedReluFFN)
            and not is_hooked(site.module)
            and fused_gate_and_up(site.module) is not None
        )

    def skips_rows(self, tokens: int) -> bool:
        """Return whether so many tokens read only the fired rows of up."""
        layer: Any = fused_gate_and_up(self) if tokens == 1 else None
        return layer is not None and can_skip_rows(layer.packed)

    def forward(self, x: Tensor) -> Tensor:
        needs_gradient = (torch.is_grad_enabled() and x.requires_grad) or in_transform()
        if self.skips_rows(x.shape[:-1].numel()) and not needs_gradient:
            layer = self.gate_proj.fused.linear
            return self.down_proj(quantized_hidden(x, layer.packed, layer.bias, self.squared))
        g = F.relu(self.gate_proj(x))
        return self.down_proj((g * g if self.squared else g) * self.up_proj(x))
