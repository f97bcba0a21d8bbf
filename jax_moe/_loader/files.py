"""A checkpoint's safetensors files, in a folder or on the Hugging Face Hub."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open

from jax_moe._loader.config import Config, read_json

_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}


class Checkpoint(contextlib.ExitStack):
    """Downloads and opens a shard only when its tensors are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        super().__init__()
        self.name, self._readers = os.fspath(name), dict[str, Any]()
        self._folder = Path(name).expanduser()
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

    def dtype(self, tensor: str) -> np.dtype:
        name = self._header(tensor).get_dtype()
        if name not in _DTYPES:
            raise ValueError(
                f"{tensor} in {self.name} is {name}. Only {', '.join(_DTYPES)} can be loaded, and"
                " no quantized weights"
            )
        return np.dtype(_DTYPES[name])

    def read(self, tensor: str, index: int | None) -> np.ndarray:
        """The tensor, or one slice along its first axis."""
        shard = self.shard_of[tensor]
        with self._errors_of(shard):
            if index is None:
                return self._readers[shard].get_tensor(tensor)
            # `pread` would read all the slices. Mapped pages stay resident, so the map is brief.
            with safe_open(self._folder / shard, "np") as mapped:
                return mapped.get_slice(tensor)[index]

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
