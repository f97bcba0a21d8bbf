"""The NNX and Linen blocks."""

import functools
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P
from scipy import special

import oracle
from harness import BEST, BF16, CPU, F32, assert_rows_close, assert_same_bits, normal, on
from jax_moe import Experts
from meshes import AUTO, EXPLICIT, collectives, mesh_of, place
from oracle import f64

nnx = pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)

import orbax.checkpoint as ocp  # noqa: E402
from flax import linen as nn  # noqa: E402

from jax_moe import linen  # noqa: E402
from jax_moe.nnx import MoE  # noqa: E402

SIZES = 32, 16, 8, 2
GROUPS = {"score": "sigmoid", "scale": 2.5, "num_groups": 4, "top_groups": 2}
BLOCKS = {
    "plain": {"param_dtype": BF16},
    "deepseek": {"selection_bias": True, "shared_size": 24, "transposed": True, **GROUPS},
    "qwen2": {"shared_size": 24, "shared_gate": True, "dtype": BF16, "renormalize": False},
    "latent": {"gated": False, "activation": "relu2", "use_bias": True, "latent_size": 20},
    "llama4": {"weight_on_input": True, "use_bias": True, "router_bias": True, "fused": False},
}
EVERY_PART = {
    **dict.fromkeys(("selection_bias", "shared_gate", "router_bias", "use_bias"), True),
    "shared_size": 24,
    "fused": False,
}
X = normal(np.random.default_rng(1), (12, 32), F32)
MASK = np.arange(12) % 3 > 0


def random_block(sizes=SIZES, **options):
    """Filled from NumPy, so that biases are not zero and nothing is compiled for it."""
    rng = np.random.default_rng(0)
    shapes = nnx.eval_shape(lambda: MoE(*sizes, rngs=nnx.Rngs(0), **options))
    return jax.tree.map(lambda a: normal(rng, a.shape, a.dtype, 0.2), shapes)


def params_of(block):
    return nnx.to_pure_dict(nnx.state(block))


def expected_block(params, x, mask=None, **options):
    """The output, and the tokens of each expert."""

    def picked(*names):
        return {name: options[name] for name in names if name in options}

    def dense(part, rows):
        return f64(rows) @ f64(params[part]["kernel"]) + f64(params[part].get("bias", 0))

    def layer(part, rows, ids, weights, **more):
        experts = Experts(**params[part], **picked("activation", "transposed"))
        ids = ids if mask is None else np.where(mask[:, None], ids, -1)
        return oracle.moe(rows, experts, ids, weights, **more), ids

    rule = picked("renormalize", *GROUPS)
    ids, weights, _ = oracle.route(dense("router", x), 2, bias=params.get("selection_bias"), **rule)
    rows = dense("to_latent", x) if "to_latent" in params else x
    (y, scale), ids = layer("experts", rows, ids, weights, **picked("weight_on_input"))
    y = dense("from_latent", y) if "to_latent" in params else y
    if "shared_expert" in params:
        gate = special.expit(dense("shared_gate", x)) if "shared_gate" in params else 1.0
        ones = np.ones((len(x), 1), int)
        shared, _ = layer("shared_expert", x, 0 * ones, gate * ones)
        y, scale = y + shared.values, np.hypot(scale, shared.scale)
    return oracle.Expected(y, scale), np.bincount(ids[ids >= 0], minlength=8)


