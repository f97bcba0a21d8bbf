"""Layers whose sizes choose each of the CPU's ways to cut a product."""

from absl.testing import parameterized

from cpu_processes import NARROW
from harness import CPU, on
from layers import Layer, both_orientations

LAYERS = both_orientations(
    {
        "rows_packed_in_chunks": Layer(100, 2, 2, 7168, 64),
        "bands_shortened_to_pack_at_once": Layer(384, 1, 1, 2880, 1024),
        "narrow": NARROW,
        "one_row_past_a_strip": Layer(17, 2, 2, 64, 32),
    }
)


class BlockingTest(parameterized.TestCase):
    @on(CPU, LAYERS)
    def test_layer(self, kernel, layer):
        layer.check(kernel)
