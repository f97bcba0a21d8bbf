"""A Mixture-of-Experts block for Flax NNX. Needs the `flax` extra."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn import initializers
from jax.typing import DTypeLike

import jax_moe
from jax_moe import _arguments as arguments

__all__ = ["ExpertParams", "MoE"]

_LECUN_NORMAL = initializers.lecun_normal()


class ExpertParams(nnx.Module):
    """The parameters behind one `jax_moe.Experts`, under the same names. `MoE` has the options."""

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: jax_moe.Activation | str,
        gated: bool,
        use_bias: bool,
        transposed: bool,
        param_dtype: DTypeLike,
        kernel_init: initializers.Initializer,
        bias_init: initializers.Initializer,
        rngs: nnx.Rngs,
    ) -> None:
        def matrices(size_in: int, size_out: int) -> nnx.Param:
            def draw(key: Array) -> Array:
                # One expert at a time, so that an initializer sees an ordinary kernel's fan-in.
                matrix = kernel_init(key, (size_in, size_out), param_dtype)
                return matrix.T if transposed else matrix

            return nnx.Param(jax.vmap(draw)(jax.random.split(rngs.params(), num_experts)))

        def bias(size: int) -> nnx.Param:
            return nnx.Param(bias_init(rngs.params(), (num_experts, size), param_dtype))

        self.activation, self.transposed = activation, transposed
        self.gate_up = matrices(hidden_size, 2 * intermediate_size) if gated else None
        self.up = None if gated else matrices(hidden_size, intermediate_size)
        self.down = matrices(intermediate_size, hidden_size)
        self.gate_bias = bias(intermediate_size) if use_bias and gated else None
        self.up_bias = bias(intermediate_size) if use_bias else None
        self.down_bias = bias(hidden_size) if use_bias else None

    def __call__(self, dtype: DTypeLike) -> jax_moe.Experts:
        names = ("gate_up", "up", "down", "gate_bias", "up_bias", "down_bias")
        params = {name: getattr(self, name) for name in names}
        return jax_moe.Experts(
            **{name: p[...].astype(dtype) for name, p in params.items() if p is not None},
            activation=self.activation,
            transposed=self.transposed,
        )


class MoE(nnx.Module):
    """A router, its experts and an optional shared expert: `[..., H]` to `[..., H]`.

    Args:
      hidden_size: H.
      intermediate_size: Each expert's I.
      num_experts: E.
      top_k: Experts a token.
      activation: As in `jax_moe.Experts`.
      gated: Whether experts have `gate_up`, or `up` alone.
      use_bias: Whether the experts' projections have biases.
      transposed: Stores the experts' matrices as `[out, in]`.
      weight_on_input: As in `jax_moe.moe`.
      router_bias: Whether the router's logits have a bias.
      selection_bias: Whether there is a float32 `bias` for `jax_moe.route`.
      shared_size: The intermediate size of an expert that every token passes through; 0 for none.
      shared_gate: Whether that expert is weighted by a learned sigmoid gate.
      dtype: Of the computation and the result; by default, of the experts' parameters. Any other
        converts every expert on each call.
      param_dtype: Of the parameters.
      kernel_init: Initializes the router and each expert's `[in, out]` matrices.
      bias_init: Initializes the biases.
      rngs: Supplies the `params` stream.
      **routing: `score`, `renormalize`, `scale`, `num_groups`, `top_groups` and `group_score`,
        as in `jax_moe.route`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: jax_moe.Activation | str = "silu",
        gated: bool = True,
        use_bias: bool = False,
        transposed: bool = False,
        weight_on_input: bool = False,
        router_bias: bool = False,
        selection_bias: bool = False,
        shared_size: int = 0,
        shared_gate: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: initializers.Initializer = _LECUN_NORMAL,
        bias_init: initializers.Initializer = initializers.zeros,
        rngs: nnx.Rngs,
        **routing: Any,
    ) -> None:
        if shared_gate and not shared_size:
            raise ValueError("shared_gate needs a shared expert; got shared_size=0")
        # Refuses a bad routing option here, not at the first call.
        jax.eval_shape(
            lambda logits: jax_moe.route(logits, top_k, bias=None, **routing),
            jax.ShapeDtypeStruct((num_experts,), jnp.float32),
        )
        self.hidden_size, self.top_k, self.dtype = hidden_size, top_k, dtype
        self.routing, self.weight_on_input = tuple(routing.items()), weight_on_input

        common: dict[str, Any] = {
            "param_dtype": param_dtype,
            "kernel_init": kernel_init,
            "bias_init": bias_init,
            "rngs": rngs,
        }
        # Logits are float32: rounding them would change which experts are picked.
        scorer: Callable[..., nnx.Linear] = functools.partial(
            nnx.Linear, hidden_size, dtype=jnp.float32, **common
        )
        experts: Callable[..., ExpertParams] = functools.partial(
            ExpertParams,
            activation=activation,
            gated=gated,
            use_bias=use_bias,
            transposed=transposed,
            **common,
        )
        self.router = scorer(num_experts, use_bias=router_bias)
        self.selection_bias = (
            nnx.Param(jnp.zeros(num_experts, jnp.float32)) if selection_bias else None
        )
        self.experts = experts(num_experts, hidden_size, intermediate_size)
        self.shared_expert = experts(1, hidden_size, shared_size) if shared_size else None
        self.shared_gate = scorer(1, use_bias=False) if shared_gate else None

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        """`mask` is `[...]`; a token where it is false costs no expert's work and gives zeros."""
        x = jnp.asarray(x)
        arguments.check_shape("x", x, (*x.shape[:-1], self.hidden_size), "[..., hidden_size]")
        dtype = self.experts.down.dtype if self.dtype is None else self.dtype
        if mask is not None:
            arguments.check_shape("mask", mask, x.shape[:-1], "one value for each token of x")

        def apply(params: ExpertParams, ids: Array, weights: Array, **options: Any) -> Array:
            ids = ids if mask is None else jnp.where(mask[..., None], ids, -1)
            return jax_moe.moe(x.astype(dtype), params(dtype), ids, weights, **options)

        bias = None if self.selection_bias is None else self.selection_bias[...]
        routing = jax_moe.route(self.router(x), self.top_k, bias=bias, **dict(self.routing))
        y = apply(self.experts, *routing, weight_on_input=self.weight_on_input)
        if self.shared_expert is None:
            return y
        ids = jnp.zeros((*x.shape[:-1], 1), jnp.int32)
        gate = self.shared_gate
        weights = jnp.ones(ids.shape) if gate is None else jax.nn.sigmoid(gate(x))
        return y + apply(self.shared_expert, ids, weights)
