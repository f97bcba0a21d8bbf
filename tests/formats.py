"""The quantized formats, decoded in NumPy as docs/quantization.md describes them."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_moe

KINDS = {
    "int8": ("int8", None),
    "fp8": ("fp8", None),
    "fp8_channel": ("fp8", "channel"),
    "int4": ("int4", None),
    "int4_64": ("int4", 64),
    "int4_128": ("int4", 128),
    "mxfp4": ("mxfp4", None),
}
DEFAULTS = {name: kind for name, kind in KINDS.items() if kind[1] is None}
each_kind = parameterized.named_parameters((name, *kind) for name, kind in KINDS.items())


class OnCpu(parameterized.TestCase):
    def setUp(self):
        self.enterContext(jax.default_device(jax.devices("cpu")[0]))


def decoded(q):
    values, scales = np.asarray(q.values), np.asarray(q.scales)
    if values.dtype == np.uint8:
        values = np.stack([values % 16, values // 16], -1).reshape(*values.shape[:-1], -1)
        values = values[..., : q.in_size]
        values = values - 8.0 if q.format == "int4" else values.view(jnp.float4_e2m1fn)
    if q.format == "mxfp4":
        scales = scales.view(jnp.float8_e8m0fnu)
    rows, columns = np.indices(values.shape[-2:])
    if q.block == "channel":
        scales = scales[..., rows, 0]
    else:
        scales = scales[..., rows // 128 if q.format == "fp8" else rows, columns // q.block]
    weights = values.astype(np.float32) * scales.astype(np.float32)
    return weights if q.transposed else weights.swapaxes(-1, -2)


def plain(tree, dtype=np.float32):
    def is_quantized(node):
        return isinstance(node, jax_moe.Quantized)

    return jax.tree.map(
        lambda a: decoded(a).astype(dtype) if is_quantized(a) else a, tree, is_leaf=is_quantized
    )