class BlockTest(parameterized.TestCase):
    @on(BEST, BLOCKS)
    def test_both_kinds_match_the_oracle(self, kernel, options):
        block, module = random_block(**options), linen.MoE(*SIZES, **options)
        params, x = params_of(block), np.where(MASK[:, None], X, np.nan).reshape(3, 4, 32)

        def both(block, params, x, mask):
            call = {"mask": mask, "return_counts": True}
            return block(x, **call), module.apply({"params": params}, x, **call)

        with jax.default_matmul_precision("highest"):
            results = kernel.run(both, block, params, x, MASK.reshape(3, 4))
        expected, expected_counts = expected_block(params, X, MASK, **options)
        for y, counts in results:
            self.assertEqual(y.dtype, options.get("dtype", options.get("param_dtype", F32)))
            tolerance = kernel.tolerance(y.dtype, full_precision=True)
            assert_rows_close(y.reshape(X.shape), expected, tolerance)
            np.testing.assert_array_equal(counts, expected_counts.astype(np.int32), strict=True)

    @on(BEST)
    def test_router_tells_apart_what_tf32_would_not(self, kernel):
        block = random_block((32, 16, 8, 1))
        block.router.kernel.set_value(np.tile(1 + np.arange(8, dtype=F32) * 2**-16, (32, 1)))
        x = np.ones((256, 32), F32)
        _, counts = kernel.run(lambda block, x: block(x, return_counts=True), block, x)
        self.assertEqual(counts.tolist(), [0] * 7 + [256])

    @on(CPU[:1])
    def test_initializes_splits_and_merges(self, kernel):
        options = {"transposed": True, "router_bias": True, "bias_init": jax.nn.initializers.ones}
        block = MoE(*SIZES, rngs=nnx.Rngs(0), **options)
        variables = jax.jit(linen.MoE(*SIZES, **options).init)(jax.random.key(0), X)
        shapes = [jax.tree.map(jnp.shape, p) for p in (params_of(block), variables["params"])]
        self.assertEqual(*shapes)
        for params in params_of(block), variables["params"]:
            gate_up, down = (np.asarray(params["experts"][name]) for name in ("gate_up", "down"))
            self.assertAlmostEqual(gate_up.std(), 32**-0.5, delta=0.01)
            self.assertAlmostEqual(down.std(), 16**-0.5, delta=0.01)
            self.assertFalse(np.array_equal(gate_up[0], gate_up[1]))
            np.testing.assert_array_equal(params["router"]["bias"], np.ones(8))
        self.assertIs(block.experts().down, block.experts.down.get_value())
        y = nnx.jit(lambda block, x: block(x))(nnx.merge(*nnx.split(block)), X)
        expected, _ = expected_block(params_of(block), X, **options)
        assert_rows_close(y, expected, kernel.tolerance(F32))

    @on(CPU[:1])
    def test_orbax_saves_and_restores(self, _):
        block = jax.device_put(random_block(param_dtype=BF16, **EVERY_PART))
        folder = Path(self.enterContext(tempfile.TemporaryDirectory())) / "block"
        graph, shapes = nnx.split(
            nnx.eval_shape(lambda: MoE(*SIZES, param_dtype=BF16, rngs=nnx.Rngs(1), **EVERY_PART))
        )
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder, nnx.state(block))
            checkpointer.wait_until_finished()
            restored = nnx.merge(graph, checkpointer.restore(folder, shapes))
        jax.tree.map(assert_same_bits, restored, block)

    @parameterized.parameters(
        ({"num_groups": 3}, ValueError, "num_groups must divide"),
        ({"renormalise": False}, TypeError, "renormalise"),
        ({"shared_gate": True}, ValueError, "shared_gate needs a shared expert"),
        ({"shared_size": 1.5}, TypeError, "shared_size must be a Python integer"),
        ({"num_layers": 0}, ValueError, "num_layers must be at least 1"),
        ({"gated": "no"}, TypeError, "gated must be True or False"),
        ({"activation": "swiglu"}, ValueError, "activation kind must be one of"),
    )
    def test_bad_options(self, options, error, message):
        for make in random_block, functools.partial(linen.MoE, *SIZES):
            with self.assertRaisesRegex(error, message):
                make(**options)

    @parameterized.parameters(
        (None, {"x": X[:, 1:]}, ValueError, r"x must have shape \(12, 32\)"),
        (None, {"x": X.astype(int)}, TypeError, "x must have a floating-point dtype"),
        (None, {"mask": X > 0}, ValueError, r"mask must have shape \(12,\)"),
        (None, {"mask": X[:, 0]}, TypeError, "mask must have a boolean or integer dtype"),
        (None, {"layer": 0}, ValueError, "layer must be given for a stack of layers, and only"),
        (2, {}, ValueError, "layer must be given for a stack of layers"),
        (2, {"layer": 2}, ValueError, "layer must be from 0 to 1"),
        (2, {"layer": 0.5}, TypeError, "layer must be an integer"),
    )
    def test_bad_calls(self, layers, call, error, message):
        with self.assertRaisesRegex(error, message):
            jax.eval_shape(lambda block: block(**{"x": X} | call), random_block(num_layers=layers))


