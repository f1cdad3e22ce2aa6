"""Load a whole `Shampoo` object that sparsetrain 0.1.0 pickled. State dicts need none of this.

Such a pickle names helper classes that this package does not have. Importing this module registers
stand-ins under those names, and a pickle imports it, through `Shampoo`, before it asks for them.
"""

import sys
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from sparsetrain.optim import blocks
from sparsetrain.optim.counters import StepCounters
from sparsetrain.optim.groups import group_matrices
from sparsetrain.optim.matrix_optimizer import MatrixOptimizer


class _PickledObject:
    """A stand-in that only receives the attributes of a pickled object."""


class _PickledTuple:
    """A stand-in that drops the fields of a pickled named tuple."""

    def __new__(cls, *fields: Any) -> "_PickledTuple":
        return super().__new__(cls)


def _register_module(name: str, **classes: type) -> None:
    vars(sys.modules.setdefault(name, ModuleType(name))).update(classes)


_register_module(blocks.__name__, Block=_PickledTuple, Round=_PickledTuple)
_register_module("sparsetrain.optim.plan", Plan=_PickledObject, _Place=_PickledTuple)
_register_module("sparsetrain.optim.preconditioner", Preconditioner=_PickledObject)
_register_module("sparsetrain.optim.tally", Tally=_PickledObject)


def is_old_pickle(attributes: dict[str, Any]) -> bool:
    """Return whether the attributes of a pickled `Shampoo` are those of version 0.1.0."""
    return "_tally" in attributes


def load_old_pickle(optimizer: MatrixOptimizer, attributes: dict[str, Any]) -> None:
    """Fill a new, uninitialized `optimizer` from the attributes that version 0.1.0 pickled."""
    tally = attributes["_tally"]
    counters = StepCounters("Shampoo", tally._counts)
    counters.last_step_skipped = tally.skipped_last
    counters._unread_skips = tally._unread_skips
    renamed = {
        "defaults": attributes["defaults"],
        "state": attributes["state"],
        "param_groups": attributes["param_groups"],
        "_process_group": attributes["_ranks"],
        "_counters": counters,
        "_checked_parameters": attributes["_known"],
        "_assignments": {},
        "_gathered": attributes["_gathered"],
    }
    Optimizer.__setstate__(optimizer, renamed)

    # The blocks fall into the same rounds again, so each batch's state can be adopted as it is.
    for group_index, plan in attributes["_plans"].items():
        group = optimizer.param_groups[group_index]
        assignment = optimizer._assign_blocks(group_matrices(group), group)
        for round_index, preconditioner in plan._preconditioners.items():
            assignment._batch_states[round_index] = preconditioner._state
        optimizer._assignments[group_index] = assignment
