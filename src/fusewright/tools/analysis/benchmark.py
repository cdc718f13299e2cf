"""All that `bench` measures of a compiled model, and of a peer beside it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from fusewright.session.executable import wall_times
from fusewright.session.program import Program
from fusewright.tools.analysis import onnx_runtime, timing
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.roofline import Roofline
from fusewright.tools.analysis.timing import Samples, TimedKernel
from fusewright.tools.analysis.verification import Verification
from fusewright.tools.tolerance import Comparison


@dataclass(frozen=True)
class Benchmark:
    device: str
    repeats: int
    call: Samples  # from arrays on the host to arrays on the host
    launches: Samples  # without copies
    kernels: list[TimedKernel]

    @property
    def traffic(self) -> int:
        return sum(each.facts.launch.traffic * each.facts.count for each in self.kernels)

    @property
    def flops(self) -> int:
        return sum(each.facts.flops * each.facts.count for each in self.kernels)

    def share(self, roofline: Roofline) -> float | None:
        """The least time of each launch, added up, over that of the whole run."""
        if not (self.kernels and all(each.facts.is_exact for each in self.kernels)):
            return None
        least = sum(each.least_seconds(roofline) * each.facts.count for each in self.kernels)
        return least / self.launches.median if self.launches.median else None


@dataclass(frozen=True)
class Rival:
    version: str
    provider: str
    call: Samples
    outputs: dict[str, Comparison]  # ours against its


def benchmark(compilation: Compilation, repeats: int) -> Benchmark:
    call = Samples(
        wall_times(partial(Program(compilation.executable).run, compilation.feeds), repeats)
    )
    launches = Samples(compilation.sized.time_runs(compilation.tensors, repeats))
    kernels = timing.time_kernels(compilation, repeats)
    return Benchmark(compilation.device.name, repeats, call, launches, kernels)


def rival(compilation: Compilation, session: onnx_runtime.Session, repeats: int) -> Rival:
    """Time it last: its threads go on spinning after a run."""
    ours, feeds = Verification(compilation, None), onnx_runtime.native(compilation.feeds)
    outputs = ours.compare(ours.outputs, session.run(feeds))
    call = Samples(wall_times(partial(session.run, feeds), repeats))
    return Rival(session.version, session.provider, call, outputs)
