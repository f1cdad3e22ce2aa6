"""A causal language model of which only one block at a time has weights."""

import copy
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import core_model_loading as loading

from sparsetrain.common.errors import UserError
from sparsetrain.compat import transformers_internals
from sparsetrain.models.activation import refuse_changing
from sparsetrain.models.failures import explaining
from sparsetrain.models.load import load_architecture, warn_of_unused
from sparsetrain.models.stored import Stored, generation_settings, open_stored

Source = str | Path | PreTrainedModel


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    return (
        parameter
        if parameter is None or parameter.is_meta
        else nn.Parameter(parameter.data.to("meta"), False)
    )


def skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """Buffers are real: no checkpoint holds the rotary tables."""
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=dtype,
            experts_implementation="eager",
            trust_remote_code=False,
        ).eval()


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """The list of modules that holds the most weights, and is as long as the config says if any is."""
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and module
    ]
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of blocks.")
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    outermost = [
        pair for pair in lists if not any(pair[0].startswith(f"{name}.") for name, _ in lists)
    ]
    return max(
        outermost,
        key=lambda pair: (len(pair[1]) == depth, sum(p.numel() for p in pair[1].parameters())),
    )


class StreamedModel:
    """Tensors go by their names in `module`. Those that are tied go by the first of their names."""

    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        if not isinstance(source, str | Path | PreTrainedModel):
            raise UserError(
                f"The model must be a folder, a Hub name or a transformers model, not a {type(source).__name__}."
            )
        self.config = (
            source.config if isinstance(source, PreTrainedModel) else load_architecture(source)
        )
        self.device, self.dtype = device, dtype
        refuse_changing(self.config.to_dict(), "The model")
        if getattr(self.config, "quantization_config", None):
            raise UserError("The model is quantized already. Name the model that it was made from.")
        self._stored = open_stored(source)
        self.name, self.generation_config = self._stored.name, generation_settings(source)
        with explaining(f"Cannot build {self.name}"):
            self.module = skeleton(self.config, dtype)
        self.prefix, self.blocks = find_blocks(self.module)
        self._empty: dict[str, Tensor] = self.module.state_dict(keep_vars=True)
        by_tensor = defaultdict(list)
        for name, tensor in self._empty.items():
            by_tensor[id(tensor)].append(name)
        self.aliases = {name: names for names in by_tensor.values() for name in names}
        self._transforms = transformers_internals.weight_conversions(self.module)
        self._routes, self._split = self._route(self._stored), dict[str, bool]()
        self._check()
        self._names = defaultdict[int | None, list[str]](list)
        for name in self._routes:
            self._names[self._home(name)].append(name)
        for owner in self.module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, buffer.to(device))

    def _route(self, keys: Iterable[str]) -> dict[str, list[tuple[str, str | None]]]:
        """Our name → the stored tensors behind it, each with the pattern of the converter that takes it."""
        kinds = loading.WeightRenaming, loading.WeightConverter
        renamings, converters = (
            [t for t in self._transforms if isinstance(t, kind)] for kind in kinds
        )
        routes, context = defaultdict(list), (self.module.base_model_prefix, self._empty)
        for key in sorted(keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, *context)  # type: ignore[arg-type]
            if key in self._empty and name not in self._empty:
                name, pattern = key, None
            if name in self._empty:
                routes[self.aliases[name][0]].append((key, pattern))
        return dict(routes)

    def _converter(self, pattern: str) -> Any:
        return next(
            t
            for t in self._transforms
            if isinstance(t, loading.WeightConverter) and pattern in t.source_patterns
        )

    def _check(self) -> None:
        covered = set(self._routes)
        for name, ((key, pattern), *others) in self._routes.items():
            if pattern:
                targets = self._converter(pattern).target_patterns
                covered |= {name.replace(targets[0], target) for target in targets}
            else:
                self._check_shape(name, self._stored[key])
                if odd := [
                    other
                    for other, _ in others
                    if not torch.equal(self._stored[other], self._stored[key])
                ]:
                    raise UserError(
                        f"The config of {self.name} ties {odd[0]} to {key}, but they differ. "
                        "Set tie_word_embeddings to false in its config.json."
                    )
        used = {key for parts in self._routes.values() for key, _ in parts}
        warn_of_unused(self.name, [key for key in self._stored if key not in used])
        needed = {name for name, _ in self.module.named_parameters()}
        if missing := sorted(name for name in needed if self.aliases[name][0] not in covered):
            raise UserError(
                f"{self.name} lacks {len(missing)} tensor(s) that its config calls for, such as {missing[0]}."
            )

    def _check_shape(self, name: str, tensor: Tensor) -> None:
        if tensor.shape != (wanted := self._empty[name].shape):
            found = tuple(tensor.shape)
            raise UserError(
                f"{self.name} does not fit its config: {name} has shape {found}, not {tuple(wanted)}."
            )

    def _home(self, name: str) -> int | None:
        found = {
            re.match(rf"{re.escape(self.prefix)}\.(\d+)\.|", alias)[1]  # type: ignore[index]
            for alias in self.aliases[name]
        }
        return int(index) if len(found) == 1 and (index := found.pop()) else None

    def names(self, block: int | None) -> list[str]:
        """A block's tensors, or with None those that are outside every block or tied to another's."""
        return list(self._names[block])

    def stored_bytes(self, without: Container[str] = ()) -> int:
        routes = (parts for name, parts in self._routes.items() if name not in without)
        return sum(
            self._stored[key].nbytes
            for parts in routes
            for key, _ in (parts if parts[0][1] else parts[:1])
        )

    def is_split(self, name: str) -> bool:
        """Whether a checkpoint holds this stack of experts as a matrix for each."""
        if name not in self._split:
            self._split[name] = all(
                part.dim() == 2 for part in self.to_checkpoint({name: self._empty[name]}).values()
            )
        return self._split[name]

    def _gather(
        self, stored: Stored | Mapping[str, Tensor], routes: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, parts in routes.items():
            if parts[0][1] is None:
                found[name] = stored[parts[0][0]].to(self.device)
                continue
            converter = copy.deepcopy(self._converter(parts[0][1]))
            for key, pattern in parts:
                converter.add_tensor(name, key, pattern, stored[key].to(self.device))
            with explaining(f"Cannot assemble {name} of {self.name}"):
                made = converter.convert(name, model=self.module, config=self.module.config)
            found |= {
                target: value[0] if isinstance(value, list) else value
                for target, value in made.items()
            }
        for name, tensor in found.items():
            self._check_shape(name, tensor)
        return found

    def read(self, block: int | None) -> dict[str, Tensor]:
        """Return the tensors that `names` lists, on the device and in their stored types."""
        return self._gather(self._stored, {name: self._routes[name] for name in self.names(block)})

    def from_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename and fuse, as `transformers` does when it loads."""
        return self._gather(tensors, self._route(tensors))

    def to_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename and split, as `transformers` does when it saves."""
        return loading.revert_weight_conversion(self.module, dict(tensors))

    def _assign(self, name: str, tensor: Tensor) -> None:
        for alias in self.aliases[name]:
            owner, _, leaf = alias.rpartition(".")
            setattr(self.module.get_submodule(owner), leaf, tensor)

    def place(self, tensors: Mapping[str, Tensor]) -> None:
        """Give the module these weights, in the type that it computes in."""
        wide = transformers_internals.fp32_parameter_patterns(self.module)
        for name, tensor in tensors.items():
            empty = self._empty[name]
            cast = tensor.to(
                torch.float32 if any(re.search(part, name) for part in wide) else empty.dtype
            ).contiguous()
            self._assign(
                name, nn.Parameter(cast, False) if isinstance(empty, nn.Parameter) else cast
            )

    def load(self, block: int | None) -> list[str]:
        """Read and place. Returns the names, for `release`."""
        self.place(tensors := self.read(block))
        return list(tensors)

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._assign(name, self._empty[name])

    def stored_tensors(self, block: int | None) -> Iterator[Tensor]:
        """Where they lie, and with experts apart if a checkpoint would hold them so."""
        for name in self.names(block):
            (key, pattern), *_ = parts = self._routes[name]
            if pattern:
                yield from (self._stored[key] for key, _ in parts)
            elif (tensor := self._stored[key]).dim() == 3:
                yield from self.to_checkpoint({name: tensor}).values()
            else:
                yield tensor
