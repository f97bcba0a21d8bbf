"""A Mixture-of-Experts block for Flax NNX. Needs the `flax` extra."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax import Array
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jax_moe import _block, _block_call
from jax_moe._experts import Experts
from jax_moe._offload import Offloaded, offload
from jax_moe._quantize import dequantize
from jax_moe._quantized import Block, Quantized, block_of, map_quantized

__all__ = ["ExpertParams", "MoE", "Params"]


class Params(nnx.Module):
    """One part of a block, whose parameters are its attributes."""

    def __init__(self, params: dict[str, Any]) -> None:
        for name, param in params.items():
            setattr(self, name, Params(param) if isinstance(param, dict) else param)


class ExpertParams(Params):
    """The parameters behind one `jax_moe.Experts`, under the names of its fields."""

    def __init__(self, params: dict[str, Any], options: _block.BlockOptions) -> None:
        super().__init__(params)
        self.options = options

    def __call__(self, dtype: DTypeLike | None = None) -> Experts:
        """The arrays themselves, unless `dtype` asks for a conversion."""
        experts = _block_call.experts_of(self.options, _arrays(self), dtype)
        return experts if dtype is None else map_quantized(lambda q: dequantize(q, dtype), experts)


class MoE(nnx.Module):
    """A router, its experts and an optional shared expert: `[..., H]` to `[..., H]`.

    Args:
      hidden_size: H.
      intermediate_size: Each expert's I.
      num_experts: E.
      top_k: Experts a token.
      param_dtype: Of the parameters.
      kernel_init: Initializes the router and each expert's `[in, out]` matrices. With
        `nnx.with_partitioning` it names the axes `[E, H, I]`, for every parameter that has them.
      bias_init: Initializes the biases.
      rngs: Supplies the `params` stream.
      **options: The other fields of `BlockOptions`, which docs/flax.md lists.
    """

    router: Any
    experts: Any
    shared_expert: Any

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: initializers.Initializer = _block.DEFAULT_KERNEL_INIT,
        bias_init: initializers.Initializer = initializers.zeros,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        sizes = hidden_size, intermediate_size, num_experts, top_k
        self.options = _block.BlockOptions(*sizes, **options)
        _block.check_options(self.options)
        _block.settle_dtype(self.options, param_dtype)
        initialize = _block.Initializers(kernel_init, bias_init, param_dtype, _unbox, _rebox)
        params = {
            path: _as_params(initialize(rngs.params(), path, parameter))
            for path, parameter in _block.parameters(self.options).items()
        }
        for name, part in traverse_util.unflatten_dict(params).items():
            if isinstance(part, dict):
                part = ExpertParams(part, self.options) if "down" in part else Params(part)
            setattr(self, name, part)

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        layer: ArrayLike | None = None,
        return_counts: bool = False,
    ) -> Any:
        """The block's output for the tokens `x`, which are `[..., H]`.

        Args:
          x: Of any floating-point dtype.
          mask: `[...]`. A token where it is false costs no expert's work and gives zeros.
          layer: For parameters with a leading layer axis, the one to read in place. May be traced.
          return_counts: Whether to return the pair of the output and each expert's number of
            unmasked tokens, int32 `[E]`.
        """
        return _block_call.apply(self.options, _arrays(self), x, mask, layer, return_counts)

    def quantize(
        self,
        format: str,
        *,
        block: Block | None = None,
        shared: bool = True,
        activations: bool = False,
    ) -> None:
        """Replaces the experts' matrices by `jax_moe.quantize`'s, in place.

        The block becomes one made with the options `quantize`, `quantize_block`,
        `quantize_shared` and `quantize_activations`.
        """
        if self.options.quantize:
            raise ValueError(f"the block is already quantized, as {self.options.quantize}")
        if hasattr(self, "offloaded"):
            raise ValueError("the block is offloaded; quantize it before that")
        block_of(format, block)
        options = dataclasses.replace(
            self.options,
            quantize=format,
            quantize_block=block,
            quantize_shared=shared,
            quantize_activations=activations,
        )
        _block.check_options(options)
        _block.settle_dtype(options, self.experts.down.dtype)

        def like(param: Any, array: Array, names: _block.AxisNames | None) -> nnx.Param:
            return param.replace(array, **({"out_sharding": names} if names else {}))

        parts = {}
        for path, parameter in _block.parameters(options).items():
            if parameter.layout:
                param: Any = functools.reduce(getattr, path, self)
                names, box = (
                    param.get_metadata("out_sharding", None),
                    functools.partial(like, param),
                )
                parts[path] = Params(_block.stored(path, parameter, param[...], names, box))
        for (name, matrix), params in parts.items():
            setattr(getattr(self, name), matrix, params)
        self.options = self.experts.options = options
        if options.shared_size:
            self.shared_expert.options = options

    def offload(self, *, on_gpu: Any = (), device: Any = None) -> None:
        """Applies `jax_moe.offload` to the routed experts, in place, as often as needed.

        The parameters keep their paths. The GPU's copies are `nnx.Cache` variables. Call the block
        under `jax.jit`: by default `nnx.jit` copies every parameter on each call.
        """
        experts = self.experts()
        dtype = self.options.dtype
        if not self.options.quantize and dtype is not None and dtype != experts.down.dtype:
            raise ValueError(
                f"offloaded experts cannot be converted on each call: param_dtype must be"
                f" {jnp.dtype(dtype)}, as dtype is; got {experts.down.dtype}"
            )
        given = Offloaded(experts) if hasattr(self, "offloaded") else experts
        result = offload(given, on_gpu=on_gpu, device=device)
        for path, array in traverse_util.flatten_dict(_by_name(result.host)).items():
            functools.reduce(getattr, path, self.experts).set_value(array)
        copies = {"hot": _by_name(result.hot), "hot_index": result.hot_index} if result.hot else {}
        self.offloaded = Params(jax.tree.map(nnx.Cache, copies))


def _by_name(experts: Experts) -> dict[str, Any]:
    """The inverse of `_block_call.experts_of`."""
    arrays = {name: value for name, value in vars(experts).items() if hasattr(value, "shape")}
    return map_quantized(Quantized.to_dict, arrays)


def _as_params(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: nnx.Param(array) for name, array in value.items()}
    return nnx.Param(value)


def _arrays(module: nnx.Module) -> dict[str, Any]:
    return {
        name: _arrays(value) if isinstance(value, Params) else value[...]
        for name, value in vars(module).items()
        if isinstance(value, Params | nnx.Param | nnx.Cache)
    }


def _unbox(value: Any) -> tuple[Array, _block.AxisNames | None]:
    if isinstance(value, nnx.VariableMetadata):
        return value.raw_value, value.metadata.get("out_sharding", (None,) * 3)
    return value, None


def _rebox(box: Any, array: Array, names: _block.AxisNames) -> Any:
    named = {"out_sharding": names} if "out_sharding" in box.metadata else {}
    return dataclasses.replace(box, raw_value=array, metadata=box.metadata | named)
