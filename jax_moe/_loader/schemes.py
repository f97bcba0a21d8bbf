"""The quantized checkpoints that load as they are: their settings, and their tensors."""

from typing import Any, NamedTuple

from jax_moe._loader.config import Config
from jax_moe._quantized import FORMATS, Layout

FLOATS = ("BF16", "F16", "F32")


class Stored(NamedTuple):
    """One of the tensors that stand for a matrix.

    Attributes:
      suffix: Follows the name that the plain matrix would have.
      leaf: The `Quantized`'s leaf that it fills, or None if it only repeats the matrix's shape.
      dtypes: As safetensors names them.
    """

    suffix: str
    leaf: str | None
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]


class Scheme(NamedTuple):
    """A checkpoint's format and block. Its matrices are `[out, in]` in every family."""

    format: str
    block: int

    def tensors(self, outputs: int, inputs: int) -> list[Stored]:
        values, scales = Layout(self.format, self.block, True).matrix_shapes(outputs, inputs)
        return {
            "fp8": [
                Stored("", "values", ("F8_E4M3",), values),
                Stored("_scale_inv", "scales", FLOATS, scales),
            ],
            "mxfp4": [
                Stored("_blocks", "values", ("U8",), (*scales, self.block // 2)),
                Stored("_scales", "scales", ("U8",), scales),
            ],
            "int4": [
                Stored("_packed", "values", ("I32",), (outputs, -(-inputs // 8))),
                Stored("_scale", "scales", FLOATS, scales),
                Stored("_shape", None, ("I32", "I64"), (2,)),
            ],
        }[self.format]

    @property
    def scales_suffix(self) -> str:
        return self.tensors(1, 1)[1].suffix


def scheme_of(config: Config) -> Scheme | None:
    """None for a checkpoint that is not quantized."""
    settings = config.quantization
    if not settings:
        return None

    def need(fields: Any, key: str, *allowed: Any) -> Any:
        value = fields.get(key) if isinstance(fields, dict) else None
        if value not in allowed:
            choices = " or ".join(repr(choice) for choice in allowed)
            raise ValueError(
                f"the quantization in {config.path} cannot be loaded: {key} must be {choices};"
                f" got {value!r}"
            )
        return value

    method = need(settings, "quant_method", "fp8", "mxfp4", "compressed-tensors")
    if method == "mxfp4":
        return Scheme("mxfp4", 32)
    if method == "fp8":
        need(settings, "fmt", "e4m3", None)
        need(settings, "weight_block_size", [128, 128])
        need(settings, "activation_scheme", "dynamic", None)
        return Scheme("fp8", 128)

    need(settings, "format", "pack-quantized")
    need(settings, "transform_config", None, {})
    need(settings, "sparsity_config", None, {})
    groups, sizes = settings.get("config_groups"), FORMATS["int4"].blocks
    for group in groups.values() if groups and isinstance(groups, dict) else [None]:
        need(group, "input_activations", None)
        need(group, "output_activations", None)
        weights = group.get("weights") if isinstance(group, dict) else None
        need(weights, "num_bits", 4)
        need(weights, "type", "int")
        need(weights, "symmetric", True)
        need(weights, "strategy", "group")
        need(weights, "actorder", None, False, "weight", "static")
        sizes = (need(weights, "group_size", *sizes),)
    return Scheme("int4", int(sizes[0]))
