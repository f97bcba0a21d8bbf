"""`route` against the oracle."""

import functools

import numpy as np
from absl.testing import parameterized

import jax_moe
import oracle
from harness import BEST, BF16, F16, F32, PLAIN_JAX, normal, on

# A backend's router is the same whichever kernel multiplies its matrices.
ROUTERS = [*BEST, PLAIN_JAX]
SCORES = {score: score for score in ("softmax", "sigmoid", "sqrt_softplus")}
GROUPED = {"num_groups": 8, "top_groups": 4}
BIASED = {"bias": np.zeros(64, F32), **GROUPED}
MANY = 4001  # Tokens enough that several share a warp on a GPU.

# Tokens, experts, top k, dtype, whether there is a bias, and options.
CORE_PATHS = {
    "mixtral": (1, 8, 2, BF16, False, {}),
    "qwen3": (300, 128, 8, F16, False, {}),
    "deepseek_v3": (70, 256, 8, F32, True, {"score": "sigmoid", "scale": 2.5, **GROUPED}),
    "many_tokens": (MANY, 48, 9, F32, True, {"num_groups": 4, "top_groups": 2}),
    "2000_experts": (9, 2000, 40, F32, False, {"renormalize": False}),
}
CASES = {
    "deepseek_v2": (
        70,
        160,
        6,
        F32,
        False,
        {"renormalize": False, "group_score": "max", **GROUPED},
    ),
    "groups_without_bias": (70, 48, 5, F32, False, {"score": "sigmoid", **GROUPED}),
    "groups_of_one": (70, 8, 3, F32, True, GROUPED),
    "all_of_the_top_groups": (70, 24, 12, F32, True, GROUPED),
    "100_groups": (20, 300, 9, F32, True, {"num_groups": 100, "top_groups": 40}),
    "one_expert_with_bias": (5, 1, 1, F32, True, {}),
    "k_is_e": (33, 70, 70, F32, False, {}),
    "33_experts": (5000, 33, 3, BF16, False, {"scale": -0.5}),
    "24_experts": (70, 24, 5, F16, False, {"renormalize": False, "scale": 2.0}),
    "256_experts": (70, 256, 8, BF16, False, {}),
    "kimi_k2": (70, 384, 8, F32, True, {"score": "sigmoid", "scale": 2.8}),
    "llama4": (70, 16, 1, BF16, False, {"score": "sigmoid", "renormalize": False}),
    "groups_of_8": (70, 64, 6, F32, False, {"score": "sigmoid", **GROUPED}),
    "five_groups": (70, 80, 6, F32, True, {"score": "sigmoid", "num_groups": 5, "top_groups": 2}),
    "most_experts": (3, 16384, 4, F32, False, {}),
} | {
    f"{score}_{renormalize=}_{biased=}": (
        *(40, 60, 4, F32, biased),
        {"score": score, "renormalize": renormalize},
    )
    for score in SCORES
    for renormalize in (False, True)
    for biased in (False, True)
}


def run(kernel, logits, top_k, bias=None, **options):
    route = functools.partial(jax_moe.route, top_k=top_k, **options)
    return kernel.run(lambda logits, bias: route(logits, bias=bias), logits, bias)


class RouteTest(parameterized.TestCase):
    def check(self, kernel, logits, top_k, **options):
        ids, weights = run(kernel, logits, top_k, **options)
        self.assertEqual((ids.dtype, weights.dtype), (np.int32, np.float32))
        expected_ids, expected_weights, margin = oracle.route(logits, top_k, **options)
        clear = margin > 1e-6
        self.assertGreater(clear.mean(), 0.8)
        np.testing.assert_array_equal(ids[clear], expected_ids[clear])
        np.testing.assert_allclose(weights[clear], expected_weights[clear], rtol=1e-5)
        return ids

    def check_case(self, kernel, tokens, experts, top_k, dtype, biased, options):
        rng = np.random.default_rng(0)
        bias = normal(rng, experts, dtype, 0.1) if biased else None
        self.check(kernel, normal(rng, (tokens, experts), dtype, 2), top_k, bias=bias, **options)

    @on(ROUTERS, CORE_PATHS)
    def test_core_path(self, kernel, case):
        self.check_case(kernel, *case)

    @on(ROUTERS, CASES)
    def test_option(self, kernel, case):
        self.check_case(kernel, *case)

    @on(BEST, {name: case for name, case in CASES.items() if case[1] <= 300})
    def test_option_on_many_tokens(self, kernel, case):
        self.check_case(kernel, MANY, *case[1:])

    @on(ROUTERS, {"plain": {}, "grouped": BIASED, "sigmoid": {"score": "sigmoid", **BIASED}})
    def test_rows_that_are_not_finite(self, kernel, options):
        clean = normal(np.random.default_rng(0), (MANY, 64), F32)
        logits = clean.copy()
        logits[1], logits[3], logits[5, 9], logits[7], logits[9, 40] = (
            *(np.nan, -np.inf),
            *(np.inf, np.inf, np.nan),
        )
        ids, weights = run(kernel, logits, 6, **options)
        for row in ids[:12].tolist():
            self.assertLen(set(row) & set(range(64)), 6)
        self.assertTrue(np.isnan(weights[1]).all())
        expected_ids, expected_weights, _ = oracle.route(clean, 6, **options)
        np.testing.assert_array_equal(ids[:12:2], expected_ids[:12:2])
        np.testing.assert_allclose(weights[:12:2], expected_weights[:12:2], rtol=1e-5)

    @on(ROUTERS, SCORES)
    def test_scores_that_underflow_or_saturate(self, kernel, score):
        logits = np.float32([[-100], [-200], [1e4], [40]]) + np.float32([0, 1, 0, 2, 1, 0])
        logits[0] = -100
        self.check(kernel, logits, 3, score=score)

    @on(ROUTERS)
    def test_masked_experts_get_no_weight(self, kernel):
        self.check(kernel, np.float32([[-np.inf, 1, -np.inf, 0]]), 3)

    @on(ROUTERS)
    def test_negative_scores_stay_in_the_winning_groups(self, kernel):
        rng = np.random.default_rng(0)
        logits, bias = normal(rng, (50, 64), F32), normal(rng, 64, F32, 0.1) - 5
        ids = self.check(kernel, logits, 8, score="sigmoid", bias=bias, num_groups=8, top_groups=2)
        self.assertLessEqual(max(len(set(row // 8)) for row in ids), 2)

    @on(ROUTERS)
    def test_best_experts_above_255(self, kernel):
        logits = normal(np.random.default_rng(0), (20, 512), F32)
        logits[:, 256:] += 8
        self.assertGreater(self.check(kernel, logits, 10).min(), 255)

    @on(ROUTERS, {"plain": {}, "biased": {"bias": np.ones(96, F32)}, "grouped": GROUPED})
    def test_ties_go_to_the_lowest_index(self, kernel, options):
        logits = np.zeros((2, 96), F32)
        logits[1, ::2] = -0.0
        ids, weights = run(kernel, logits, 40, **options)
        np.testing.assert_array_equal(ids, [range(40)] * 2)
        np.testing.assert_array_equal(run(kernel, logits, 7, **options)[0], [range(7)] * 2)
        np.testing.assert_allclose(weights, 1 / 40, rtol=1e-5)
