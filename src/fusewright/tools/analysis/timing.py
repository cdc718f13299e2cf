"""Times a model and its kernels, and sets them against the device's roofline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.plan.launches import Launch
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.kernels import KernelFacts, kernels_of
from fusewright.tools.analysis.roofline import Roofline

PERCENTILES = 50, 90, 99


@dataclass(frozen=True)
class Samples:
    seconds: Sequence[float]

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def summary(self) -> dict[str, float]:
        ranks = {f"p{each}": float(np.percentile(self.seconds, each)) for each in PERCENTILES}
        mean = float(np.mean(self.seconds))
        return {"min": min(self.seconds), **ranks, "max": max(self.seconds), "mean": mean}


@dataclass(frozen=True)
class TimedKernel:
    facts: KernelFacts
    seconds: float  # the median of one launch

    def least_seconds(self, roofline: Roofline) -> float:
        return roofline.least_seconds(self.facts.launch.traffic, self.facts.flops, self.facts.unit)

    def bound(self, roofline: Roofline) -> str:
        return roofline.bound(self.facts.launch.traffic, self.facts.flops, self.facts.unit)

    def share(self, roofline: Roofline) -> float | None:
        is_known = self.facts.is_exact and self.seconds > 0
        return self.least_seconds(roofline) / self.seconds if is_known else None


def time_kernels(compilation: Compilation, repeats: int) -> list[TimedKernel]:
    seconds = compilation.sized.time_launches(compilation.tensors, repeats)
    launches = (launch for compiled in compilation.plans for launch in compiled.plan.launches)
    times: defaultdict[Launch, list[float]] = defaultdict(list)
    for launch, each in zip(launches, seconds, strict=True):
        times[launch].append(each)
    return [TimedKernel(k, float(np.mean(times[k.launch]))) for k in kernels_of(compilation)]
