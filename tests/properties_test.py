"""Every operation on drawn shapes, options and hostile integers, writing into poisoned memory."""

import dataclasses
import functools

import jax
import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
import reductions_test
from draws import ROUNDED_ACTIVATIONS, Draw, in_format, seeds, stored_and_exact
from harness import BEST, F32, NATIVE, assert_rows_close, assert_same_bits, normal, on
from poison import BYTES, filled, poisoned
from stacks import Stack


def run_poisoned(kernel, function, *args, full_precision=False):
    """The results, whose bits must not depend on what their memory and the scratch held."""
    results = []
    for byte in BYTES:
        precision = "highest" if full_precision else "default"
        with poisoned(byte), jax.default_matmul_precision(precision):
            results.append(kernel.run(function, *args))
    for other in results[1:]:
        jax.tree.map(lambda a, b: assert_same_bits(np.ravel(a), np.ravel(b)), other, results[0])
    return results[0]


def matrices(draw, count, inputs, outputs, dtype, transposed, kind=None):
    """What the kernel reads, and what the oracle does."""
    if kind:
        return stored_and_exact(Stack(kind, count, outputs, inputs, seed=draw.seed), transposed)
    shape = (outputs, inputs) if transposed else (inputs, outputs)
    return (normal(draw.rng, (count, *shape), dtype, inputs**-0.5),) * 2


