"""The methods that score each weight once, and leave the weights that they keep as they are.

    magnitude   |Wᵢⱼ|                                             within the layer
    Wanda       |Wᵢⱼ| ‖Xⱼ‖                                        within each row (Sun et al., arXiv 2306.11695)
    RIA         (|Wᵢⱼ| / Σₖ|Wₖⱼ| + |Wᵢⱼ| / Σₖ|Wᵢₖ|) √‖Xⱼ‖        within the layer (Zhang et al., ICLR 2024)

‖Xⱼ‖² is the Hessian's diagonal.
"""

from torch import Tensor

from sparsetrain.compress.masks import Sparsity, cheapest, cheapest_by_row, cheapest_two_of_four

FAINTEST = 1e-30
"""Stands in for the square of an input that was always zero, so that its weights go smallest first."""


def _scores(weight: Tensor, method: str, diagonal: Tensor | None) -> Tensor:
    sizes = weight.abs().float().contiguous()
    if method == "magnitude":
        return sizes
    assert diagonal is not None
    norms = diagonal.clamp(min=FAINTEST).sqrt()
    if method == "wanda":
        return sizes.mul_(norms)
    return (sizes / sizes.sum(0)).addcdiv_(sizes, sizes.sum(1, keepdim=True)).mul_(norms.sqrt())


def prune_by_score(
    weight: Tensor, method: str, diagonal: Tensor | None, sparsity: Sparsity
) -> Tensor:
    """Return `weight` [outputs, inputs] with its zeros. Those that it has already count first."""
    scores = _scores(weight, method, diagonal).masked_fill_(weight == 0, -1)
    if sparsity.two_of_four:
        mask = cheapest_two_of_four(scores)
    else:
        mask = (cheapest_by_row if method == "wanda" else cheapest)(
            scores, sparsity.zeros(weight.numel())
        )
    return weight.masked_fill(mask, 0)
