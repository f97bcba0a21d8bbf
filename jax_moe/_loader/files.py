"""A checkpoint's safetensors files, in a folder or on the Hugging Face Hub."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open

from jax_moe._loader.config import Config, read_json

_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "BF16": jnp.bfloat16,
    "F16": jnp.float16,
    "F32": jnp.float32,
    "U8": jnp.uint8,
}


def _offsets_in(path: Path) -> dict[str, int]:
    """Where each tensor starts: after the header's 8-byte length, and the header."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


class Checkpoint(contextlib.ExitStack):
    """Downloads and opens a shard only when its tensors are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        super().__init__()
        self.name, self._readers = os.fspath(name), dict[str, Any]()
        self._folder, self._offsets = Path(name).expanduser(), dict[Path, dict[str, int]]()
        is_path = not isinstance(name, str) or name.startswith(("/", ".", "~"))
        self._is_local = is_path or self._folder.exists()
        if not self._is_local:
            self._folder = Path(hf_hub_download(self.name, _CONFIG, revision=revision)).parent
        elif revision is not None:
            raise ValueError(f"revision is for a model's name; got the folder {self.name}")
        elif not self._folder.is_dir():
            raise FileNotFoundError(f"checkpoint must be a folder or a model's name; got {name}")
        self.config = Config(self._find(_CONFIG))

    @functools.cached_property
    def shard_of(self) -> dict[str, str]:
        """Each tensor's file. As in transformers, a single file comes before an index."""
        index, is_single = self._folder / _INDEX, (self._folder / _SINGLE).exists()
        if not is_single:
            with contextlib.suppress(EntryNotFoundError):
                self._download(_INDEX)
        if is_single or not index.exists():
            self._open(_SINGLE)
            return dict.fromkeys(self._readers[_SINGLE].keys(), _SINGLE)
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ValueError(f"{index} has no weight_map")
        for tensor, shard in shards.items():
            if not isinstance(shard, str) or os.path.basename(shard) != shard:
                raise ValueError(f"{index} must put {tensor} in a file beside it; got {shard!r}")
        return shards

    def open(self, tensors: Iterable[str]) -> None:
        """Comes before any other use of these tensors."""
        for shard in sorted({self.shard_of[tensor] for tensor in tensors} - self._readers.keys()):
            self._open(shard)

    def shape(self, tensor: str) -> tuple[int, ...]:
        return tuple(self._header(tensor).get_shape())

    def check_dtype(self, tensor: str, allowed: Sequence[str]) -> None:
        if (name := self._header(tensor).get_dtype()) not in allowed:
            raise ValueError(
                f"{tensor} in {self.name} is {name}; its config needs {' or '.join(allowed)}"
            )

    def dtype(self, tensor: str) -> np.dtype:
        return np.dtype(_DTYPES[self._header(tensor).get_dtype()])

    def read(self, tensor: str, index: int | None) -> np.ndarray:
        """The tensor, or one slice along its first axis."""
        shard = self.shard_of[tensor]
        if self._header(tensor).get_dtype() == "F8_E4M3":
            return self._read_float8(tensor, index)
        with self._errors_of(shard):
            if index is None:
                return self._readers[shard].get_tensor(tensor)
            # `pread` would read all the slices. Mapped pages stay resident, so the map is brief.
            with safe_open(self._folder / shard, "np") as mapped:
                return mapped.get_slice(tensor)[index]

    def _read_float8(self, tensor: str, index: int | None) -> np.ndarray:
        """safetensors has checked the file, but cannot give this dtype to NumPy."""
        path, shape = self._folder / self.shard_of[tensor], self.shape(tensor)[index is not None :]
        if path not in self._offsets:
            self._offsets[path] = _offsets_in(path)
        size = math.prod(shape)
        start = self._offsets[path][tensor] + (index or 0) * size
        return (
            np.fromfile(path, np.uint8, size, offset=start).view(jnp.float8_e4m3fn).reshape(shape)
        )

    def _header(self, tensor: str) -> Any:
        with self._errors_of(self.shard_of[tensor]):
            return self._readers[self.shard_of[tensor]].get_slice(tensor)

    def _open(self, shard: str) -> None:
        self._download(shard)
        with self._errors_of(shard):
            reader = safe_open(self._find(shard), "np", backend="pread")
            self._readers[shard] = self.enter_context(reader)

    def _download(self, file: str) -> None:
        if not self._is_local:
            # The folder is named after the config's commit, which every file must be from.
            hf_hub_download(self.name, file, revision=self._folder.name)

    def _find(self, file: str) -> Path:
        if not (self._folder / file).is_file():
            other = f" or {_INDEX}; only safetensors are read" if file == _SINGLE else ""
            raise FileNotFoundError(f"{self.name} has no {file}{other}")
        return self._folder / file

    @contextlib.contextmanager
    def _errors_of(self, shard: str) -> Iterator[None]:
        try:
            yield
        except SafetensorError as error:
            raise ValueError(f"{self._folder / shard} is truncated or damaged: {error}") from error
