"""What `inspect` prints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusewright.fusion.buffer import Buffer
from fusewright.plan.estimate.model import FITTED_TO
from fusewright.target.cards import card_of
from fusewright.tools.analysis.inspection import Inspection, Level
from fusewright.tools.analysis.kernels import KernelFacts, StoreFacts
from fusewright.tools.analysis.survey import Survey
from fusewright.tools.cli.display import (
    amount,
    columns,
    counted,
    listing,
    microseconds,
    percent,
    printable_lines,
    say,
    table,
)

STAGES = (
    "Its branches, loops or sizes depend on data, so it runs in stages. "
    "These are the kernels that these inputs reach."
)


def about_model(found: Survey) -> str:
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    nodes = counted(found.operators.total(), "node")
    return f"{nodes}, {counted(found.parameters, 'stored element')}, opset {opsets or 'none'}"


def typed(buffer: Buffer) -> str:
    return f"{buffer.name} {buffer.dtype}{list(buffer.shape)}"


def laid_out(store: StoreFacts) -> str:
    if not store.order:
        return ""
    _, places, zeros = store.order
    padded = f" and {counted(zeros, 'zero')} after each run of the last" * bool(zeros)
    return f", with its axes in the order {list(places)}{padded}"


def figures(facts: KernelFacts, inspection: Inspection) -> dict[str, tuple[str, float]]:
    """A launch's columns, in a terminal and on the page: as text, and as what they sort by."""
    kernel, traffic = facts.launch.kernel, facts.launch.traffic
    held = inspection.registers[0].get(kernel)
    local = f" + {held.local_bytes} B local" if held and held.local_bytes else ""
    found: dict[str, tuple[str, float]] = {
        "blocks x threads": (f"{facts.blocks:,} x {kernel.threads}", facts.blocks),
        "bytes": (amount(traffic, "B"), traffic),
        "FLOPs": (amount(facts.flops), facts.flops),
        "registers": (f"{held.count}{local}", held.count) if held else ("unknown", 0),
        "shared": (amount(kernel.shared_bytes, "B"), kernel.shared_bytes),
    }
    if inspection.compilation.has_stages:
        found["launches"] = f"{facts.count:,}", facts.count
    if outlook := inspection.outlooks.get(facts):
        seconds, least = outlook.estimate.seconds, outlook.least_seconds
        marks = "!" * outlook.is_cliff + "~" * outlook.estimate.depends_on_data
        found["estimate, us"] = f"{marks} {microseconds(seconds)}".lstrip(), seconds
        found["roofline, us"] = microseconds(least), least
    if inspection.roofline:
        share = inspection.roofline.share(facts)
        found["time, us"] = microseconds(facts.seconds), facts.seconds
        found["of roofline"] = percent(share), share or 0
    return found


def print_survey(path: Path, found: Survey) -> None:
    say(f"{path}: {about_model(found)}")
    for title, values in (("Inputs", found.inputs), ("Outputs", found.outputs)):
        say()
        say(f"{title}:")
        table(list(values.items()), "<<")
    say()
    listing("Operators: ", (f"{name} x{count}" for name, count in found.operators.items()))
    say()


def print_problems(found: Survey) -> None:
    say("Not supported, so there are no kernels:")
    for name, nodes in sorted(found.unsupported_operators.items()):
        listing(f"  {name}: ", nodes)
    for problem in found.other_problems:
        say(f"  {problem}")


def print_kernels(inspection: Inspection, kernels: Sequence[KernelFacts], found: Survey) -> None:
    say("Nothing in it is unsupported." if not inspection.compilation.has_stages else STAGES)
    figured = {each: figures(each, inspection) for each in kernels}
    titles = [*next(iter(figured.values()), ())]
    rows = [[str(k.number), k.name, *(text for text, _ in f.values())] for k, f in figured.items()]
    head, *lines = columns([["#", "kernel", *titles], *rows], "><" + ">" * len(titles))
    indent, stage = " " * head.index("kernel"), None
    say()
    say(head)
    for each, line in zip(kernels, lines, strict=True):
        if inspection.compilation.has_stages and stage != (stage := each.stage):
            say(f"Stage {stage}, run {counted(each.count, 'time')}:")
        say(line)
        listing(f"{indent}  nodes:  ", map(found.labelled, each.launch.origins or ["none"]))
        for store in each.stores:
            say(f"{indent}  stores: {typed(store.buffer)}{laid_out(store)}, because {store.reason}")
        if each in inspection.cliffs:
            say(f"{indent}  cliff:  {inspection.cliffs[each]}")
    say()
    say(
        f"{counted(inspection.launches, 'launch')} of {counted(len(inspection.codes), 'kernel')}: "
        f"{amount(inspection.traffic, 'B')} and {amount(inspection.flops, 'FLOP')} in all."
    )
    say(inspection.registers[1])
    for line in about_estimates(inspection):
        say(line)


def about_estimates(inspection: Inspection) -> list[str]:
    if not inspection.outlooks:
        return []
    card, total = card_of(inspection.compilation.target.chip), inspection.estimated_seconds
    fitted = "" if card.name == FITTED_TO else f", by a model that is fitted to the {FITTED_TO}"
    lines = [f"A run is estimated at {microseconds(total)} us on the {card.name}{fitted}."]
    if not (cliffs := inspection.cliffs):
        return [*lines, "No kernel is far from its roofline."]
    share = sum(each.estimate.seconds * kernel.count for kernel, each in cliffs.items()) / total
    launches = counted(sum(each.count for each in cliffs), "launch")
    return [
        *lines,
        f"Far from the roofline, and marked with !: {launches}, {percent(share)} of that.",
    ]


def as_json(found: Survey, inspection: Inspection | None, wanted: str | None) -> dict[str, Any]:
    """docs/command-line.md describes the keys."""
    report: dict[str, Any] = {
        "inputs": dict(found.inputs),
        "outputs": dict(found.outputs),
        "operators": dict(found.operators),
        "unsupported_operators": dict(found.unsupported_operators),
        "other_problems": list(found.other_problems),
    }
    if inspection:
        report |= {
            "target": inspection.compilation.target.chip.name,
            "bytes": inspection.traffic,
            "flops": inspection.flops,
            "estimated_seconds": inspection.estimated_seconds if inspection.outlooks else None,
            "kernels": [_kernel_json(each, inspection) for each in inspection.select(wanted)],
        }
    return report


def _kernel_json(facts: KernelFacts, inspection: Inspection) -> dict[str, Any]:
    kernel, outlook = facts.launch.kernel, inspection.outlooks.get(facts)
    held = inspection.registers[0].get(kernel)
    return {
        "number": facts.number,
        "name": facts.name,
        "nodes": list(facts.launch.origins),
        "config": facts.launch.config,
        "launches": facts.count,
        "blocks": facts.blocks,
        "threads": kernel.threads,
        "bytes": facts.launch.traffic,
        "flops": facts.flops,
        "registers": held and held.count,
        "shared_bytes": kernel.shared_bytes,
        "estimate": outlook and outlook.figures,
    }


def print_dimensions(facts: Mapping[str, Sequence[str]]) -> None:
    if facts:
        say()
        say("Dimensions, once they vary:")
        rows = ((name, place, line) for name in facts for place, line in enumerate(facts[name]))
        table([("" if place else name, line) for name, place, line in rows], "<<")


def print_listings(found: Sequence[tuple[str, str]], level: Level) -> None:
    """A single one comes bare, so that another tool can read it."""
    for title, text in found:
        if len(found) > 1:
            say(f"{';' if level is Level.LLVM else '//'} ---- {title}")
        print(printable_lines(text.rstrip("\n")))