class PropertiesTest(parameterized.TestCase):
    @on(BEST)
    def test_poison_reaches_the_handler(self, kernel):
        """What a call leaves unwritten, here the end of a roomy scratch, comes back as poison."""

        def softmax(x):
            results = [jax.typeof(x), jax.ShapeDtypeStruct((1 << 16,), np.uint8)]
            return jax.ffi.ffi_call("jax_moe_reduce_rows", results)(x, reduction=np.int32(0))

        with poisoned(0x7B):
            y, scratch = kernel.run(softmax, np.ones((3, 4), F32))
        np.testing.assert_allclose(y, 0.25, 1e-6)
        np.testing.assert_array_equal(scratch[-1024:], 0x7B)

    @on(NATIVE, seeds(8))
    def test_moe(self, kernel, seed):
        draw = Draw(seed)
        layer, kind = draw.layer(), draw.kind()
        (x, experts, ids, weights), exact = in_format(layer, kind)
        rounds = kind is not None and draw.chance(0.3)
        experts = dataclasses.replace(experts, quantize_activations=rounds)
        offset = draw.pick(0, 0, 3, -2, 1000, draw.strays(layer.experts))
        if draw.chance(0.3):
            ids[draw.rng.random(ids.shape) < 0.8] = ids[0, 0]
        ids = draw.spoil(ids + np.int32(offset if abs(int(offset)) < 2000 else 0), layer.experts)
        local = ids.astype(np.int64) - offset
        unheld = (ids < 0) | (local < 0) | (local >= layer.experts)
        weights[unheld] = x[unheld.all(1)] = np.nan
        index = draw.strays(*layer.stack) if draw.chance(0.1) else draw.rng.integers(*layer.stack)
        traced = {"expert_offset": np.int32(offset), "layer": np.int32(index)}
        options = {"weight_on_input": layer.weight_on_input}

        y = run_poisoned(
            kernel,
            lambda inputs, traced: jax_moe.moe(*inputs, **traced, **options),
            *((x, experts, ids, weights), traced),
            full_precision=layer.full_precision,
        )
        if index not in range(*layer.stack):
            ids = np.full_like(ids, -1)
        expected = oracle.moe(x, exact, ids, weights, **traced, **options)
        with self.subTest(f"{layer}, {kind}, {rounds=}, {traced}"):
            # A kernel may round decoded weights to the tokens' dtype, which the oracle does not.
            tolerance = layer.tolerance(kernel) * (2 if kind else 1)
            assert_rows_close(y, expected, ROUNDED_ACTIVATIONS if rounds else tolerance)

    @on(NATIVE, seeds(6))
    def test_ragged_dot(self, kernel, seed):
        draw = Draw(seed)
        rows, inputs, outputs = (
            draw.pick(draw.size(64), draw.size(5000)),
            draw.width(),
            draw.width(),
        )
        dtype, transposed, full_precision = draw.dtype(), draw.chance(0.5), draw.chance(0.5)
        count, kind = draw.size(60), draw.kind()
        rhs, exact = matrices(draw, count, inputs, outputs, dtype, transposed, kind)
        groups = count + draw.pick(0, draw.size(2000))
        shares = draw.rng.dirichlet(np.full(groups, draw.pick(0.05, 5)))
        sizes = draw.rng.multinomial(int(rows * draw.pick(1, 1, 0.6, 1.5)), shares).astype(np.int32)
        sizes = draw.spoil(sizes, rows) if draw.chance(0.4) else sizes
        offset = np.int32(draw.pick(0, 0, draw.size(groups), -1, draw.strays(groups)))
        lhs = normal(draw.rng, (rows, inputs), dtype)
        lhs[sizes.clip(0).sum(dtype=np.int64) :] = np.nan

        product = functools.partial(
            jax_moe.ragged_dot, preferred_element_type=draw.pick(None, F32), transposed=transposed
        )
        y = run_poisoned(
            kernel,
            lambda *arrays: product(*arrays[:3], group_offset=arrays[3]),
            *(lhs, rhs, sizes, offset),
            full_precision=full_precision,
        )
        expected = oracle.ragged_dot(lhs, exact, sizes, offset, transposed)
        with self.subTest(f"{lhs.shape}, {rhs.shape}, {dtype}, {transposed=}, {kind}, {offset=}"):
            assert_rows_close(y, expected, kernel.tolerance(dtype, inputs, full_precision))

    @on(NATIVE, seeds(3))
    def test_grouped_gemm(self, kernel, seed):
        draw = Draw(seed)
        dtype, transposed = draw.dtype(), draw.chance(0.5)
        shapes = [(draw.size(700) - 1, draw.width(), draw.width()) for _ in range(draw.size(40))]
        lhs = [normal(draw.rng, shape[:2], dtype) for shape in shapes]
        rhs = [matrices(draw, 1, *shape[1:], dtype, transposed)[0][0] for shape in shapes]
        product = functools.partial(jax_moe.grouped_gemm, transposed=transposed)
        # Results take the buffers of donated arguments of their shapes.
        poison = [filled(result, 0xFF) for result in jax.eval_shape(product, lhs, rhs)]
        run = jax.jit(lambda _, *lists: product(*lists), donate_argnums=0, keep_unused=True)
        for y, a, b in zip(run(poison, lhs, rhs), lhs, rhs, strict=True):
            assert_rows_close(y, oracle.dot(a, b, transposed), kernel.tolerance(dtype, a.shape[1]))

    @on(NATIVE, seeds(3))
    def test_lora(self, kernel, seed):
        draw = Draw(seed)
        tokens, count, dtype = draw.size(5000), draw.size(70), draw.dtype()
        hidden, rank = draw.width(), draw.pick(draw.size(70), 8 * draw.size(9))
        a, _ = matrices(draw, count, hidden, rank, dtype, False)
        b, _ = matrices(draw, count, rank, draw.width(), dtype, False)
        ids = draw.spoil(draw.rng.integers(count, size=tokens), count)
        x, scale = normal(draw.rng, (tokens, hidden), dtype), draw.rng.uniform(0.5, 2, count)
        x[(ids < 0) | (ids >= count)] = np.nan
        y = run_poisoned(
            kernel, lambda *a: jax_moe.lora(*a[:4], scale=a[4]), x, a, b, ids, scale.astype(F32)
        )
        with self.subTest(f"{x.shape}, {a.shape}, {b.shape}, {dtype}"):
            tolerance = kernel.tolerance(dtype, hidden + rank)
            assert_rows_close(y, oracle.lora(x, a, b, ids, scale), tolerance)

    @on(BEST, seeds(8))
    def test_route(self, kernel, seed):
        draw = Draw(seed)
        groups = draw.pick(1, 1, 8, draw.size(20))
        members = draw.pick(draw.size(600 // groups), 8 * draw.size(33) // groups + 1, 32)
        experts, top_groups = groups * members, draw.size(groups + 1)
        top_k = draw.size(min(top_groups * members, 40) + 1)
        options = {
            "score": draw.pick("softmax", "sigmoid", "sqrt_softplus"),
            "renormalize": draw.chance(0.5),
            "scale": draw.pick(1.0, 2.5),
            "num_groups": groups,
            "top_groups": top_groups,
            "group_score": draw.pick("top2", "max"),
        }
        logits = normal(draw.rng, (draw.size(6000), experts), draw.dtype(), 2)
        bias = draw.pick(None, normal(draw.rng, experts, F32, 0.1))
        wanted_ids, wanted_weights, margin = oracle.route(logits, top_k, bias=bias, **options)
        spoiled = draw.rng.random(len(logits)) < 0.1
        for row in np.flatnonzero(spoiled):
            columns = draw.pick(slice(None), draw.rng.integers(experts))
            logits[row, columns] = draw.pick(np.nan, np.inf, -np.inf)

        ids, weights = run_poisoned(
            kernel, lambda a, b: jax_moe.route(a, top_k, bias=b, **options), logits, bias
        )
        with self.subTest(f"{logits.shape}, {logits.dtype}, {top_k=}, {options}"):
            self.assertTrue(((ids >= 0) & (ids < experts)).all())
            self.assertTrue(np.diff(np.sort(ids)).all())
            clear = (margin > 1e-6) & ~spoiled
            np.testing.assert_array_equal(ids[clear], wanted_ids[clear])
            np.testing.assert_allclose(weights[clear], wanted_weights[clear], rtol=1e-5)

    @on(BEST, seeds(8))
    def test_reductions(self, kernel, seed):
        draw = Draw(seed)
        length = draw.pick(draw.size(300_000), 8 * draw.size(5000), draw.size(300))
        x = normal(draw.rng, (draw.size(2_000_000 // length), length), draw.dtype(), 3)
        results = run_poisoned(kernel, reductions_test.reductions, x)
        with self.subTest(f"{x.shape}, {x.dtype}"):
            reductions_test.ReductionsTest.check(self, x, results)
