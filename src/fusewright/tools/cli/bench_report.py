"""A benchmark as tables."""

from __future__ import annotations

from fusewright.tools.analysis.benchmark import Figures
from fusewright.tools.cli.display import amount, microseconds, percent, say, table


def print_kernels(bench: Figures) -> None:
    has_loops = any(each["launches"] > 1 for each in bench["kernels"])
    heads = ["#", "kernel", "launches" * has_loops, "blocks", "time, us", "MB", "GB/s", "GFLOP/s"]
    rows = [[*heads, "of roofline", "bound by"]]
    for each in bench["kernels"]:
        names = str(each["number"]), each["name"], f"{each['launches']:,}" * has_loops
        rows.append([*names, f"{each['blocks']:,}", *_rates(each, each["seconds"]), each["bound"]])
    rows.append(["", "whole run", "", "", *_rates(bench, bench["launch_seconds"]["p50"]), ""])
    sides = "><>>>>>>" + ("><" if "roofline" in bench else "")
    say(f"Median of {bench['repeats']} runs on the {bench['device']}:")
    say()
    table([row[: len(sides)] for row in rows], sides)
    if roofs := bench.get("roofline"):
        bandwidth, peaks = amount(roofs["bytes_per_second"], "B/s"), roofs["flops_per_second"]
        rates = (f"{amount(rate, 'FLOP/s')} of {unit}" for unit, rate in peaks.items())
        say()
        say(f"Measured roofline: {', '.join([bandwidth, *rates])}.")


def _rates(work: Figures, seconds: float) -> list[str]:
    """Of a kernel, or of the whole run."""
    rates = (f"{work[key] / seconds / 1e9:,.1f}" if seconds else "" for key in ("bytes", "flops"))
    share = percent(work.get("roofline_share"))
    return [microseconds(seconds), f"{work['bytes'] / 1e6:,.2f}", *rates, share]


def print_percentiles(bench: Figures) -> None:
    timed = {"launches alone": bench["launch_seconds"], "whole call": bench["call_seconds"]}
    if rival := bench.get("onnxruntime"):
        timed["ONNX Runtime's call"] = rival["call_seconds"]
    rows = [[name, *map(microseconds, each.values())] for name, each in timed.items()]
    heads = ["time, us", *bench["call_seconds"]]
    say()
    table([heads, *rows], "<" + ">" * (len(heads) - 1))
    if rival:
        ratio, peer = rival["speedup"], f"ONNX Runtime {rival['version']}"
        verdict = f"{ratio:.2f}x as fast as" if ratio >= 1 else f"{1 / ratio:.2f}x as slow as"
        say()
        say(f"A call is {verdict} one of {peer}, with its {rival['provider']}.")
        if rival["outputs_agree"]:
            say("Their outputs agree.")
        for name, problem in rival["differences"].items():
            say(f"Their outputs differ in {name}: {problem}. `verify` says which is right.")
