"""A few kernels at real sizes on the whole chip, timed beside the roofline that it measures."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusewright import passes
from fusewright.core.dtypes import Array, DType
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.ops.attention import attend, attention_scores
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.targets import Target
from fusewright.target.chip import Chip
from fusewright.tools.analysis import roofline
from fusewright.tools.analysis.kernels import unit_of
from fusewright.tools.check.case import Case, Facts, judged, kernel_facts
from fusewright.tools.check.graphs import Draws, Workload, built

_REPEATS = 10
_DISTINCT = 1_000_003  # random values, which then repeat; a prime, so that no two rows are alike
_SAMPLES = 16  # rows that are held against the reference


@dataclass(frozen=True)
class SpeedTrial:
    """`function` takes arrays of these shapes, and the result's rows are those of the first."""

    function: Callable[..., b.Proxy]
    dtypes: tuple[DType, ...]
    shapes: tuple[tuple[int, ...], ...]
    flops: int

    def facts(self) -> Facts:
        return {
            "operands": [f"{d}{list(x)}" for d, x in zip(self.dtypes, self.shapes, strict=True)]
        }

    def arrays(self) -> list[Array]:
        draw, pairs = Draws(), zip(self.dtypes, self.shapes, strict=True)
        return [np.resize(draw(_DISTINCT, dtype=dtype), shape) for dtype, shape in pairs]

    def workload(self, first: Array, *others: Array) -> Workload:
        return built(lambda x: self.function(x, *map(b.constant, others)), first)

    def run(self, target: Target) -> Facts:
        first, *others = self.arrays()
        chip, device = target.chip, target.open()
        graph, feeds, _ = self.workload(first, *others)
        compiled = CompiledPlan(passes.plan(graph, chip), chip)
        loaded, launches = device.load(compiled), compiled.plan.launches
        rows = np.s_[..., :: first.shape[-2] // _SAMPLES + 1, :]
        sample, sample_feeds, _ = self.workload(first[rows], *others)
        got = {name: np.asarray(each)[rows] for name, each in loaded.run(feeds).items()}
        facts = judged(got, evaluate(sample, sample_feeds))
        times = loaded.time_launches(feeds, _REPEATS)
        unit = unit_of(launches[int(np.argmax(times))].kernel)
        roofs = roofline.measure(device, chip, [unit])
        seconds, traffic = sum(times), sum(each.traffic for each in launches)
        least = traffic / roofs.bandwidth, self.flops / roofs.peaks[unit]
        is_compute = least[1] > least[0]
        speed = {
            "seconds": seconds,
            "bound": str(unit) if is_compute else "memory",
            "per_second": (self.flops if is_compute else traffic) / seconds,
            "roofline": roofs.peaks[unit] if is_compute else roofs.bandwidth,
        }
        return facts | {"kernels": kernel_facts(compiled), "speed": speed}


def _copy(x: b.Proxy) -> b.Proxy:
    return -x


def _linear(x: b.Proxy, weights: b.Proxy) -> b.Proxy:
    wide = DType.I32 if x.dtype.is_integer else DType.F16 if x.dtype.bits == 8 else x.dtype
    return b.matmul(x.cast(wide), b.transpose(weights.cast(wide), (1, 0)))


def _attention(q: b.Proxy, k: b.Proxy, v: b.Proxy) -> b.Proxy:
    return attend(attention_scores(q, k, None), v)


def _product(a: DType, m: int, size: int, weights: DType | None = None) -> SpeedTrial:
    return SpeedTrial(_linear, (a, weights or a), ((m, size), (size, size)), 2 * m * size * size)


def speed_cases(chip: Chip) -> Iterator[Case]:
    is_gpu = chip.lanes > 1
    dtype, size, tokens = (DType.F16, 4096, 4096) if is_gpu else (DType.F32, 1024, 512)
    heads = 1, 16, tokens, 128
    trials = {
        "copy": SpeedTrial(_copy, (DType.F32,), ((8192, 4096),), 0),
        f"matvec-{dtype}": _product(dtype, 1, 8192 if is_gpu else 4096),
        f"gemm-{dtype}": _product(dtype, size, size),
        "gemm-i8": _product(DType.I8 if is_gpu else DType.U8, size, size, DType.I8),
    }
    for each in [x.operand for x in chip.atoms if x.operand.is_float and x.operand.bits == 8][:1]:
        trials[f"gemm-{each}"] = _product(each, size, size)
    flops = 4 * 16 * tokens * tokens * 128
    trials[f"attention-{dtype}"] = SpeedTrial(_attention, (dtype,) * 3, (heads,) * 3, flops)
    for name, trial in trials.items():
        yield Case(f"speed/{name}", partial(lambda made: made, trial), is_timed=True)
