"""A checkpoint's config.json, and typed readers of its settings."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_moe import _arguments as arguments
from jax_moe._experts import Activation

# By transformers' names.
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu", "gelu_python"), Activation("gelu")),
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"),
        Activation("gelu_tanh"),
    ),
    "quick_gelu": Activation("silu", alpha=1.702),
    "relu": Activation("relu"),
    "relu2": Activation("relu2"),
    "linear": Activation("identity"),
}
_REQUIRED: Any = object()


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must hold a JSON object; got {type(fields).__name__}")
    return fields


class Config:
    """The language model's settings, which a multimodal checkpoint nests in `text_config`."""

    def __init__(self, path: Path) -> None:
        self.path, self._outer = path, read_json(path)
        inner = self._outer.get("text_config")
        self.fields = inner if isinstance(inner, dict) else self._outer

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self.fields and default is _REQUIRED:
            raise ValueError(f"{self.path} has no {key}")
        return self.fields.get(key, default)

    def name(self, key: str) -> str:
        return f"{key} in {self.path}"

    @property
    def quantization(self) -> Any:
        """The settings, under any of the keys that tools use; None if there are none."""
        keys = ("quantization_config", "compression_config", "quantization")
        found = (own.get(key) for key in keys for own in (self._outer, self.fields))
        return next(filter(None, found), None)


Reader = Callable[[Config], Any]


def count(*keys: str, default: Any = _REQUIRED) -> Reader:
    """A positive integer, under any of several names for the same setting."""

    def read(config: Config) -> int:
        given = [key for key in keys if key in config.fields] or [" or ".join(keys)]
        values = {k: arguments.static_count(config.name(k), config.get(k, default)) for k in given}
        if len(set(values.values())) > 1:
            raise ValueError(f"{config.path} contradicts itself: {values}")
        return values[given[0]]

    return read


def count_or_zero(key: str, default: Any = _REQUIRED) -> Reader:
    """Null is zero."""
    positive = count(key, default=default)
    return lambda config: 0 if config.get(key, default) in (None, 0) else positive(config)


def flag(key: str, default: bool) -> Reader:
    """Null is false, whatever the default, as in transformers."""

    def read(config: Config) -> bool:
        value = config.get(key, default)
        return value is not None and arguments.static_bool(config.name(key), value)

    return read


def number(key: str, default: float) -> Reader:
    return lambda config: arguments.static_float(config.name(key), config.get(key, default))


def choice(key: str, default: Any, meanings: dict[str, Any]) -> Reader:
    def read(config: Config) -> Any:
        value = config.get(key, default)
        arguments.check_choice(config.name(key), value, list(meanings))
        return meanings[value]

    return read


def activation(key: str, default: str) -> Reader:
    return choice(key, default, _ACTIVATIONS)
