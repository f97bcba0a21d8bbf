"""What the NNX and Linen blocks share: their options and their parameters."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from jax.typing import DTypeLike

from jax_moe import _arguments as arguments
from jax_moe._experts import Activation
from jax_moe._operands import RoutingRule
from jax_moe._quantize import quantize_named
from jax_moe._quantized import Block, Layout, block_of
from jax_moe._routing import check_rule, static_rule

DEFAULT_KERNEL_INIT = initializers.lecun_normal()
# Arrays by parameter name, in dictionaries by part.
Params = Mapping[str, Any]
AxisNames = tuple[Any, ...]


class Parameter(NamedTuple):
    """One array, which stacks a matrix or a vector for each layer and expert.

    Attributes:
      stack: The leading axes.
      member: `(in, out)` or `(out,)`.
      axes: Each axis of the array as stored: "E", "H", "I", or "." for one that is never sharded.
      transposed: Whether matrices are stored as `[out, in]`.
      layout: If they are quantized. The parameter is then a dictionary, `Quantized.to_dict`'s.
    """

    stack: tuple[int, ...]
    member: tuple[int, ...]
    axes: str
    transposed: bool = False
    layout: Layout | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack + self.member[:: -1 if self.transposed else 1]


@dataclasses.dataclass(unsafe_hash=True)
class BlockOptions:
    """A block's form.

    Attributes:
      hidden_size: H.
      intermediate_size: Each expert's I.
      num_experts: E.
      top_k: Experts a token.
      activation: As in `jax_moe.Experts`.
      gated: Whether experts have a gate, or `up` alone.
      fused: Whether gate and up are the one parameter `gate_up`. Sharding I is cheaper without.
      use_bias: Whether the experts' projections have biases.
      transposed: Stores the experts' matrices as `[out, in]`.
      weight_on_input: As in `jax_moe.moe`.
      score, renormalize, scale, num_groups, top_groups, group_score: As in `jax_moe.route`.
      router_bias: Whether the router's logits have a bias.
      selection_bias: Whether there is a float32 `bias` for `jax_moe.route`.
      shared_size: The intermediate size of an expert that every token passes through; 0 for none.
      shared_gate: Whether that expert is weighted by a learned sigmoid gate.
      latent_size: Projects tokens to this size for the routed experts, and back; 0 for none.
      num_layers: Gives every parameter a leading layer axis, from which `layer=` picks.
      dtype: Of the computation and the result; by default, of the experts' parameters. Any other
        converts every expert on each call. For quantized experts the default is `param_dtype`.
      quantize, quantize_block: The `format` and `block` of `jax_moe.quantize`, for the experts.
      quantize_shared: Whether they apply to the shared expert too.
      quantize_activations: As in `jax_moe.Experts`.
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    _: dataclasses.KW_ONLY
    activation: Activation | str = "silu"
    gated: bool = True
    fused: bool = True
    use_bias: bool = False
    transposed: bool = False
    weight_on_input: bool = False
    score: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"
    router_bias: bool = False
    selection_bias: bool = False
    shared_size: int = 0
    shared_gate: bool = False
    latent_size: int = 0
    num_layers: int | None = None
    dtype: DTypeLike | None = None
    quantize: str | None = None
    quantize_block: Block | None = None
    quantize_shared: bool = True
    quantize_activations: bool = False


def check_options(options: BlockOptions) -> None:
    """Refuses a bad option when the block is made, not at its first call."""
    for field in dataclasses.fields(BlockOptions):
        value = getattr(options, field.name)
        if field.type is bool:
            arguments.static_bool(field.name, value)
        elif field.type in (int, int | None) and value != field.default:
            arguments.static_count(field.name, value)
    if options.shared_gate and not options.shared_size:
        raise ValueError("shared_gate needs a shared expert; got shared_size=0")
    if options.quantize is not None or options.quantize_block is not None:
        _layout(options)
    if not isinstance(options.activation, Activation):
        Activation(options.activation)
    check_rule(static_rule(routing_rule(options)), options.num_experts)


def routing_rule(options: BlockOptions) -> RoutingRule:
    return RoutingRule(*(getattr(options, name) for name in RoutingRule._fields))


def _layout(options: BlockOptions) -> Layout:
    block = block_of(options.quantize, options.quantize_block, ("quantize", "quantize_block"))
    return Layout(str(options.quantize), block, options.transposed)


def settle_dtype(options: BlockOptions, param_dtype: DTypeLike) -> None:
    """Quantized experts have no dtype for the computation to follow."""
    if options.quantize and options.dtype is None:
        options.dtype = param_dtype


