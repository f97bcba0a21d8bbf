"""Runs a test on every kernel present, and compares results with the oracle's."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jax_moe import _native

BF16, F16, F32 = DTYPES = _native.DTYPES


@dataclasses.dataclass(frozen=True)
class Kernel:
    platform: str
    name: str

    def __str__(self):
        return f"{self.platform}_{self.name}"

    @property
    def device(self):
        return jax.devices("cuda" if self.platform == "cuda" else "cpu")[0]

    @contextlib.contextmanager
    def selected(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.default_device(self.device))
            if self != PLAIN_JAX:
                _native.MODULES[self.platform].select(self.name)
                stack.callback(_native.MODULES[self.platform].select, None)
            yield

    def compile(self, function, *args, **compiler_options):
        # A new executable every time: a CUDA graph keeps the kernel that it was captured with.
        traced = jax.jit(lambda *args: function(*args)).trace(*args)
        lowered = traced.lower(lowering_platforms=(self.platform,))
        return lowered.compile(compiler_options or None)

    def run(self, function, *args):
        """`function(*args)` under `jit`, as NumPy arrays."""
        return jax.device_get(self.compile(function, *args)(*args))

    def tolerance(self, dtype, depth=0, full_precision=False):
        """Bounds a row's relative error after a few roundings and sums of `depth` terms."""
        rounding = 2 * float(jnp.finfo(dtype).eps)
        if dtype == F32 and self.platform == "cuda" and not full_precision:
            rounding = 4 * 2.0**-10  # TF32 has float16's mantissa, and truncates both operands.
        return rounding + (64 + depth**0.5) * float(jnp.finfo(F32).eps)


# The lowering for platforms without kernels, which the CPU can run.
PLAIN_JAX = Kernel("other", "plain_jax")


def _kernels(platform):
    return [Kernel(platform, name) for name in _native.module_for(platform).kernels()]


CPU = _kernels("cpu")
CUDA = _kernels("cuda") if jax.default_backend() == "gpu" else []
NATIVE = CPU + CUDA
BEST = CPU[:1] + CUDA[:1]
EVERY = [*NATIVE, PLAIN_JAX]


def on(kernels, cases=None):
    """Runs `test(self, kernel)`, or `test(self, kernel, case)` for each of the named `cases`.

    Test names end in the kernel's, so `pytest -k cuda_wgmma` selects one.
    """
    named = {"": ()} if cases is None else {f"{name}_": (case,) for name, case in cases.items()}

    def decorate(test):
        if not kernels:
            return None

        @functools.wraps(test)
        def selected(self, kernel, *args):
            with kernel.selected():
                test(self, kernel, *args)

        return parameterized.named_parameters(
            (f"{name}{kernel}", kernel, *args) for name, args in named.items() for kernel in kernels
        )(selected)

    return decorate


def custom_calls(compiled):
    return compiled.as_text().count('custom_call_target="jax_moe_')


def normal(rng, shape, dtype, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)


def assert_rows_close(actual, expected, tolerance):
    """Judges each row by its own relative error. NaN rows and zero rows must match exactly."""
    assert actual.shape == expected.values.shape
    actual = np.asarray(actual).astype(np.float64)
    is_nan = np.isnan(expected.values).any(-1)
    np.testing.assert_array_equal(np.isnan(actual).any(-1), is_nan, "rows with NaN")
    error = np.linalg.norm(actual - expected.values, axis=-1)
    size = np.maximum(np.linalg.norm(expected.values, axis=-1), expected.scale)
    wrong = np.flatnonzero(~is_nan & ~(error <= tolerance * size))
    if wrong.size:
        row = np.unravel_index(wrong[0], error.shape)
        off = np.abs(actual[row] - expected.values[row]) * actual.shape[-1] ** 0.5
        raise AssertionError(
            f"{wrong.size} of {error.size} rows are off, first {wrong[:8]}: error {error[row]:.3g}"
            f" on a norm of {size[row]:.3g}, tolerance {tolerance:.3g},"
            f" columns {np.flatnonzero(~(off <= 4 * tolerance * size[row]))[:12]}"
        )


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(
        np.asarray(actual).view(np.uint8), np.asarray(expected).view(np.uint8)
    )
