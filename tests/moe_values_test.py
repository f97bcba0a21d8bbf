"""`moe` on the routings and values that break kernels."""

import jax
import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from formats import DEFAULTS, plain
from harness import CUDA, EVERY, F32, NATIVE, assert_rows_close, assert_same_bits, on
from layers import Layer, few_and_many

SIZES = few_and_many({"top4": Layer(top_k=4, experts=8, biases="gate up down")})
INT32 = np.iinfo(np.int32)


class RoutingTest(parameterized.TestCase):
    @on(EVERY, {"top4": Layer(300, 4), "top8": Layer(300, 8)})
    def test_repeated_id_counts_each_time(self, kernel, layer):
        inputs = layer.inputs()
        inputs.ids[:, 1:-1] = inputs.ids[:, :1]
        layer.check(kernel, inputs)

    @on(EVERY, SIZES)
    def test_unheld_ids_add_zero(self, kernel, layer):
        inputs, rng = layer.inputs(), np.random.default_rng(0)
        unheld = rng.random(inputs.ids.shape) < 0.3
        unheld[::5] = True
        strays = [-1, -2, layer.experts, 1 << 16, INT32.min, INT32.max]
        inputs.ids[unheld] = rng.choice(strays, unheld.sum())
        inputs.weights[unheld] = inputs.x[::5] = np.nan
        self.assertFalse(layer.check(kernel, inputs)[::5].any())

    @on(EVERY, SIZES)
    def test_every_id_is_padding(self, kernel, layer):
        inputs = layer.inputs()
        inputs.ids[:], inputs.weights[:], inputs.x[:] = -1, np.nan, np.nan
        self.assertFalse(layer.check(kernel, inputs).any())

    @on(NATIVE, {"few": Layer(300, 2, 16), "many": Layer(1300, 2, 16)})
    def test_all_tokens_on_one_expert(self, kernel, layer):
        inputs = layer.inputs()
        inputs.ids[:] = 11
        layer.check(kernel, inputs)

    @on(NATIVE)
    def test_33_rows_beside_single_rows(self, kernel):
        layer = Layer(48, 1, 16)
        inputs = layer.inputs()
        inputs.ids[:, 0] = np.random.default_rng(0).permutation([*range(16), *[5] * 32])
        layer.check(kernel, inputs)

    @on(NATIVE, {"to_65": (1, 8, 16, 32, 48, 64), "to_641": (96, 128, 192, 256, 384, 640)})
    def test_rows_around_tile_sizes(self, kernel, tiles):
        counts = [tile + step for tile in tiles for step in (-1, 0, 1)]
        layer = Layer(sum(counts), 1, len(counts), 64, 64)
        inputs = layer.inputs()
        ids = np.repeat(np.arange(len(counts)), counts)
        inputs.ids[:, 0] = np.random.default_rng(0).permutation(ids)
        layer.check(kernel, inputs)

    @on(EVERY, SIZES)
    def test_offsets(self, kernel, layer):
        inputs = layer.inputs()
        inputs.ids[::3] += 5
        inputs.ids[1::7], inputs.ids[2::7, 0] = -1, INT32.max
        run = kernel.compile(lambda a, n: jax_moe.moe(*a, expert_offset=n), inputs, np.int32(0))
        for offset in (0, 4, -3, 100, INT32.max - 2, INT32.min):
            expected = oracle.moe(*inputs, expert_offset=offset)
            assert_rows_close(run(inputs, np.int32(offset)), expected, layer.tolerance(kernel))

    @on(EVERY, SIZES)
    def test_traced_layers(self, kernel, layer):
        inputs = layer.but(stack=(3,), matrices="gate_up").inputs()
        run = kernel.compile(lambda a, n: jax_moe.moe(*a, layer=n), inputs, np.int32(0))
        for index in (0, 2):
            expected = oracle.moe(*inputs, layer=index)
            assert_rows_close(run(inputs, np.int32(index)), expected, layer.tolerance(kernel))
        for index in (-1, 3, INT32.max, INT32.min):
            self.assertFalse(np.asarray(run(inputs, np.int32(index))).any())


