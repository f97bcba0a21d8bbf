"""Layers whose sizes choose each of the CPU's ways to cut a product."""

from absl.testing import parameterized

from cpu_processes import NARROW
from harness import CPU, F16, F32, on
from layers import Layer, both_orientations

LAYERS = both_orientations(
    {
        "rows_packed_in_chunks": Layer(100, 2, 2, 7168, 64),
        "bands_shortened_to_pack_at_once": Layer(384, 1, 1, 2880, 1024),
        "narrow": NARROW,
        "one_column": NARROW.but(tokens=1, hidden=1001, intermediate=1, dtype=F16),
        "three_columns": NARROW.but(tokens=3, hidden=333, intermediate=3, dtype=F32),
        "twelve_columns": NARROW.but(tokens=4, hidden=75, intermediate=12),
        "five_rows_streamed": Layer(5, 1, 1, 301, 45),
        "seven_rows_streamed": Layer(7, 1, 1, 301, 45, dtype=F16),
        "eleven_rows_streamed": Layer(11, 1, 1, 301, 45),
        "one_row_past_a_strip": Layer(17, 2, 2, 64, 32),
    }
)


class BlockingTest(parameterized.TestCase):
    @on(CPU, LAYERS)
    def test_layer(self, kernel, layer):
        layer.check(kernel)
