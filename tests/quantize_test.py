"""`quantize`, `dequantize`, and `Quantized` as users make and save it."""

import itertools
import pickle
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from formats import KINDS, OnCpu, decoded, each_kind
from harness import BF16, DTYPES, F16, F32, assert_same_bits, normal
from jax_moe import Experts, Quantized, dequantize, quantize

ERRORS = {"int8": 0.009, "fp8": 0.028, "int4": 0.11, "mxfp4": 0.12}
# Written by layout version 1, and never to be rewritten: users have files like it.
VERSION_1 = Path(__file__).with_name("quantized_v1.npz")
BYTES, ONES = np.zeros((2, 3, 20), np.uint8), np.ones((2, 3, 2), F32)


def weights(*shape, dtype=F32):
    return normal(np.random.default_rng(0), shape, dtype)


def error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


class QuantizeTest(OnCpu):
    @each_kind
    def test_round_trip(self, format, block):
        shapes = (2, 3, 131, 259), (256, 128), (2, 33, 20)
        for shape, dtype, transposed in zip(shapes, DTYPES, (True, False, False), strict=True):
            w = weights(*shape, dtype=dtype)
            q = quantize(w, format, block=block, transposed=transposed)
            self.assertEqual((q.shape, q.format, q.transposed), (shape, format, transposed))
            np.testing.assert_array_equal(dequantize(q), decoded(q))
            self.assertLess(error(decoded(q), w.astype(F32)), ERRORS[format])
        np.testing.assert_array_equal(dequantize(q, BF16), decoded(q).astype(BF16))

    @each_kind
    def test_any_magnitude_zeros_and_non_finite_weights(self, format, block):
        w = weights(7, 130, 140) * np.float32([1e-30, 5e37, 0, 1, 1, 1, 1])[:, None, None]
        w[3:6, 129, 139] = np.nan, np.inf, -np.inf
        w[6, :128, :128] = 0
        back = np.asarray(dequantize(quantize(w, format, block=block, transposed=True)))
        for e in (0, 1, 6):
            self.assertLess(error(back[e], w[e].astype(np.float64)), ERRORS[format])
        np.testing.assert_array_equal(back[w == 0], 0)
        self.assertTrue(np.isnan(back[3:6, 129, 139]).all())
        self.assertTrue(np.isfinite(back[3:6, :128]).all())

    @each_kind
    def test_the_largest_weights_stay_finite(self, format, block):
        for dtype in (F16, BF16):
            w = (weights(128, 256).clip(-2, 2) / 2 * float(jnp.finfo(dtype).max)).astype(dtype)
            back = dequantize(quantize(w, format, block=block, transposed=True), dtype)
            self.assertLess(error(np.float64(back), np.float64(w)), 0.2)

    def test_int4_is_near_the_best_scale(self):
        w = weights(200, 32)
        peak = np.abs(w).max(1, keepdims=True)

        def errors(scale):
            return np.square(np.round(w / scale).clip(-8, 7) * scale - w).sum(1)

        steps = np.linspace(4, 12, 400)
        best = np.min([errors(peak / d) for d in (*steps, *-steps)], axis=0).sum()
        ours = np.square(decoded(quantize(w, "int4", transposed=True)) - w).sum()
        self.assertLess(ours, 1.04 * best)
        self.assertLess(ours, 0.75 * errors(peak / 7).sum())

    def test_mxfp4_rounds_to_nearest_and_keeps_its_own_weights(self):
        w = weights(64, 32)
        q = quantize(w, "mxfp4", transposed=True)
        scales = 2.0 ** (np.asarray(q.scales) - 127.0)
        nearest = (w / scales).clip(-6, 6).astype(jnp.float4_e2m1fn).astype(F32) * scales
        np.testing.assert_array_equal(decoded(q), nearest)
        again = quantize(decoded(q), "mxfp4", transposed=True)
        np.testing.assert_array_equal(decoded(again), nearest)

    @each_kind
    def test_needs_little_memory_beyond_its_result(self, format, block):
        for shape in (16, 1024, 512), (1, 1024, 2048), (8, 1000, 600):
            w = jax.ShapeDtypeStruct(shape, BF16)
            compiled = jax.jit(lambda w: quantize(w, format, block=block)).lower(w).compile()
            memory = compiled.memory_analysis()
            used = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / (2 * w.size)
            self.assertLess(used, 0.7)

    def test_under_vmap_and_x64_and_with_no_experts(self):
        w = weights(3, 40, 36)
        for format in ERRORS:
            expected = decoded(quantize(w, format))
            with jax.enable_x64():
                mapped = jax.vmap(lambda w, format=format: quantize(w, format))(w)
                np.testing.assert_allclose(dequantize(mapped), expected, rtol=1e-6)
            self.assertEqual(dequantize(quantize(w[:0], format)).shape, (0, 40, 36))

    def test_every_code_of_a_checkpoint_is_kept(self):
        codes = np.arange(256, dtype=np.uint8).reshape(2, 128)
        for format, values, scales in (
            ("int8", codes.view(np.int8), weights(2, 1, dtype=F16)),
            ("fp8", codes.view(jnp.float8_e4m3fn), weights(1, 1)),
            ("int4", codes, weights(2, 8, dtype=BF16)),
            ("mxfp4", codes, np.uint8([2, 127, 250, 255] * 4).reshape(2, 8)),
        ):
            q = Quantized(values, scales, format)
            self.assertIs(q.values, values)
            self.assertIs(q.scales, scales)
            np.testing.assert_array_equal(dequantize(q), decoded(q))
        self.assertEqual(Quantized(BYTES, ONES, "int4", in_size=39).shape, (2, 39, 3))

    @parameterized.parameters(
        (lambda: quantize(ONES, "int3"), "format must be one of int8, fp8, int4, mxfp4"),
        (lambda: quantize(ONES, "int4", block=16), "block must be 32 or 64 or 128 for int4"),
        (lambda: quantize(ONES, "int8", block=32), "block must be 'channel' for int8"),
        (lambda: quantize(ONES, "int8", transposed=1), "transposed must be True or False"),
        (lambda: quantize(BYTES, "int8"), "w must be bfloat16, float16 or float32"),
        (lambda: quantize(ONES[0, 0], "int8"), r"w must have shape \[..., in, out\]"),
        (lambda: dequantize(ONES), "q must be a jax_moe.Quantized"),
        (lambda: dequantize(quantize(ONES, "int8"), jnp.int8), "dtype must be a floating"),
        (lambda: Quantized(BYTES, ONES, "int8"), "values must be int8 for int8; got uint8"),
        (lambda: Quantized(BYTES, ONES, "mxfp4"), "scales must be uint8 for mxfp4"),
        (lambda: Quantized(BYTES, ONES, "int4", block=64), r"scales must have shape \(2, 3, 1\)"),
        (lambda: Quantized(BYTES, ONES, "int4", in_size=38), "values must have .*in_size=38"),
        (lambda: Quantized.from_dict({"values": BYTES, "scales": ONES}), "and one stamp"),
        (
            lambda: Experts(up=ONES, down=ONES).quantize("int8").quantize("int4"),
            "experts.down must be an array; got Quantized",
        ),
    )
    def test_errors(self, call, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            call()


class SavedTest(OnCpu):
    def layouts(self):
        """Of a square matrix, whose shape cannot tell its orientation."""
        return [
            quantize(weights(1, 256, 256), format, block=block, transposed=transposed)
            for format, block in KINDS.values()
            for transposed in (False, True)
        ]

    @parameterized.parameters(*KINDS)
    def test_version_1_still_opens(self, kind):
        with np.load(VERSION_1) as file:
            arrays = {k.split("/")[1]: file[k] for k in file if k.startswith(f"{kind}/")}
        expected = arrays.pop("weights")
        if kind.startswith("fp8"):  # NumPy's files have no name for this dtype.
            arrays["values"] = arrays["values"].view(jnp.float8_e4m3fn)
        q = Quantized.from_dict(arrays)
        self.assertEqual(q.format, KINDS[kind][0])
        np.testing.assert_array_equal(dequantize(q), expected)
        self.assertCountEqual(q.to_dict(), arrays)
        self.assertEqual(list(map(id, jax.tree.leaves(q))), list(map(id, arrays.values())))

    def test_leaves_open_only_as_their_own_layout(self):
        for saved, other in itertools.permutations(self.layouts(), 2):
            with self.assertRaisesRegex((TypeError, ValueError), r"q\.(values|scales|stamp) must"):
                dequantize(jax.tree.unflatten(jax.tree.structure(other), jax.tree.leaves(saved)))

    def test_another_version_is_refused(self):
        q = quantize(weights(2, 8, 8), "int8")
        values, scales, stamp = jax.tree.leaves(q)
        later = values, scales, np.tile(stamp, (2, 1))
        with self.assertRaisesRegex(ValueError, "q.stamp must .* layout version 1"):
            dequantize(jax.tree.unflatten(jax.tree.structure(q), later))
        with self.assertRaisesRegex(ValueError, "is layout version 2"):
            Quantized.from_dict({k.replace("v1_", "v2_"): a for k, a in q.to_dict().items()})
        with self.assertRaisesRegex(ValueError, "is layout version 2"):
            pickle.loads(pickle.dumps(q).replace(b"v1_int8", b"v2_int8"))
        self.assertEqual(pickle.loads(pickle.dumps(q)).layout, q.layout)

    def test_orbax(self):
        orbax = pytest.importorskip("orbax.checkpoint")
        # With no target, Orbax looks only among the default backend's devices.
        self.enterContext(jax.default_device(jax.devices()[0]))
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        saver, layouts = self.enterContext(orbax.StandardCheckpointer()), self.layouts()
        saver.save(folder / "all", {"w": layouts})
        saver.save(folder / "int4", {"w": layouts[6]})
        saver.wait_until_finished()
        targeted = saver.restore(folder / "all", {"w": layouts})["w"]
        described = list(map(Quantized.from_dict, saver.restore(folder / "all")["w"]))
        for restored in targeted, described:
            jax.tree.map(assert_same_bits, restored, layouts)
        for other in layouts[:6] + layouts[7:]:
            with self.assertRaisesRegex(ValueError, "v1_int4_32_in_out"):
                saver.restore(folder / "int4", {"w": other})