class ValuesTest(parameterized.TestCase):
    # Widths that fill no tile, so that a kernel that reads past a row or a matrix meets the NaN.
    RAGGED = few_and_many(
        {
            "in_out": Layer(experts=6, hidden=72, intermediate=40),
            "out_in": Layer(experts=6, hidden=72, intermediate=40, transposed=True),
            "fused": Layer(experts=6, hidden=43, intermediate=21, matrices="gate_up"),
        }
    )

    # Not on plain JAX: the CPU's `lax.ragged_dot` multiplies every matrix by masked rows.
    @on(NATIVE, RAGGED)
    def test_nan_stays_in_its_token_or_unused_expert(self, kernel, layer):
        layer = layer.but(biases="gate up down")
        inputs = layer.inputs()
        inputs.ids[:] &= ~1
        for array in jax.tree.leaves(inputs.experts):
            array[1::2] = np.nan
        inputs.x[3, 0] = inputs.weights[11, 1] = np.nan
        y = layer.check(kernel, inputs)
        self.assertEqual(np.flatnonzero(np.isnan(y).any(1)).tolist(), [3, 11])

    WIDE = {kind: (kind, None) for kind in ("silu", "gelu", "gelu_tanh", "relu2")} | {
        f"silu_{format}": ("silu", format) for format in DEFAULTS
    }

    @on(EVERY, WIDE)
    def test_activation_over_a_wide_range(self, kernel, case):
        """Identity matrices and a bias of one for `up` make the output the activation itself."""
        kind, format = case
        magnitudes = np.geomspace(1e-4, 1e4, 2048)
        x = np.concatenate([magnitudes, -magnitudes]).astype(F32).reshape(64, 64)
        eye = np.eye(64, dtype=F32)[None]
        experts = jax_moe.Experts(
            gate=eye, up=0 * eye, down=eye, up_bias=np.ones((1, 64), F32), activation=kind
        )
        experts = experts.quantize(format) if format else experts
        with jax.default_matmul_precision("highest"):
            y = kernel.run(jax_moe.moe, x, experts, np.zeros((64, 1), int), np.ones((64, 1), F32))
        one = float(plain(experts).gate[0, 0, 0])  # As the format holds it.
        exact = one * oracle.activate(experts.activation, one * oracle.f64(x), 1.0)
        # Far down the negative tail the value vanishes, and only its absolute error can matter.
        np.testing.assert_array_less(
            np.abs(y - exact), 1e-5 * np.abs(exact) + 1e-6 * (x < -1) + 1e-30
        )

    @on(NATIVE, few_and_many({"top8": Layer(top_k=8, experts=16, hidden=512, intermediate=128)}))
    def test_same_bits_every_time(self, kernel, layer):
        inputs = jax.device_put(layer.inputs())
        run = kernel.compile(jax_moe.moe, *inputs)
        first, *others = (run(*inputs) for _ in range(20 if kernel in CUDA else 3))
        for other in others:
            assert_same_bits(other, first)

    @on(CUDA, few_and_many({"top4": Layer(top_k=4, experts=8, dtype=np.dtype("float16"))}))
    def test_graph_replays_with_new_routing_and_buffers(self, kernel, layer):
        def two_layers(x, experts, logits):
            routing = jax_moe.route(logits, layer.top_k)
            y = jax_moe.moe(x, experts, *routing)
            return routing, y, jax_moe.moe(y, experts, *routing)

        run, alive = None, []
        for seed in range(4):
            x, experts, *_ = layer.but(seed=seed).inputs()
            logits = np.random.default_rng(seed).standard_normal((len(x), layer.experts), F32)
            alive.append(jax.device_put((x, experts, logits)))
            run = run or kernel.compile(two_layers, *alive[-1], xla_gpu_graph_min_graph_size=1)
            for _ in range(2):
                routing, y, z = jax.device_get(run(*alive[-1]))
                np.testing.assert_array_equal(routing.ids, oracle.route(logits, layer.top_k)[0])
                assert_rows_close(y, oracle.moe(x, experts, *routing), layer.tolerance(kernel))
                assert_rows_close(z, oracle.moe(y, experts, *routing), layer.tolerance(kernel))