def scan_nnx(block, _, x):
    @nnx.scan(in_axes=(None, nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    def step(block, x, layer):
        return x, block(x, layer=layer)

    return step(block, x, jnp.arange(3))[1]


def scan_linen(_, params, x):
    def step(block, x, layer):
        return x, block(x, layer=layer)

    scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
    module = linen.MoE(32, 2048, 8, 2, num_layers=3, **EVERY_PART)
    return module.apply({"params": params}, x, jnp.arange(3), method=scan)[1]


class StackTest(parameterized.TestCase):
    @on(BEST, {"nnx": scan_nnx, "linen": scan_linen})
    def test_scan_copies_no_experts(self, kernel, scan):
        block = random_block((32, 2048, 8, 2), num_layers=3, **EVERY_PART)
        params = params_of(block)
        with jax.default_matmul_precision("highest"):
            compiled = kernel.compile(scan, block, params, X)
        layers = [jax.tree.map(lambda array, i=i: array[i], params) for i in range(3)]
        expected = oracle.stack(expected_block(layer, X)[0] for layer in layers)
        tolerance = kernel.tolerance(F32, 2048, full_precision=True)
        assert_rows_close(compiled(block, params, X), expected, tolerance)
        makers = re.findall(r"= f32\[[\d,]*(?:32,2048|2048,32)\]\S* ([\w-]+)\(", compiled.as_text())
        self.assertContainsSubset(makers, {"parameter", "get-tuple-element", "bitcast"})
        self.assertIn("parameter", makers)

    @on(CPU[:1])
    def test_blocks_stacked_by_vmap(self, kernel):
        make = nnx.vmap(lambda key: MoE(*SIZES, rngs=nnx.Rngs(key)))
        stack = nnx.jit(make)(jax.random.split(jax.random.key(0), 2))
        expected, _ = expected_block(jax.tree.map(lambda array: array[1], params_of(stack)), X)
        assert_rows_close(stack(X, layer=1), expected, kernel.tolerance(F32))


class PartitioningTest(parameterized.TestCase):
    OPTIONS = EVERY_PART | {"transposed": True, "num_layers": 2}
    INIT = staticmethod(jax.nn.initializers.constant(0.5))
    SPECS = {
        "router": {"kernel": P(None, None, None), "bias": P(None, None)},
        "selection_bias": P(None, None),
        "shared_gate": {"kernel": P(None, None, None)},
    } | {
        part: {
            **dict.fromkeys(("gate", "up"), P(None, e, "tp", None)),
            **dict.fromkeys(("gate_bias", "up_bias"), P(None, e, "tp")),
            "down": P(None, e, None, "tp"),
            "down_bias": P(None, e, None),
        }
        for part, e in (("experts", "ep"), ("shared_expert", None))
    }

    def check(self, kernel, mesh, call, params):
        """`call(params, x)` is right, and sends nothing larger than the tokens."""
        expected, counts = expected_block(
            jax.tree.map(lambda array: array[1], params), X, MASK, **self.OPTIONS
        )
        args = place(mesh, (params, X, MASK), (self.SPECS, P("ep"), P("ep")))
        compiled = kernel.compile(call, *args)
        y, actual_counts = compiled(*args)
        assert_rows_close(y, expected, kernel.tolerance(F32))
        np.testing.assert_array_equal(actual_counts, counts)
        self.assertLessEqual(max(size for _, size in collectives(compiled)), X.size)

    @on(CPU[:1], {"auto": AUTO, "explicit": EXPLICIT})
    def test_nnx(self, kernel, kind):
        init = nnx.with_partitioning(self.INIT, ("ep", None, "tp"))
        mesh = mesh_of(kind, ep=4, tp=2)
        with jax.set_mesh(mesh):
            make = nnx.jit(lambda: MoE(*SIZES, kernel_init=init, rngs=nnx.Rngs(0), **self.OPTIONS))
            graph, state = nnx.split(make())
            self.assertEqual(nnx.to_pure_dict(nnx.get_partition_spec(state)), self.SPECS)
            self.assertEqual(state["experts"]["up"][...].addressable_data(0).shape, (2, 2, 8, 32))

            def call(params, x, mask):
                return nnx.merge(graph, params)(x, mask=mask, layer=1, return_counts=True)

            self.check(kernel, mesh, call, params_of(random_block(**self.OPTIONS)))

    @on(CPU[:1])
    def test_linen_with_logical_names(self, kernel):
        init = nn.with_logical_partitioning(self.INIT, ("expert", "embed", "mlp"))
        module, mesh = linen.MoE(*SIZES, kernel_init=init, **self.OPTIONS), mesh_of(ep=4, tp=2)
        boxes = jax.eval_shape(lambda: module.init(jax.random.key(0), X, layer=0))["params"]
        rules = [("expert", "ep"), ("mlp", "tp")]
        self.assertEqual(nn.logical_to_mesh(nn.get_partition_spec(boxes), rules), self.SPECS)

        def call(params, x, mask):
            boxed = {"params": nn.meta.replace_boxed(boxes, params)}
            return module.apply(boxed, x, mask=mask, layer=1, return_counts=True)

        with jax.set_mesh(mesh), nn.logical_axis_rules(rules):
            self.check(kernel, mesh, call, params_of(random_block(**self.OPTIONS)))

    def test_names_that_do_not_fit(self):
        def init(**initializers):
            named = {k: nn.with_partitioning(self.INIT, v) for k, v in initializers.items()}
            jax.eval_shape(linen.MoE(*SIZES, use_bias=True, **named).init, jax.random.key(0), X)

        with self.assertRaisesRegex(ValueError, r"kernel_init must name the three axes \[E, H, I"):
            init(kernel_init=(None, "tp"))
        with self.assertRaisesRegex(ValueError, "bias_init must name no axes"):
            init(bias_init=("tp",))
        with self.assertWarnsRegex(UserWarning, "Pass fused=False"):
            init(kernel_init=(None, None, "tp"))
