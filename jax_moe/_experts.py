"""A layer's expert weights and their activation."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jax_moe import _arguments as arguments
from jax_moe import _native
from jax_moe._quantize import quantize_named
from jax_moe._quantized import Block, check_operand, is_quantized

# In the order of `ActivationKind` in common/problem.h.
ACTIVATION_KINDS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "identity")
MATRICES = {"down": ("I", "H"), "gate": ("H", "I"), "up": ("H", "I"), "gate_up": ("H", "2I")}


@dataclasses.dataclass(frozen=True)
class Activation:
    """`kind(min(gate, limit)) * (clip(up, -limit, limit) + up_offset)`.

    An ungated expert computes `kind(clip(up, -limit, limit))`.

    Attributes:
      kind: "silu", "gelu", "gelu_tanh", "relu", "relu2" or "identity".
      alpha: For "silu" only, which is `x * sigmoid(alpha * x)`.
      limit: A positive bound, or None.
      up_offset: For gated experts only.
    """

    kind: str
    _: dataclasses.KW_ONLY
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        arguments.check_choice("activation kind", self.kind, ACTIVATION_KINDS)
        arguments.static_float("up_offset", self.up_offset)
        if arguments.static_float("alpha", self.alpha) != 1 and self.kind != "silu":
            raise ValueError(f"alpha must be 1 for {self.kind}: it scales silu; got {self.alpha}")
        if self.limit is not None and arguments.static_float("limit", self.limit) <= 0:
            raise ValueError(f"limit must be positive or None; got {self.limit}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """The weights of E experts, as a pytree of arrays. A matrix may be `Quantized`.

    Give `gate` and `up`, or `gate_up`, or `up` alone for ungated experts. For `moe(layer=...)`
    every array has a leading layer axis as well.

    Attributes:
      gate: `[E, H, I]`.
      up: `[E, H, I]`.
      gate_up: `[E, H, 2 * I]`, the gate's columns first.
      down: `[E, I, H]`.
      gate_bias: `[E, I]`. A bias is bfloat16, float16 or float32, whatever the matrices are.
      up_bias: `[E, I]`.
      down_bias: `[E, H]`.
      activation: An `Activation`, or its kind.
      transposed: Whether each matrix is `[out, in]`, as in PyTorch.
      quantize_activations: Lets kernels round the inputs of `Quantized` matrices to 8 bits where
        that is faster. The inputs of plain matrices are never rounded.
    """

    # Leaves may be specs, axes or shapes as well as arrays, so `moe` is what checks them.
    gate: Any = None
    up: Any = None
    gate_up: Any = None
    down: Any
    gate_bias: Any = None
    up_bias: Any = None
    down_bias: Any = None
    activation: Activation | str = dataclasses.field(default="silu", metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})
    quantize_activations: bool = dataclasses.field(default=False, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "activation", activation_of(self))
        arguments.static_bool("transposed", self.transposed)
        arguments.static_bool("quantize_activations", self.quantize_activations)

    @property
    def gated(self) -> bool:
        return self.gate is not None or self.gate_up is not None

    def quantize(
        self, format: str, *, block: Block | None = None, activations: bool = False
    ) -> "Experts":
        """These experts with `jax_moe.quantize` applied to each matrix. Biases stay as they are.

        `activations` becomes the result's `quantize_activations`.
        """
        activations = arguments.static_bool("activations", activations)
        matrices: dict[str, Any] = {
            name: quantize_named(f"experts.{name}", w, format, block, self.transposed)
            for name in MATRICES
            if (w := getattr(self, name)) is not None
        }
        return dataclasses.replace(self, **matrices, quantize_activations=activations)


def activation_of(experts: Experts) -> Activation:
    activation = experts.activation
    return activation if isinstance(activation, Activation) else Activation(activation)


def intermediate_size(experts: Experts) -> int:
    return experts.down.shape[-1 if experts.transposed else -2]


def _check_quantized(experts: Experts) -> None:
    kinds = dict.fromkeys(MATRICES, "a plain array")
    for field in MATRICES:
        if is_quantized(q := getattr(experts, field)):
            check_operand(f"experts.{field}", q, experts.transposed)
            kinds[field] = f"{q.format} with block={q.block!r} and {q.scales.dtype} scales"
    if experts.gate is not None and kinds["gate"] != kinds["up"]:
        raise TypeError(f"experts.up must be {kinds['gate']}, as gate is; got {kinds['up']}")


def check_experts(experts: Experts, x: Array, stacked: bool) -> None:
    """Checks that `experts` can serve tokens `x`; `stacked` says there is a layer axis."""
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be a jax_moe.Experts; got {type(experts).__name__}")
    given = [name for name in ("gate", "up", "gate_up") if getattr(experts, name) is not None]
    if given not in (["gate", "up"], ["gate_up"], ["up"]):
        raise ValueError(f"experts must have gate and up, gate_up alone, or up alone; got {given}")
    if not experts.gated and experts.gate_bias is not None:
        raise ValueError("experts.gate_bias needs gated experts; got up alone")
    if not experts.gated and activation_of(experts).up_offset != 0:
        raise ValueError("the activation's up_offset needs gated experts; got up alone")

    order = -1 if experts.transposed else 1
    leading = ("L", "E") if stacked else ("E",)
    _check_quantized(experts)
    if not is_quantized(experts.down):
        arguments.check_array("experts.down", experts.down)
    arguments.check_axes(
        f"with{'' if stacked else 'out'} layer=, experts.down",
        experts.down,
        *leading,
        *("I", "H")[::order],
    )
    stack = experts.down.shape[:-2]
    arguments.check_at_most("experts.down", stack[-1], _native.MAX_EXPERTS, "experts")
    sizes = {"H": x.shape[-1], "I": intermediate_size(experts)}
    if sizes["I"] == 0:
        raise ValueError(f"experts.down must have an I of at least 1; got {experts.down.shape}")
    sizes["2I"] = 2 * sizes["I"]

    biases = {"gate_bias": ("I",), "up_bias": ("I",), "down_bias": ("H",)}
    for field, axes in (MATRICES | biases).items():
        name, array = f"experts.{field}", getattr(experts, field)
        if array is None:
            continue
        if field in biases:
            arguments.check_kernel_dtype(name, array)
        elif not is_quantized(array):
            arguments.check_same_dtype(name, array, "x", x)
        arguments.check_shape(
            name,
            array,
            (*stack, *(sizes[axis] for axis in axes[::order])),
            f"[{', '.join(leading + axes[::order])}] with H from x, I from experts.down"
            f" and transposed={experts.transposed}",
        )
