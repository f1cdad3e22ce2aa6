"""A causal language model whose weights are loaded one transformer block at a time.

Compression uses it to work on models that are larger than the device's memory. Here a *key* is a
tensor's name in the checkpoint, and a *name* is its name in the model. The two can differ, because
`transformers` renames some tensors as it loads them, and fuses others, such as a layer's experts.
"""

import copy
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from sparsetrain.common.errors import UserError
from sparsetrain.compat import transformers_internals
from sparsetrain.models.activation import check_activation_not_blended
from sparsetrain.models.classes import saved_class
from sparsetrain.models.files import as_user_error
from sparsetrain.models.load import (
    ModelSource,
    check_no_missing_tensors,
    generation_config_json,
    load_architecture,
    open_stored_tensors,
    shape_mismatch_error,
    warn_of_unused_tensors,
)
from sparsetrain.models.quantized import UnpackedTensors, is_quantized, packed_keys, packed_scheme
from sparsetrain.models.skeleton import build_skeleton

# Old checkpoints hold attention masks and rotary tables, which `transformers` now computes.
_OBSOLETE_KEY = re.compile(r"(\.(attn|attention)\.(masked_)?bias|\.inv_freq|\.position_ids)$")


def find_transformer_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """Return the name of the model's list of transformer blocks, and the list.

    Among the outermost `ModuleList`s, it prefers one in the text decoder, then one with
    `num_hidden_layers` modules, and then the one with the most parameters.
    """
    module_lists = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) > 0
    }
    if not module_lists:
        raise UserError(f"{type(model).__name__} has no list of transformer blocks.")
    layer_count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    in_decoder = set(model.get_decoder().modules())

    def is_outermost(name: str) -> bool:
        return not any(name.startswith(f"{other}.") for other in module_lists)

    def preference(name: str) -> tuple[bool, bool, int]:
        modules = module_lists[name]
        size = sum(parameter.numel() for parameter in modules.parameters())
        return modules in in_decoder, len(modules) == layer_count, size

    best = max(filter(is_outermost, module_lists), key=preference)
    return best, module_lists[best]


class _TensorSource(NamedTuple):
    """A stored tensor from which one of the model's tensors is made.

    Attributes:
        key: The stored tensor's key.
        pattern: The pattern by which a weight converter of `transformers` takes the tensor, or None
            if the tensor is used as it is.
    """

    key: str
    pattern: str | None


