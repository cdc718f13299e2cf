"""All that `bench` measures of a compiled model, and of a peer beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusewright.session.executable import wall_times
from fusewright.session.program import Program
from fusewright.tools.analysis import onnx_runtime
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.kernels import Totals, kernels_of
from fusewright.tools.analysis.roofline import Roofline
from fusewright.tools.analysis.verification import Verification
from fusewright.tools.tolerance import Comparison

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
class Benchmark(Totals):
    device: str
    repeats: int
    call: Samples  # from arrays on the host to arrays on the host
    launches: Samples  # without copies

    def share(self, roofline: Roofline) -> float | None:
        """The least time of each launch, added up, over that of the whole run."""
        if not (self.kernels and all(each.is_exact for each in self.kernels)):
            return None
        least = sum(roofline.least_seconds(each) * each.count for each in self.kernels)
        return least / self.launches.median if self.launches.median else None


@dataclass(frozen=True)
class Rival:
    version: str
    provider: str
    call: Samples
    outputs: dict[str, Comparison]  # ours against its


def benchmark(compilation: Compilation, repeats: int) -> Benchmark:
    run = partial(Program(compilation.executable).run, compilation.feeds)
    call = Samples(wall_times(run, repeats))
    launches = Samples(compilation.sized.time_runs(compilation.tensors, repeats))
    kernels = kernels_of(compilation, repeats)
    return Benchmark(kernels, compilation.device.name, repeats, call, launches)


def rival(compilation: Compilation, session: onnx_runtime.Session, repeats: int) -> Rival:
    """Time it last: its threads go on spinning after a run."""
    ours, feeds = Verification(compilation, None), onnx_runtime.native(compilation.feeds)
    outputs = ours.compare(ours.outputs, session.run(feeds))
    call = Samples(wall_times(partial(session.run, feeds), repeats))
    return Rival(session.version, session.provider, call, outputs)
