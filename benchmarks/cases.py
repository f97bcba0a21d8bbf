"""The shapes and inputs that every contender is measured on, and the work they cannot avoid."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

# Weights are rotated through this many bytes, so that no cache holds them.
COLD_BYTES = {"gpu": 8e8, "cpu": 2e9}


class Work(NamedTuple):
    flops: float
    bytes: float


@dataclasses.dataclass(frozen=True)
class Random:
    """Stands for an array of normal values, which each framework makes on its own device."""

    shape: tuple[int, ...]
    dtype: str
    scale: float = 1.0
    copy: int = 0  # Tells apart arrays that must lie in different memory.
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray  # Applies before the scale.

    def period(self) -> np.ndarray:
        """The values that the array repeats; no more than it has."""
        return self.convert(_normal_values()[: math.prod(self.shape)]) * np.float32(self.scale)


@functools.cache
def _normal_values() -> np.ndarray:
    # A prime count, so that no two rows or experts start at the same value.
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32)


@dataclasses.dataclass(frozen=True)
class Cell:
    """A row of a table. Its steps run back to back, as a model's layers do."""

    device: str
    dtype: str

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def group(self) -> Any:
        """Cells of one group share their weights, and so a worker process."""
        return None

    def label(self) -> dict[str, Any]:
        return dict(list(dataclasses.asdict(self).items())[2:])

    def work(self) -> Work:
        """Of one step, on average."""
        raise NotImplementedError

    def copies(self, size: float) -> int:
        """Of `size` bytes, for none to stay in a cache."""
        return math.ceil(COLD_BYTES[self.device] / size)

    def laps(self, steps: list[Any]) -> list[Any]:
        """`steps`, repeated until a GPU needs longer to run them than the host to send them."""
        if self.device != "gpu":
            return steps
        seconds = len(steps) * (self.work().bytes / 4e12 + 1.2e-6)
        return steps * math.ceil(3e-4 / seconds)

    def matrices(
        self, stack: tuple[int, ...], size_in: int, size_out: int, transposed: bool, copy: int
    ) -> Any:
        shape = (size_out, size_in) if transposed else (size_in, size_out)
        return Random(stack + shape, self.dtype, size_in**-0.5, copy)


def route(logits: np.ndarray, top_k: int) -> tuple[np.ndarray, np.ndarray]:
    """The best experts, and the softmax among them."""
    left, ids = logits.copy(), np.empty((*logits.shape[:-1], top_k), np.int32)
    for rank in range(top_k):  # Much quicker than a stable sort.
        ids[..., rank] = left.argmax(-1)
        np.put_along_axis(left, ids[..., rank, None], -np.inf, -1)
    best = np.take_along_axis(logits, ids, -1)
    weights = np.exp(best - best[..., :1])
    return ids, weights / weights.sum(-1, keepdims=True)


class Layer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    @property
    def expert_params(self) -> int:
        return 3 * self.hidden * self.intermediate


LAYERS = {
    "granite-1b": Layer(32, 8, 1024, 512),
    "qwen3-30b": Layer(128, 8, 2048, 768),
    "deepseek-v3-tp8": Layer(256, 8, 7168, 256),
    "mixtral-8x7b": Layer(8, 2, 4096, 14336),
    "olmoe-7b": Layer(64, 8, 2048, 1024),
    "deepseek-v2-lite": Layer(64, 6, 2048, 1408),
    "gpt-oss-20b": Layer(32, 4, 2880, 2880),
    "qwen3-next-80b": Layer(512, 10, 2048, 512),
    "llama4-scout-tp8": Layer(16, 1, 5120, 1024),
    "glm-4.5-air-tp8": Layer(128, 8, 4096, 176),
}
USUAL_LAYERS = list(LAYERS)[:4]
USUAL_SKEW = 0.5


def _logits(sizes: Layer, tokens: int, skew: float, steps: int) -> np.ndarray:
    rng = np.random.default_rng(tokens)
    popularity = skew * rng.standard_normal((steps, 1, sizes.experts))
    return (popularity + rng.gumbel(size=(steps, tokens, sizes.experts))).astype(np.float32)


