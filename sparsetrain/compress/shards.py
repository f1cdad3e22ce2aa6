"""Write a model folder one transformer block at a time, so that an interrupted job can continue.

Until the model is whole, its folder lies beside the destination NAME as `.NAME.unfinished`. There,
`purpose.json` holds the settings that the shards were made with.
"""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import remove, remove_partial, sole_writer, write_json
from sparsetrain.common.tensor_files import save_tensors
from sparsetrain.common.versions import format_header, read_versioned_json
from sparsetrain.models.files import as_user_error
from sparsetrain.models.save import save_tokenizer_and_side_files
from sparsetrain.models.side_files import SideFiles

_FORMAT = "unfinished-model"
_VERSION = 1
_SETTINGS_FILE = "purpose.json"
_SETTINGS_IF_ABSENT = {"match_original": False}  # The first release did not store these.

log = logging.getLogger(__name__)


class ShardWriter:
    """Writes a safetensors shard for each transformer block, and a last one for all other tensors.

    Where a method takes a `block`, None stands for that last shard.
    """

    def __init__(self, out: Path, block_count: int) -> None:
        self._out = out
        self._block_count = block_count
        self._folder = out.with_name(f".{out.name}.unfinished")

    @contextlib.contextmanager
    def claim(self, settings: dict[str, Any]) -> Iterator[None]:
        """Lock the unfinished folder for this job, and remove it on exit if it holds no shard.

        Shards that an earlier job left must have been made with the same `settings` (plain JSON).
        """
        with sole_writer(self._out):
            try:
                if self.written_bytes():
                    self._check_same_settings(settings)
                write_json(
                    self._folder / _SETTINGS_FILE, format_header(_FORMAT, _VERSION) | settings
                )
                remove_partial(self._folder)
                yield
            except KeyboardInterrupt:
                if done := self.count_written_blocks():
                    log.info(
                        "Kept %d of %d blocks in %s. Repeat the command to continue.",
                        done,
                        self._block_count,
                        self._folder,
                    )
                raise
            finally:
                if self._folder.exists() and not self.written_bytes():
                    remove(self._folder)

    def stored_settings(self) -> dict[str, Any]:
        """Return the settings of an interrupted job. `claim` is what refuses unreadable ones."""
        with contextlib.suppress(UserError):
            return self._read_settings()
        return {}

    def has_block(self, block: int) -> bool:
        return self._shard_path(block).exists()

    def count_written_blocks(self) -> int:
        return sum(map(self.has_block, range(self._block_count)))

    def written_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._folder.glob("*.safetensors"))

    def write(self, block: int | None, tensors: Mapping[str, Tensor], metadata: Any = None) -> None:
        """Write a shard whole or not at all. `metadata` goes into its header as JSON."""
        save_tensors(self._shard_path(block), tensors, metadata)

    def read(self, block: int) -> tuple[dict[str, Tensor], Any]:
        """Return the tensors, on the CPU, and the metadata that `write` was given."""
        path = self._shard_path(block)
        with (
            as_user_error(f"{path} is damaged. Delete it, and it is computed again"),
            safe_open(path, "pt") as file,
        ):
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            return tensors, json.loads(file.metadata()["sparsetrain"])

    def finish(
        self,
        config: PreTrainedConfig,
        generation_config: bytes | None,
        tokenizer: PreTrainedTokenizerFast | None,
        side_files: SideFiles,
    ) -> None:
        """Add the shards' index and the model's other files, and give the folder its final name."""
        weight_map: dict[str, str] = {}
        for block in (*range(self._block_count), None):
            path = self._shard_path(block)
            with safe_open(path, "pt") as file:
                weight_map |= dict.fromkeys(file.keys(), path.name)
        index = {"metadata": {"total_size": self.written_bytes()}, "weight_map": weight_map}
        write_json(self._folder / "model.safetensors.index.json", index)

        config.save_pretrained(self._folder)
        if generation_config is not None:
            (self._folder / "generation_config.json").write_bytes(generation_config)
        side_files = {name: path for name, path in side_files.items() if name != _SETTINGS_FILE}
        save_tokenizer_and_side_files(tokenizer, side_files, self._folder, self._out)

        # The settings go only after the rename, so that a job that dies here can still continue.
        self._folder.replace(self._out)
        (self._out / _SETTINGS_FILE).unlink()

    def _shard_path(self, block: int | None) -> Path:
        shard_count = self._block_count + 1
        number = shard_count if block is None else block + 1
        return self._folder / f"model-{number:05}-of-{shard_count:05}.safetensors"

    def _read_settings(self) -> dict[str, Any]:
        stored = read_versioned_json(self._folder / _SETTINGS_FILE, _FORMAT, _VERSION)
        return _SETTINGS_IF_ABSENT | stored

    def _check_same_settings(self, settings: dict[str, Any]) -> None:
        try:
            earlier = self._read_settings()
        except (UserError, OSError) as error:
            raise UserError(
                f"An unfinished job cannot be continued: {error} Delete {self._folder}."
            ) from error
        for key, value in settings.items():
            if earlier.get(key) != value:
                raise UserError(
                    f"An unfinished job for {self._out} has {key} {earlier.get(key)}, not {value}. "
                    f"Repeat its command, or delete {self._folder} to start again."
                )
