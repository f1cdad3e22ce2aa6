"""Packed layers of every class, as version 0.1.0 pickled them. Never regenerate the file."""

from pathlib import Path

import pytest
import torch

from sparsetrain import UserError


def test_a_packed_model_pickled_by_version_0_1_0_runs_and_saves():
    stored = torch.load(Path(__file__).with_name("packed-0.1.0.pickle"), weights_only=False)
    model = stored["model"]
    torch.testing.assert_close(model(stored["x"]), stored["y"], rtol=1e-4, atol=1e-2)
    torch.testing.assert_close(model.state_dict(), stored["state"], rtol=0, atol=0)
    with pytest.raises(UserError, match="packed"):
        model.load_state_dict(stored["state"])