class StreamedModel:
    """A model without weights, and the means to load and release them one block at a time.

    A `block` argument is the index of a transformer block. None stands for the tensors that belong
    to no single block: those outside the blocks, and those that are tied between blocks. Tied
    tensors go by the first of their names.

    Args:
        source: A model's folder, its Hub name, or a loaded model, which is not changed.
        device: The device that weights are loaded onto.
        dtype: The dtype that the model computes in.
        allow_quantized: Whether the model may be quantized. Packed weights are read in fp32.
        check: Whether to check that the stored tensors fit the config.

    Attributes:
        name: The model's name, for messages.
        config: The model's config.
        generation_config: The contents of its generation_config.json, or None if it has none.
        module: The `transformers` model. Parameters that are not loaded are on the meta device.
        blocks: The transformer blocks of `module`.
        prefix: The name of `blocks` in `module`, such as "model.layers".
        aliases: For each tensor's name, all the names of that tensor. A tied one has several.
        unused_keys: The stored tensors that `module` has no place for, such as a vision tower or a
            head that predicts several tokens. A rewritten model must keep them.
    """

    def __init__(
        self,
        source: ModelSource,
        device: torch.device,
        dtype: torch.dtype,
        *,
        allow_quantized: bool = False,
        check: bool = True,
    ) -> None:
        self.config = _streamable_config(source, allow_quantized)
        self.device = device
        self.dtype = dtype
        self._raw = open_stored_tensors(source)
        self._packed_scheme = packed_scheme(self.config)
        self._stored = self._unpacked(self._raw)
        self.name = self._raw.name
        self.generation_config = generation_config_json(source)

        with as_user_error(f"Cannot build {self.name}"):
            self.module = build_skeleton(self.config, dtype)
        self.prefix, self.blocks = find_transformer_blocks(self.module)
        # The skeleton's own tensors, which give the shapes and dtypes, and which `release` puts
        # back.
        self._placeholders: dict[str, Tensor] = self.module.state_dict(keep_vars=True)
        self.aliases = find_aliases(self._placeholders)

        self._conversion = transformers_internals.CheckpointConversion(self.module)
        self._sources = self._find_sources(self._stored)
        used_keys = {source.key for sources in self._sources.values() for source in sources}
        self.unused_keys = [
            key for key in self._stored if key not in used_keys and not _OBSOLETE_KEY.search(key)
        ]
        if check:
            self._check_checkpoint()
        self._stored_prefixes = self._find_stored_prefixes() if self.unused_keys else {}

        self._names_by_block: dict[int | None, list[str]] = defaultdict(list)
        for name in self._sources:
            self._names_by_block[self._block_of(name)].append(name)
        self._separate_experts_cache: dict[str, bool] = {}

        for submodule in self.module.modules():
            for name, buffer in submodule.named_buffers(recurse=False):
                setattr(submodule, name, buffer.to(device))

    def load(self, block: int | None) -> list[str]:
        """Read a block's tensors and put them into the model. Return their names, for `release`."""
        tensors = self.read(block)
        self.set_tensors(tensors)
        return list(tensors)

    def read(self, block: int | None) -> dict[str, Tensor]:
        """Return a block's tensors by name, on the device and in their stored dtypes."""
        sources = {name: self._sources[name] for name in self._names_by_block[block]}
        return self._assemble(self._stored, sources)

    def set_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Put these tensors into the model, cast to the dtypes that it computes in."""
        fp32_patterns = transformers_internals.fp32_parameter_patterns(self.module)
        for name, tensor in tensors.items():
            placeholder = self._placeholders[name]
            stays_fp32 = any(re.search(pattern, name) for pattern in fp32_patterns)
            cast = tensor.to(torch.float32 if stays_fp32 else placeholder.dtype).contiguous()
            if isinstance(placeholder, nn.Parameter):
                cast = nn.Parameter(cast, requires_grad=False)
            self._assign(name, cast)

    def release(self, names: Iterable[str]) -> None:
        """Take the named tensors out of the model, so that their memory can be freed."""
        for name in names:
            self._assign(name, self._placeholders[name])

    def from_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename and fuse a checkpoint's tensors, as `transformers` does when it loads them."""
        unpacked = self._unpacked(tensors)
        return self._assemble(unpacked, self._find_sources(unpacked))

    def to_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename and split the model's tensors, as `transformers` does when it saves them."""
        return self.with_stored_prefixes(self._conversion.revert(tensors))

    def with_stored_prefixes(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give the keys of a text model their place in the larger model that the source holds."""
        moved = {}
        for key, tensor in tensors.items():
            top, _, rest = key.partition(".")
            prefix = self._stored_prefixes.get(top, "")
            moved[key if key.startswith(prefix) else prefix + rest] = tensor
        return moved

    def unchanged_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Like `to_checkpoint` for what `read` returned, but packed weights stay packed."""
        if self._packed_scheme is None:
            return self.to_checkpoint(tensors)
        sources = [source for name in tensors for source in self._distinct_sources(name)]
        return self._read_raw(source.key for source in sources)

    def unused_tensors(self, *, unpack: bool = False) -> dict[str, Tensor]:
        """Return the tensors of `unused_keys`, where they are stored and as they are stored."""
        if unpack:
            return {key: self._stored[key] for key in self.unused_keys}
        return self._read_raw(self.unused_keys)

    def architecture(self) -> str:
        """Return the name of the class that a rewritten copy of the model belongs to."""
        return (saved_class(self.config) or type(self.module)).__name__

    def stores_experts_separately(self, name: str) -> bool:
        """Return whether a checkpoint holds the stacked experts `name` as a matrix for each."""
        if name not in self._separate_experts_cache:
            stored = self.to_checkpoint({name: self._placeholders[name]})
            self._separate_experts_cache[name] = all(t.dim() == 2 for t in stored.values())
        return self._separate_experts_cache[name]

    def converted_weights(self) -> list[str]:
        """Return the tensors that loading merges, splits or reshapes from a stored `.weight`."""
        return [
            name
            for name, (source, *_) in self._sources.items()
            if source.pattern and source.key.endswith(".weight")
        ]

    def stored_bytes(self, without: Container[str] = ()) -> int:
        """Return the stored size of the model's tensors, except for those named in `without`."""
        names = [name for name in self._sources if name not in without]
        keys = [source.key for name in names for source in self._distinct_sources(name)]
        keys += self.unused_keys
        return sum(self._raw[part].nbytes for key in keys for part in packed_keys(key, self._raw))

    def stored_tensors(self, block: int | None) -> Iterator[Tensor]:
        """Yield a block's tensors as a checkpoint holds them, without moving them to the device.

        Stacked experts are split if saving would split them, so that a loaded model and its folder
        yield the same tensors.
        """
        for name in self._names_by_block[block]:
            sources = self._sources[name]
            if sources[0].pattern:
                yield from (self._stored[source.key] for source in sources)
                continue
            tensor = self._stored[sources[0].key]
            if tensor.dim() == 3:
                yield from self.to_checkpoint({name: tensor}).values()
            else:
                yield tensor

    def _unpacked(self, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        scheme = self._packed_scheme
        return stored if scheme is None else UnpackedTensors(stored, scheme["num_bits"])

    def _read_raw(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return {part: self._raw[part] for key in keys for part in packed_keys(key, self._raw)}

    def _distinct_sources(self, name: str) -> list[_TensorSource]:
        """Return a tensor's sources. Several without a converter are copies of one tied tensor."""
        sources = self._sources.get(name, [])
        return sources if sources and sources[0].pattern else sources[:1]

    def _find_stored_prefixes(self) -> dict[str, str]:
        """Return what the source has in place of the first part of each key that we would write.

        In a Qwen3.5, for example, "model" stands for "model.language_model.".
        """
        prefixes: dict[str, str] = {}
        for name, (source, *_) in self._sources.items():
            if source.pattern is None and self._placeholders[name].dim() <= 2:
                key = next(iter(self._conversion.revert({name: self._placeholders[name]})))
                top, _dot, rest = key.partition(".")
                if source.key.endswith(f".{rest}") and top in source.key.split("."):
                    prefixes.setdefault(top, source.key.removesuffix(rest))
        return prefixes

    def _find_sources(self, keys: Iterable[str]) -> dict[str, list[_TensorSource]]:
        """Return, for each of the model's tensors that `keys` provide, what it is made from."""
        sources = defaultdict(list)
        for key in self._conversion.sort_keys(keys):
            name, pattern = self._conversion.rename(key, self._placeholders)
            if key in self._placeholders and name not in self._placeholders:
                # The key already was the model's name, and a renaming has spoiled it.
                name = key
                pattern = None
            if name in self._placeholders:
                sources[self.aliases[name][0]].append(_TensorSource(key, pattern))
        return dict(sources)

    def _converter_for(self, pattern: str) -> Any:
        return self._conversion.converter(pattern)

    def _assemble(
        self,
        stored: Mapping[str, Tensor],
        sources_by_name: Mapping[str, list[_TensorSource]],
    ) -> dict[str, Tensor]:
        """Make the model's tensors on the device from their sources in `stored`."""
        tensors: dict[str, Tensor] = {}
        for name, sources in sources_by_name.items():
            first = sources[0]
            if first.pattern is None:
                tensors[name] = stored[first.key].to(self.device)
                continue
            # A converter collects its inputs in itself, so each tensor needs a fresh copy of it.
            converter = copy.deepcopy(self._converter_for(first.pattern))
            for key, pattern in sources:
                converter.add_tensor(name, key, pattern, stored[key].to(self.device))
            with as_user_error(f"Cannot assemble {name} of {self.name}"):
                converted = converter.convert(name, model=self.module, config=self.module.config)
            for target, value in converted.items():
                tensors[target] = value[0] if isinstance(value, list) else value
        for name, tensor in tensors.items():
            self._check_shape(name, tensor)
        return tensors

    def _assign(self, name: str, tensor: Tensor) -> None:
        """Make `tensor` the model's tensor `name`, under all its aliases."""
        for alias in self.aliases[name]:
            module_name, _, attribute = alias.rpartition(".")
            setattr(self.module.get_submodule(module_name), attribute, tensor)

    def _block_of(self, name: str) -> int | None:
        """Return the index of the block that holds a tensor under all its aliases, or None."""
        indices = set()
        for alias in self.aliases[name]:
            match = re.match(rf"{re.escape(self.prefix)}\.(\d+)\.", alias)
            indices.add(int(match[1]) if match else None)
        return indices.pop() if len(indices) == 1 else None

    def _check_checkpoint(self) -> None:
        """Raise `UserError` if the stored tensors do not fit the config, and warn of unused ones.

        The shapes of converted tensors are checked later, when they are assembled.
        """
        provided_names = set(self._sources)
        for name, (first, *others) in self._sources.items():
            if first.pattern:
                # A converter may make several tensors, of which only the first has sources listed.
                targets = self._converter_for(first.pattern).target_patterns
                provided_names |= {name.replace(targets[0], target) for target in targets}
                continue
            self._check_shape(name, self._stored[first.key])
            for other in others:
                if not torch.equal(self._stored[other.key], self._stored[first.key]):
                    raise UserError(
                        f"The config of {self.name} ties {other.key} to {first.key}, but they "
                        "differ. Set tie_word_embeddings to false in its config.json."
                    )

        if self.module.config.model_type == self.config.model_type:
            warn_of_unused_tensors(self.name, self.unused_keys)
        parameter_names = [name for name, _ in self.module.named_parameters()]
        missing = [name for name in parameter_names if self.aliases[name][0] not in provided_names]
        check_no_missing_tensors(self.name, missing)

    def _check_shape(self, name: str, tensor: Tensor) -> None:
        expected_shape = self._placeholders[name].shape
        if tensor.shape != expected_shape:
            raise shape_mismatch_error(self.name, name, tensor.shape, expected_shape)


def _streamable_config(source: ModelSource, allow_quantized: bool) -> PreTrainedConfig:
    """Return the model's config, or raise `UserError` if the model cannot be streamed."""
    if not isinstance(source, ModelSource):
        raise UserError(
            "The model must be a folder, a Hub name or a transformers model, "
            f"not a {type(source).__name__}."
        )
    if isinstance(source, PreTrainedModel):
        config = copy.deepcopy(source.config)
        config.architectures = [type(source).__name__]
    else:
        config = load_architecture(source)
    check_activation_not_blended(config.to_dict(), "The model")
    if is_quantized(config) and not allow_quantized:
        raise UserError("The model is quantized already. Name the model that it was made from.")
    if getattr(config, "quantization_config", None) and packed_scheme(config) is None:
        raise UserError(
            "A quantized model must be a folder in the format that `sparsetrain quantize` writes: "
            "compressed-tensors' pack-quantized, with one integer scheme for the weights alone."
        )
    return config


def find_aliases(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Return, for each name, all the names under which `tensors` holds the same tensor object."""
    names_by_id = defaultdict(list)
    for name, tensor in tensors.items():
        names_by_id[id(tensor)].append(name)
    return {name: names for names in names_by_id.values() for name in names}


# The config values in a fingerprint. Stored digests depend on these lists and on their order.
_FINGERPRINT_CONFIG_KEYS = (
    "hidden_act",
    "activation_function",
    "rms_norm_eps",
    "layer_norm_epsilon",
    "layer_norm_eps",
    "num_attention_heads",
    "sliding_window",
    "num_experts_per_tok",
)
_FINGERPRINT_ROPE_KEYS = ("rope_theta", "factor")


def model_fingerprint(model: StreamedModel) -> str:
    """Return a digest that tells models apart without reading all their weights.

    Stored Hessians hold it, so its value for a model must never change. That is why it leaves out
    the tensors' names and all but a few values of the config: `transformers` renames and adds to
    them from release to release.
    """
    config = model.config.get_text_config().to_dict()
    rope = config.get("rope_parameters") or {}
    values = [config.get(key) for key in _FINGERPRINT_CONFIG_KEYS]
    values += [rope.get(key) for key in _FINGERPRINT_ROPE_KEYS]
    # 10000 and 10000.0 must give the same digest.
    values = [float(value) if isinstance(value, int) else value for value in values]

    digests_by_block = []
    for block in (None, *range(len(model.blocks))):
        tensors = model.stored_tensors(block)
        digests_by_block.append(sorted(_sample_digest(t) for t in tensors if t.numel()))
    return hashlib.sha256(json.dumps([values, digests_by_block]).encode()).hexdigest()


def _sample_digest(tensor: Tensor) -> str:
    """Return a tensor's shape and a digest of its first, middle and last row.

    The rows are rounded to bf16, so that casting a model to bf16 does not change the digest.
    """
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    sample = rows[[0, len(rows) // 2, -1]].bfloat16().cpu().contiguous()
    sample_bytes = sample.view(torch.int16).numpy().tobytes()  # NumPy has no bf16.
    return f"{tuple(tensor.shape)} {hashlib.sha256(sample_bytes).hexdigest()}"
