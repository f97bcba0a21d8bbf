"""Quantized matrices of random codes and scales, with the exact weights that they stand for."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jax_moe
import oracle
from harness import BF16, F16, F32

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# What each code stands for.
VALUES = {
    "int8": np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float64),
    "fp8": np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float64),
    "int4": np.arange(16.0) - 8,
    "mxfp4": np.concatenate([E2M1, -E2M1]),
}


class Kind(NamedTuple):
    format: str
    block: int | str
    scale_dtype: Any

    def block_shape(self, inputs):
        if self.block == "channel":
            return 1, inputs
        return 128 if self.format == "fp8" else 1, self.block


KINDS = {
    "int8": Kind("int8", "channel", F32),
    "fp8_128": Kind("fp8", 128, F32),
    "fp8_channel": Kind("fp8", "channel", BF16),
    "int4_32": Kind("int4", 32, BF16),
    "int4_64": Kind("int4", 64, F16),
    "int4_128": Kind("int4", 128, F32),
    "mxfp4": Kind("mxfp4", 32, np.uint8),
}
FORMATS = {name: KINDS[name] for name in ("int8", "fp8_128", "int4_32", "mxfp4")}


class Stack:
    """Matrices whose `codes`, `[..., out, in]` and unpacked, and `scales` a test may change."""

    def __init__(self, kind, *shape, seed=0):
        rng, values = np.random.default_rng(seed), VALUES[kind.format]
        *stack, outputs, inputs = shape
        self.kind, self.block = kind, kind.block_shape(inputs)
        self.codes = rng.choice(np.flatnonzero(np.isfinite(values)), shape).astype(np.uint8)
        blocks = (*stack, -(-outputs // self.block[0]), -(-inputs // self.block[1]))
        self.scales = rng.uniform(0.5, 1.5, blocks) / np.sqrt(inputs * np.nanmean(values**2))
        if kind.format == "mxfp4":
            self.round_scales()
        else:
            self.scales = oracle.f64(self.scales.astype(kind.scale_dtype))

    def round_scales(self):
        self.scales = 2 ** np.round(np.log2(self.scales))

    def exact(self):
        outputs, inputs = self.codes.shape[-2:]
        scales = self.scales.repeat(self.block[0], -2).repeat(self.block[1], -1)
        return VALUES[self.kind.format][self.codes] * scales[..., :outputs, :inputs]

    def stored(self):
        format, inputs = self.kind.format, self.codes.shape[-1]
        if format in ("int8", "fp8"):
            values = self.codes.view(np.int8 if format == "int8" else jnp.float8_e4m3fn)
        else:
            padding = np.full((*self.codes.shape[:-1], inputs % 2), 15, np.uint8)
            codes = np.concatenate([self.codes, padding], -1)
            values = codes[..., ::2] | codes[..., 1::2] << 4
        scales = self.scales
        if format == "mxfp4":
            scales = np.nan_to_num(np.log2(scales) + 127, nan=255)
        return jax_moe.Quantized(
            values,
            scales.astype(self.kind.scale_dtype),
            format,
            block=self.kind.block,
            transposed=True,
            in_size=inputs,
        )


def stacks_for(kind, layer):
    h, i = layer.hidden, layer.intermediate
    shapes = {"gate": (i, h), "up": (i, h), "gate_up": (2 * i, h), "down": (h, i)}
    return {
        name: Stack(kind, *layer.stack, layer.experts, *shapes[name], seed=seed)
        for seed, name in enumerate([*layer.matrices.split(), "down"])
    }