@functools.cache
def _routings(sizes: Layer, tokens: int, skew: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    return route(_logits(sizes, tokens, skew, steps), sizes.top_k)


@dataclasses.dataclass(frozen=True)
class MoeCell(Cell):
    layer: str
    tokens: int
    # The spread of the experts' log popularity: 0 is uniform, and 1000 gives every token the same.
    skew: float = USUAL_SKEW

    @property
    def group(self) -> str | None:
        return self.layer

    @property
    def sizes(self) -> Layer:
        return LAYERS[self.layer]

    @property
    def steps(self) -> int:
        """More where a step is short, so that dispatching the sequence costs next to nothing."""
        if self.tokens > 256:
            flops = 2 * self.tokens * self.sizes.top_k * self.sizes.expert_params
            return 8 if self.device == "gpu" and flops < 3e11 else 2
        experts = min(self.tokens * self.sizes.top_k, self.sizes.experts)
        params = experts * self.sizes.expert_params
        if self.device == "cpu":  # No more than keep 8-bit weights cold.
            return min(max(self.copies(params), 2), 64)
        return 64 if params < 75e6 else 8

    def logits(self) -> np.ndarray:
        """Seeded, `[steps, tokens, experts]`."""
        return _logits(self.sizes, self.tokens, self.skew, self.steps)

    @property
    def routings(self) -> tuple[np.ndarray, np.ndarray]:
        """The logits' ids and weights, each `[steps, tokens, top_k]`."""
        return _routings(self.sizes, self.tokens, self.skew, self.steps)

    def first_routing(self) -> tuple[np.ndarray, np.ndarray]:
        return route(self.logits()[0], self.sizes.top_k)

    def used_experts(self) -> float:
        return float(np.mean([np.unique(ids).size for ids in self.routings[0]]))

    def expert_bytes(self) -> int:
        return self.sizes.expert_params * self.itemsize

    def work(self) -> Work:
        sizes = self.sizes
        tokens_bytes = 2 * self.tokens * sizes.hidden * self.itemsize
        return Work(
            2 * self.tokens * sizes.top_k * sizes.expert_params,
            self.used_experts() * self.expert_bytes() + tokens_bytes,
        )

    def inputs(self, transposed: bool) -> list[tuple[Any, ...]]:
        """Each step's `(x, ids, weights, gate_up, down)`."""
        experts, _, hidden, intermediate = self.sizes
        copies = self.copies(experts * self.expert_bytes())
        return [
            (
                Random((self.tokens, hidden), self.dtype),
                ids,
                weights,
                self.matrices((experts,), hidden, 2 * intermediate, transposed, step % copies),
                self.matrices((experts,), intermediate, hidden, transposed, step % copies),
            )
            for step, (ids, weights) in enumerate(zip(*self.routings, strict=True))
        ]


@dataclasses.dataclass(frozen=True)
class RaggedCell(MoeCell):
    """One of a layer's two products, "gate_up" or "down", on rows sorted by expert."""

    projection: str = "gate_up"

    @property
    def widths(self) -> tuple[int, int]:
        _, _, hidden, intermediate = self.sizes
        return (intermediate, hidden) if self.projection == "down" else (hidden, 2 * intermediate)

    def work(self) -> Work:
        rows, matrix = self.tokens * self.sizes.top_k, math.prod(self.widths)
        elements = self.used_experts() * matrix + rows * sum(self.widths)
        return Work(2 * rows * matrix, elements * self.itemsize)

    def inputs(self, transposed: bool) -> list[tuple[Any, ...]]:
        """Each step's `(lhs, rhs, group_sizes)`."""
        return [
            (
                Random((ids.size, self.widths[0]), self.dtype),
                down if self.projection == "down" else gate_up,
                np.bincount(ids.ravel(), minlength=self.sizes.experts).astype(np.int32),
            )
            for _, ids, _, gate_up, down in super().inputs(transposed)
        ]


@dataclasses.dataclass(frozen=True)
class RouteCell(MoeCell):
    """A layer's routing alone, from float32 logits."""

    @property
    def group(self) -> None:
        return None

    @property
    def steps(self) -> int:
        return 64 if self.tokens <= 256 and self.device == "cpu" else 16

    def work(self) -> Work:
        return Work(0, 4 * self.tokens * (self.sizes.experts + 2 * self.sizes.top_k))


@dataclasses.dataclass(frozen=True)
class LoraCell(Cell):
    """Both products of a batch of adapters. Each step's output is the next one's input.

    Every step has the same adapters, which stay in the cache where they fit.
    """

    rank: int
    adapters: int
    tokens: int
    hidden: ClassVar[int] = 4096

    @property
    def group(self) -> int:
        return self.rank

    @property
    def steps(self) -> int:
        if self.device != "gpu":
            return 4
        # As lists, many adapters are hundreds of arguments, which take the host long to pass.
        return 32 if self.tokens <= 256 else 16 if self.adapters > 64 else 4

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return np.random.default_rng(0).integers(self.adapters, size=self.tokens, dtype=np.int32)

    def factors(self, stack: tuple[int, ...], copy: int) -> tuple[Random, Random]:
        return (
            self.matrices(stack, self.hidden, self.rank, False, copy),
            self.matrices(stack, self.rank, self.hidden, False, copy),
        )

    def products(self) -> list[tuple[Random, Random, Random]]:
        """`(x, a, b)` for each adapter that has tokens."""
        return [
            (Random((count, self.hidden), self.dtype, copy=i), *self.factors((), i))
            for i, count in enumerate(np.unique(self.ids, return_counts=True)[1].tolist())
        ]

    def work(self) -> Work:
        elements = 2 * self.hidden * (np.unique(self.ids).size * self.rank + self.tokens)
        return Work(4 * self.tokens * self.hidden * self.rank, elements * self.itemsize)


@dataclasses.dataclass(frozen=True)
class RowsCell(Cell):
    operation: str
    rows: int
    length: int

    @property
    def group(self) -> str:
        return self.operation

    def work(self) -> Work:
        size = self.rows * self.length * self.itemsize
        return Work(0, size + (size if self.operation == "softmax" else 4 * self.rows))

    def inputs(self) -> list[tuple[Random]]:
        # On the CPU, making one step wait for another would cost a pass over the array.
        copies = self.copies(self.rows * self.length * self.itemsize)
        steps = min(max(copies, 2), 32) if self.device == "gpu" else 1
        shape = self.rows, self.length
        return self.laps([(Random(shape, self.dtype, copy=i),) for i in range(steps)])
