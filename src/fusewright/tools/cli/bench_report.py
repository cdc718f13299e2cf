"""A benchmark as tables, or as data for JSON."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fusewright.tools.analysis.benchmark import Benchmark, Rival
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.kernels import KernelFacts
from fusewright.tools.analysis.roofline import Roofline
from fusewright.tools.analysis.verification import all_agree
from fusewright.tools.cli.display import amount, microseconds, percent, say, table


def roofs_in_words(roofline: Roofline) -> str:
    peaks = (f"{amount(rate, 'FLOP/s')} of {unit}" for unit, rate in roofline.peaks.items())
    return ", ".join([amount(roofline.bandwidth, "B/s"), *peaks])


def print_kernels(bench: Benchmark, roofline: Roofline | None) -> None:
    has_loops = any(each.count > 1 for each in bench.kernels)
    heads = ["#", "kernel", "launches" * has_loops, "blocks", "time, us", "MB", "GB/s", "GFLOP/s"]
    rows = [[*heads, "of roofline", "bound by"]]
    for facts in bench.kernels:
        names = str(facts.number), facts.name, f"{facts.count:,}" * has_loops
        figures = _figures(facts.launch.traffic, facts.flops, facts.seconds)
        roof = (percent(roofline.share(facts)), roofline.bound(facts)) if roofline else ()
        rows.append([*names, f"{facts.launch.kernel.blocks:,}", *figures, *roof])
    whole = _figures(bench.traffic, bench.flops, bench.launches.median)
    share = bench.share(roofline) if roofline else None
    rows.append(["", "whole run", "", "", *whole, percent(share), ""])
    sides = "><>>>>>>" + ("><" if roofline else "")
    say(f"Median of {bench.repeats} runs on {bench.device}:")
    say()
    table([row[: len(sides)] for row in rows], sides)
    if roofline:
        say()
        say(f"Measured roofline: {roofs_in_words(roofline)}.")


def _figures(traffic: int, flops: int, seconds: float) -> list[str]:
    rates = (f"{each / seconds / 1e9:,.1f}" if seconds else "" for each in (traffic, flops))
    return [microseconds(seconds), f"{traffic / 1e6:,.2f}", *rates]


def print_percentiles(bench: Benchmark, rival: Rival | None) -> None:
    timed = {"launches alone": bench.launches, "whole call": bench.call}
    if rival:
        timed["ONNX Runtime's call"] = rival.call
    rows = [[name, *map(microseconds, each.summary.values())] for name, each in timed.items()]
    heads = ["time, us", *bench.call.summary]
    say()
    table([heads, *rows], "<" + ">" * (len(heads) - 1))
    if rival:
        ratio = rival.call.median / bench.call.median
        verdict = f"{ratio:.2f}x as fast as" if ratio >= 1 else f"{1 / ratio:.2f}x as slow as"
        say()
        say(f"A call is {verdict} one of ONNX Runtime {rival.version}, with its {rival.provider}.")
        if all_agree(rival.outputs):
            say("Their outputs agree.")
        for name, each in rival.outputs.items():
            if each.problem:
                say(
                    f"Their outputs differ in {name}: {each.problem}. `verify` says which is right."
                )


def as_data(
    model: Path,
    compilation: Compilation,
    compiling: float,
    bench: Benchmark,
    roofline: Roofline,
    rival: Rival | None,
) -> dict[str, Any]:
    feeds = compilation.feeds.items()
    report = {
        "model": str(model),
        "target": compilation.target.chip.name,
        "device": bench.device.removeprefix("the "),
        "precision": compilation.recipe.precision,
        "inputs": {name: {"dtype": x.dtype.name, "shape": list(x.shape)} for name, x in feeds},
        "repeats": bench.repeats,
        "compile_seconds": compiling,
        "call_seconds": bench.call.summary,
        "launch_seconds": bench.launches.summary,
        "bytes": bench.traffic,
        "flops": bench.flops,
        "roofline_share": bench.share(roofline),
        "roofline": {
            "bytes_per_second": roofline.bandwidth,
            "flops_per_second": {str(unit): rate for unit, rate in roofline.peaks.items()},
        },
        "kernels": [_kernel_data(each, roofline) for each in bench.kernels],
    }
    if rival:
        report["onnxruntime"] = {
            "version": rival.version,
            "provider": rival.provider,
            "call_seconds": rival.call.summary,
            "speedup": rival.call.median / bench.call.median,
            "outputs_agree": all_agree(rival.outputs),
        }
    return report


def _kernel_data(facts: KernelFacts, roofline: Roofline) -> dict[str, Any]:
    return {
        "number": facts.number,
        "name": facts.name,
        "nodes": list(facts.launch.origins),
        "launches": facts.count,
        "seconds": facts.seconds,
        "bytes": facts.launch.traffic,
        "flops": facts.flops,
        "unit": str(facts.unit),
        "bound": roofline.bound(facts),
        "roofline_share": roofline.share(facts),
    }
