"""A model folder that is written a block at a time, under a temporary name that an interrupted job finds again."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from sparsetrain.common.errors import UserError
from sparsetrain.common.files import remove, remove_partial, write_json
from sparsetrain.common.tensor_files import save_tensors
from sparsetrain.common.versions import read_stamped, stamp
from sparsetrain.models.failures import explaining
from sparsetrain.models.save import save_tokenizer
from sparsetrain.models.streamed import StreamedModel

_FORMAT, _VERSION, _PURPOSE = "unfinished-model", 1, "purpose.json"

log = logging.getLogger(__name__)


class Shards:
    """A file for each block, and a last one for the other tensors. Each carries a note from its writer."""

    def __init__(self, out: Path, blocks: int) -> None:
        self._out, self._blocks = out, blocks
        self.folder = out.with_name(f".{out.name}.unfinished")

    def _path(self, block: int | None) -> Path:
        return (
            self.folder
            / f"model-{(self._blocks if block is None else block) + 1:05}-of-{self._blocks + 1:05}.safetensors"
        )

    def _check_purpose(self, purpose: dict[str, Any]) -> None:
        advice = f"Repeat its command, or delete {self.folder} to start anew."
        try:
            earlier = read_stamped(self.folder / _PURPOSE, _FORMAT, _VERSION)
        except (UserError, OSError) as error:
            raise UserError(
                f"An unfinished job cannot be continued: {error} Delete {self.folder}."
            ) from error
        for key, value in purpose.items():
            if earlier.get(key) != value:
                raise UserError(
                    f"An unfinished job for {self._out} has {key} {earlier.get(key)}, not {value}. {advice}"
                )

    @contextlib.contextmanager
    def claim(self, purpose: dict[str, Any]) -> Iterator[None]:
        """Blocks that an earlier job finished must have had the same `purpose`, which is plain JSON."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder.with_suffix(".lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another process is writing {self._out}.") from None
        try:
            if self.written_bytes():
                self._check_purpose(purpose)
            write_json(self.folder / _PURPOSE, stamp(_FORMAT, _VERSION) | purpose)
            remove_partial(self.folder)
            yield
        except KeyboardInterrupt:
            if done := sum(map(self.has, range(self._blocks))):
                log.info(
                    "Kept %d of %d blocks in %s. Repeat the command to go on.",
                    done,
                    self._blocks,
                    self.folder,
                )
            raise
        finally:
            if self.folder.exists() and not self.written_bytes():
                remove(self.folder)
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    def has(self, block: int) -> bool:
        return self._path(block).exists()

    def written_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))

    def write(self, block: int | None, tensors: Mapping[str, Tensor], note: Any = None) -> None:
        save_tensors(self._path(block), tensors, note)

    def read(self, block: int) -> tuple[dict[str, Tensor], Any]:
        path = self._path(block)
        with (
            explaining(f"{path} is damaged. Delete it, and it is made anew"),
            safe_open(path, "pt") as file,
        ):
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, json.loads(
                file.metadata()["sparsetrain"]
            )

    def finish(
        self,
        model: StreamedModel,
        tokenizer: PreTrainedTokenizerFast | None,
        config: PreTrainedConfig,
    ) -> None:
        places: dict[str, str] = {}
        for path in map(self._path, (*range(self._blocks), None)):
            with safe_open(path, "pt") as file:
                places |= dict.fromkeys(file.keys(), path.name)
        index = {"metadata": {"total_size": self.written_bytes()}, "weight_map": places}
        write_json(self.folder / "model.safetensors.index.json", index)
        config.save_pretrained(self.folder)
        if model.generation_config is not None:
            (self.folder / "generation_config.json").write_bytes(model.generation_config)
        if tokenizer is not None:
            save_tokenizer(tokenizer, self.folder, self._out)
        self.folder.replace(self._out)
        (self._out / _PURPOSE).unlink()
