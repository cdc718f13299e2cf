"""All that `bench` measures, under the keys of its JSON. docs/command-line.md describes them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusewright.session.plans import wall_times
from fusewright.session.program import Program
from fusewright.tools.analysis import onnx_runtime
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.inspection import Inspection
from fusewright.tools.analysis.kernels import KernelFacts
from fusewright.tools.analysis.roofline import Roofline
from fusewright.tools.analysis.verification import Verification, all_agree

Figures = dict[str, Any]

_PERCENTILES = 50, 90, 99


def summary(seconds: Sequence[float]) -> dict[str, float]:
    ranks = {f"p{each}": float(np.percentile(seconds, each)) for each in _PERCENTILES}
    return {"min": min(seconds), **ranks, "max": max(seconds), "mean": float(np.mean(seconds))}


def benchmark(
    compilation: Compilation, repeats: int, *, has_roofline: bool = True, remeasure: bool = False
) -> Figures:
    feeds = compilation.feeds
    call = summary(wall_times(partial(Program(compilation.executable).run, feeds), repeats))
    launches = summary(compilation.sized.time_runs(compilation.tensors, repeats))
    found = Inspection(compilation, repeats)
    if has_roofline:
        found.measure_roofline(again=remeasure)
    figures: Figures = {
        "target": compilation.target.chip.name,
        "device": compilation.device.name.removeprefix("the "),
        "precision": compilation.recipe.precision,
        "inputs": {n: {"dtype": x.dtype.name, "shape": list(x.shape)} for n, x in feeds.items()},
        "repeats": repeats,
        "call_seconds": call,
        "launch_seconds": launches,
        "bytes": found.traffic,
        "flops": found.flops,
        "kernels": [_kernel(each, found.roofline) for each in found.kernels],
    }
    if roofs := found.roofline:
        figures["roofline_share"] = roofs.share_of_run(found.kernels, launches["p50"])
        figures["roofline"] = {
            "bytes_per_second": roofs.bandwidth,
            "flops_per_second": {str(unit): rate for unit, rate in roofs.peaks.items()},
        }
    return figures


def _kernel(facts: KernelFacts, roofs: Roofline | None) -> Figures:
    return {
        "number": facts.number,
        "name": facts.name,
        "nodes": list(facts.launch.origins),
        "launches": facts.count,
        "blocks": facts.blocks,
        "seconds": facts.seconds,
        "bytes": facts.launch.traffic,
        "flops": facts.flops,
        "unit": str(facts.unit),
        "bound": roofs.bound(facts) if roofs else None,
        "roofline_share": roofs.share(facts) if roofs else None,
    }


def rival(compilation: Compilation, session: onnx_runtime.Session, ours: Figures) -> Figures:
    """Time it last: its threads go on spinning after a run."""
    run, feeds = Verification(compilation, None), onnx_runtime.native(compilation.feeds)
    outputs = run.compare(run.outputs, session.run(feeds))
    call = summary(wall_times(partial(session.run, feeds), ours["repeats"]))
    return {
        "version": session.version,
        "provider": session.provider,
        "call_seconds": call,
        "speedup": call["p50"] / ours["call_seconds"]["p50"],
        "outputs_agree": all_agree(outputs),
        "differences": {name: each.problem for name, each in outputs.items() if each.problem},
    }
