"""`SparseFFN` and the callbacks in a user's Trainer, under Lightning's DeepSpeed strategy."""

import pytest
import rank_cases
import torch
from own_module import fit
from training_cases import column, rows


@pytest.mark.parametrize("stage", [2, 3])
def test_two_deepspeed_ranks_match_one_process(tmp_path, pair, stage):
    expected = fit(tmp_path / "single")
    actual = pair(rank_cases.fit_own_module_under_zero, tmp_path / "zero", stage)
    torch.testing.assert_close(actual, dict(expected.named_parameters()), rtol=0, atol=1e-6)
    for name in ("train/loss", "train/l1", "train/grad_norm", "sparsity/nonzeros", "tokens"):
        assert column(rows(tmp_path / "zero"), name) == pytest.approx(
            column(rows(tmp_path / "single"), name), rel=1e-5
        )
