"""Find the linear layers whose `weight` other modules read, by watching a dry run.

Mamba computes `self.dt_proj.weight @ x`, and RWKV rescales `block.feed_forward.value.weight` in
place. A packed layer has no `weight`, so such layers must stay dense.

The dry run uses a hollow copy of the model: its tensors are zeros on the CPU, it has no hooks, and
its linear layers multiply nothing. So the run is cheap at any model size, and it cannot change the
real model.
"""

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from sparsetrain.common.errors import first_line
from sparsetrain.compat import torch_internals, transformers_internals
from sparsetrain.inference.packing.fused_linear import FusedLinearPart
from sparsetrain.nn import FmmLinear, SparseFFN
from sparsetrain.nn.packed_linear import PackedLinear

log = logging.getLogger(__name__)

_PROMPT_TOKENS = 2

# Stock modules that read a child's weight only under settings that a dry run does not turn on.
_CONDITIONAL_READS = {
    "BloomAttention": ("dense",),  # with `slow_but_exact`
    "BloomMLP": ("dense_4h_to_h",),  # with `slow_but_exact`
    "GPTNeoFlashAttention2": ("q_proj",),  # on a GPU, for an input in fp32
    "LSHSelfAttention": ("query_key", "value"),  # once the cache is longer than a chunk
}


def _lazy_zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return zeros on the CPU. NumPy's come from `calloc`, and take no memory until written."""
    if not shape.numel():
        return torch.zeros(shape, dtype=dtype, device="cpu")
    zero_bytes = torch.from_numpy(np.zeros(shape.numel() * dtype.itemsize, np.uint8))
    return zero_bytes.view(dtype).view(shape)


class _DryRunState:
    """What the modules of one hollow copy share."""

    def __init__(self) -> None:
        self.read_names: set[str] = set()
        self._shared_zeros = functools.cache(_lazy_zeros)

    def zero_parameter(self, parameter: Tensor) -> nn.Parameter:
        """Return zeros like `parameter`. All parameters of one shape and dtype share them."""
        zeros = self._shared_zeros(parameter.shape, parameter.dtype)
        return nn.Parameter(zeros, requires_grad=False)


class _WatchedLinear(nn.Module):
    """Stands in for a linear layer. It returns zeros, and notes when its `weight` is read."""

    _layer: Any

    def __init__(self, layer: Any, name: str, state: _DryRunState) -> None:
        super().__init__()
        if isinstance(layer, Conv1D):
            self.in_features = self.nx = layer.nx
            self.out_features = self.nf = layer.nf
        else:
            self.in_features = layer.in_features
            self.out_features = layer.out_features
        bias = getattr(layer, "bias", None)
        self.bias = None if bias is None else state.zero_parameter(bias)
        vars(self)["_layer"] = layer  # Plain assignment would make the real layer a child.
        self._name = name
        self._state = state

    @property
    def weight(self) -> Tensor:
        self._state.read_names.add(self._name)
        is_packed = isinstance(self._layer, PackedLinear)
        return self._state.zero_parameter(self._layer.packed if is_packed else self._layer.weight)

    def forward(self, input: Tensor) -> Tensor:
        return input.new_zeros(*input.shape[:-1], self.out_features)


class _SkippedFFN(nn.Module):
    """Stands in for a `SparseFFN` or a stack of experts, which hold no layer that is swapped."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden_states


def _is_linear(module: nn.Module) -> bool:
    """Return whether the module computes `F.linear`. Some subclasses, such as routers, do more."""
    if isinstance(module, FmmLinear | PackedLinear | FusedLinearPart):
        return True
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def _hollow_copy(module: nn.Module, name: str, state: _DryRunState) -> Any:
    """Return the dry run's stand-in for `module`, which its parent knows as `name`."""
    if _is_linear(module):
        return _WatchedLinear(module, name, state)
    if isinstance(module, SparseFFN) or transformers_internals.is_expert_stack(module):
        return _SkippedFFN()

    # Initializing the copy again gives it empty tables of parameters, buffers, children and hooks.
    hollow = copy.copy(module)
    nn.Module.__init__(hollow)
    vars(hollow).pop("forward", None)  # `accelerate` puts one there that calls the real module.

    for key, value in vars(module).items():
        if isinstance(value, Tensor):
            setattr(hollow, key, _lazy_zeros(value.shape, value.dtype))
        elif isinstance(value, PreTrainedConfig):
            config = copy.copy(value)
            # FlashAttention does not run on a CPU.
            transformers_internals.set_attention_implementation(config, "eager")
            setattr(hollow, key, config)
        elif key == "chunk_size" and value:
            # Mamba 2 and its hybrids pad a prompt to a whole chunk, which takes seconds per pass.
            setattr(hollow, key, _PROMPT_TOKENS)
    for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        hollow.register_parameter(key, state.zero_parameter(parameter))
    for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        hollow.register_buffer(key, _lazy_zeros(buffer.shape, buffer.dtype))
    children = {
        key: None if child is None else _hollow_copy(child, key, state)
        for key, child in torch_internals.submodule_table(module).items()
    }
    torch_internals.set_submodule_table(hollow, children)
    # What is still missing was registered as None, as in `register_parameter("bias", None)`.
    for key in set(dir(module)) - set(dir(hollow)) - {"forward"}:
        setattr(hollow, key, None)
    return hollow


def _run_inference(hollow: Any, ids: Tensor) -> None:
    """Run a prefill and one cached decode step, or one forward pass if the model cannot decode."""
    try:
        hollow.generation_config = GenerationConfig(decoder_start_token_id=0)
        hollow.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=2,
            synced_gpus=False,  # Other ranks may not be running this.
        )
    except Exception:
        hollow(input_ids=ids, use_cache=False)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hide the dry run's warnings, such as that a GPU kernel is not used on the CPU."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        # The real model must still be able to give the warnings that are given only once.
        transformers_internals.forget_warnings()


def find_weight_reads(model: Any) -> set[str]:
    """Return each NAME for which some module of `model` reads a linear layer's `NAME.weight`.

    The result holds attribute names and not full paths, because one short run does not reach every
    module. It uses only a few of the experts, for example.
    """
    state = _DryRunState()
    for module in model.modules():
        state.read_names.update(_CONDITIONAL_READS.get(type(module).__name__, ()))

    ids = torch.ones(1, _PROMPT_TOKENS, dtype=torch.long, device="cpu")
    # Dropout draws random numbers, which must not advance the caller's generator.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _silenced():
        try:
            hollow = _hollow_copy(model, "", state)
            _run_inference(hollow.eval(), ids)
        except Exception as error:  # The model's own code may raise anything.
            log.warning(
                "A dry run of %s failed (%s). If one of its modules reads the weight of a layer "
                "that gets packed, it will raise an AttributeError.",
                type(model).__name__,
                first_line(error) or type(error).__name__,
            )
            return state.read_names
        # Some weights are read only in training mode, such as by Mamba's fused kernel, or on
        # entering that mode. Not every model can train on this input, which does no harm.
        with contextlib.suppress(Exception):
            hollow.train()(input_ids=ids, use_cache=False)
    return state.read_names