def parameters(options: BlockOptions) -> dict[tuple[str, ...], Parameter]:
    """The block's parameters, by their paths."""
    layers = () if options.num_layers is None else (options.num_layers,)
    hidden, latent, count = options.hidden_size, options.latent_size, options.num_experts

    def dense(*member: int) -> Parameter:
        return Parameter(layers, member, "." * len(layers + member))

    def experts(part: str, count: int, outer: int, inner: int, axis: str) -> dict[Any, Parameter]:
        def stacked(axes: str, *member: int) -> Parameter:
            axes = "." * len(layers) + axis + axes[:: -1 if options.transposed else 1]
            is_quantized = options.quantize and (part == "experts" or options.quantize_shared)
            layout = _layout(options).fitted(*member[::-1]) if is_quantized and member[1:] else None
            return Parameter((*layers, count), member, axes, options.transposed, layout)

        inward = ("gate", "up") if options.gated else ("up",)
        if options.gated and options.fused:
            arrays = {"gate_up": stacked("HI", outer, 2 * inner)}
        else:
            arrays = dict.fromkeys(inward, stacked("HI", outer, inner))
        arrays["down"] = stacked("IH", inner, outer)
        if options.use_bias:
            arrays |= {f"{name}_bias": stacked("I", inner) for name in inward}
            arrays["down_bias"] = stacked("H", outer)
        return {(part, name): array for name, array in arrays.items()}

    found: dict[tuple[str, ...], Parameter] = {("router", "kernel"): dense(hidden, count)}
    if options.router_bias:
        found["router", "bias"] = dense(count)
    if options.selection_bias:
        found["selection_bias",] = dense(count)
    found |= experts("experts", count, latent or hidden, options.intermediate_size, "E")
    if options.shared_size:
        found |= experts("shared_expert", 1, hidden, options.shared_size, ".")
    if options.shared_gate:
        found["shared_gate", "kernel"] = dense(hidden, 1)
    if latent:
        found["to_latent", "kernel"] = dense(hidden, latent)
        found["from_latent", "kernel"] = dense(latent, hidden)
    return found


def stored(
    path: tuple[str, ...],
    parameter: Parameter,
    array: Array,
    names: AxisNames | None,
    box: Callable[[Array, Any], Any],
) -> Any:
    """Plain weights as the block holds them. `box` attaches axis names, or None, to an array."""
    layout = parameter.layout
    if layout is None:
        return box(array, names)
    q = quantize_named(".".join(path), array, layout.format, layout.block, layout.transposed)
    axes = [None] * 3 if names is None else layout.stored_axes(names, None)
    return {key: box(a, own) for (key, a), own in zip(q.to_dict().items(), axes, strict=True)}


class Initializers(NamedTuple):
    """A block's initializers, and how their kind of Flax attaches axis names to an array.

    Attributes:
      unbox: Gives an initializer's result as its array, and its axis names or None.
      rebox: `(box, array, names)` to a box like that one.
    """

    kernel_init: initializers.Initializer
    bias_init: initializers.Initializer
    param_dtype: DTypeLike
    unbox: Callable[[Any], tuple[Array, AxisNames | None]]
    rebox: Callable[[Any, Array, AxisNames], Any]

    def __call__(self, key: Array, path: tuple[str, ...], parameter: Parameter) -> Any:
        """The parameter's first value, in a box if `kernel_init` names axes."""
        if path == ("selection_bias",):
            array = jnp.zeros(parameter.shape, jnp.float32)
        else:
            # One member at a time, so that an initializer sees an ordinary kernel's fan-in.
            keys = jax.random.split(key, math.prod(parameter.stack))
            array = jax.vmap(lambda key: self._draw(key, parameter))(keys).reshape(parameter.shape)
        box = self.kernel_init(key, (1, 1), self.param_dtype)
        names = self.unbox(box)[1]
        if names is None:
            return stored(path, parameter, array, None, lambda array, _: array)
        if len(names) != 3:
            raise ValueError(f"kernel_init must name the three axes [E, H, I]; got {names}")
        if path == ("experts", "gate_up") and names[2] is not None:
            warnings.warn(
                "Sharding gate_up along I costs two more exchanges a layer. Pass fused=False.",
                stacklevel=1,
            )
        named = dict(zip("EHI", names, strict=True))
        names = tuple(map(named.get, parameter.axes))
        return stored(path, parameter, array, names, functools.partial(self.rebox, box))

    def _draw(self, key: Array, parameter: Parameter) -> Array:
        is_bias = len(parameter.member) == 1
        initializer = self.bias_init if is_bias else self.kernel_init
        array, names = self.unbox(initializer(key, parameter.member, self.param_dtype))
        if is_bias and names is not None:
            raise ValueError(f"bias_init must name no axes: kernel_init's serve; got {names}")
        return array.T if parameter.transposed else array
