"""Our block and callbacks in somebody else's Trainer, under Lightning's own DeepSpeed strategy."""

import pytest
import rank_cases
import torch
from own_module import fit
from training_cases import column, rows


@pytest.mark.parametrize("stage", [2, 3])
def test_the_callbacks_under_deepspeed(tmp_path, pair, stage):
    expected = fit(tmp_path / "alone")
    found = pair(rank_cases.own_module_under_zero, tmp_path / "zero", stage)
    torch.testing.assert_close(found, dict(expected.named_parameters()), rtol=0, atol=1e-6)
    for name in ("train/loss", "train/l1", "train/grad_norm", "sparsity/nonzeros", "tokens"):
        assert column(rows(tmp_path / "zero"), name) == pytest.approx(
            column(rows(tmp_path / "alone"), name), rel=1e-5
        )
