"""Random FFNs that fire as trained ones do, on which the sparse path is timed."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.errors import UserError

# The spread of synthetic biases by neuron and by token, in standard deviations of a pre-activation.
_NEURON_BIAS_STD = 0.4
_TOKEN_BIAS_STD = 0.2
# Each run of this many synthetic tokens shares a topic vector, with this fraction of the variance.
_TOPIC_TOKENS = 256
_TOPIC_VARIANCE = 0.15


class FfnInputs(NamedTuple):
    """The operands of one FFN, and a name for its row in the table."""

    name: str
    x: Tensor  # [tokens, hidden]
    gate: Tensor | None  # [neurons, hidden]
    up: Tensor  # [neurons, hidden]
    down: Tensor  # [hidden, neurons]
    activation: str = "relu"

    def firing_mask(self) -> Tensor:
        """Return which neurons fire on each token, as [tokens, neurons] booleans."""
        relu_weight = self.up if self.gate is None else self.gate
        return self.x @ relu_weight.T > 0


def add_random_weights(name: str, x: Tensor, relu_weight: Tensor, gated: bool) -> FfnInputs:
    """Complete an FFN from its input and the weight before its ReLU, with random other weights."""
    hidden = relu_weight.shape[1]
    up = torch.randn_like(relu_weight) / hidden**0.5
    down = (torch.randn_like(relu_weight) / hidden**0.5).T.contiguous()
    if gated:
        return FfnInputs(name, x, gate=relu_weight, up=up, down=down)
    return FfnInputs(name, x, gate=None, up=relu_weight, down=down)


def synthetic_inputs(
    tokens: int, hidden: int, neurons: int, nonzeros: float, gated: bool, device: torch.device
) -> FfnInputs:
    """Return a random FFN in which about `nonzeros` neurons fire on the average token.

    As in trained models, the firing is heavy-tailed over both neurons and tokens, and neighbouring
    tokens fire alike.
    """
    if not 0 < nonzeros < neurons:
        raise UserError(
            f"--nonzeros must lie between 0 and the {neurons} neurons, not {nonzeros:g}."
        )
    topics = torch.randn(tokens // _TOPIC_TOKENS + 1, hidden, device=device)
    topics = topics.repeat_interleave(_TOPIC_TOKENS, 0)[:tokens]
    noise = torch.randn(tokens, hidden, device=device)
    x = _TOPIC_VARIANCE**0.5 * topics + (1 - _TOPIC_VARIANCE) ** 0.5 * noise
    relu_weight = torch.randn(neurons, hidden, device=device) / hidden**0.5

    # Feature 0 acts as a bias for each neuron, and feature 1 as a bias for each token.
    x[:, 0] = 1.0
    relu_weight[:, 0] = _NEURON_BIAS_STD * torch.randn(neurons, device=device)
    x[:, 1] = _TOKEN_BIAS_STD * torch.randn(tokens, device=device)
    relu_weight[:, 1] = 1.0

    # Lower every neuron's bias by the quantile of the pre-activations that leaves enough positive.
    sampled_tokens = x[:: max(tokens // 1024, 1)]
    pre_activations = (sampled_tokens @ relu_weight.T).flatten().sort().values
    quantile_index = int((len(pre_activations) - 1) * (1 - nonzeros / neurons))
    relu_weight[:, 0] -= pre_activations[quantile_index]
    return add_random_weights(f"synthetic {nonzeros:.3g}", x, relu_weight, gated)
