"""A Mixture-of-Experts block for Flax Linen. Needs the `flax` extra."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jax import Array
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jax_moe import _block, _block_call
from jax_moe._quantized import Quantized

__all__ = ["MoE"]


class MoE(nn.Module, _block.BlockOptions):
    """`jax_moe.nnx.MoE` for Linen, with the same options, call and tree of parameters.

    `kernel_init` names axes through `nn.with_partitioning` or `nn.with_logical_partitioning`.
    """

    _: dataclasses.KW_ONLY
    param_dtype: DTypeLike = jnp.float32
    kernel_init: initializers.Initializer = _block.DEFAULT_KERNEL_INIT
    bias_init: initializers.Initializer = initializers.zeros

    def __post_init__(self) -> None:
        _block.check_options(self)
        _block.settle_dtype(self, self.param_dtype)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        layer: ArrayLike | None = None,
        return_counts: bool = False,
    ) -> Any:
        initialize = _block.Initializers(
            self.kernel_init, self.bias_init, self.param_dtype, _unbox, _rebox
        )
        owners: dict[tuple[str, ...], Any] = {(): self.scope}
        params = {}
        for path, parameter in _block.parameters(self).items():
            if path[:-1] not in owners:
                owners[path[:-1]] = owners[()].push(path[0])
            owner = owners[path[:-1]]
            # `param` traces the initializer to check a shape, which costs an eager call 1 ms each.
            params[path] = nn.meta.unbox(owner.get_variable("params", path[-1]))
            if _shape(params[path]) != parameter.shape:
                params[path] = owner.param(path[-1], initialize, path, parameter)
        return _block_call.apply(
            self, traverse_util.unflatten_dict(params), x, mask, layer, return_counts
        )

    @nn.nowrap
    def quantize_params(self, params: _block.Params) -> dict[str, Any]:
        """This module's `params` collection, from that of the same module without `quantize`."""
        if not self.quantize:
            raise ValueError("quantize_params needs a module with a format; got quantize=None")
        flat = traverse_util.flatten_dict(params)
        for path, parameter in _block.parameters(self).items():
            if path not in flat:
                raise ValueError(f"params must have a plain {'.'.join(path)}; got {list(flat)}")
            box = functools.partial(_rebox, flat[path])
            flat[path] = _block.stored(path, parameter, *_unbox(flat[path]), box)
        return traverse_util.unflatten_dict(flat)


def _shape(held: Any) -> tuple[int, ...] | None:
    held = Quantized.from_dict(held) if isinstance(held, Mapping) else held
    return getattr(held, "shape", None)


def _unbox(value: Any) -> tuple[Array, _block.AxisNames | None]:
    return (value.value, value.names) if isinstance(value, nn.Partitioned) else (value, None)


def _rebox(box: Any, array: Array, names: _block.AxisNames | None) -> Any:
    return array if names is None else box.replace(value=array, names=names)
