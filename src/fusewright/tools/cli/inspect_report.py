"""What `inspect` prints."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fusewright.fusion.buffer import Buffer
from fusewright.tools.analysis.inspection import Inspection, Level
from fusewright.tools.analysis.kernels import KernelFacts
from fusewright.tools.analysis.registers import RegisterUse
from fusewright.tools.analysis.survey import Survey
from fusewright.tools.cli.display import (
    amount,
    columns,
    counted,
    listing,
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


def registers_in_words(registers: RegisterUse | None) -> str:
    if registers is None:
        return "unknown"
    local = f" + {registers.local_bytes} B local" if registers.local_bytes else ""
    return f"{registers.count}{local}"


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
    rows = [["#", "kernel", "blocks x threads", "bytes", "FLOPs", "registers", "shared"]]
    for each in kernels:
        kernel = each.launch.kernel
        work = amount(each.launch.traffic, "B"), amount(each.flops)
        held = registers_in_words(inspection.registers.get(kernel))
        sizes = f"{kernel.blocks:,} x {kernel.threads}", *work, held
        rows.append([str(each.number), each.name, *sizes, amount(kernel.shared_bytes, "B")])
    head, *lines = columns(rows, "><>>>>>")
    indent, stage = " " * head.index("kernel"), None
    say()
    say(head)
    for each, line in zip(kernels, lines, strict=True):
        if inspection.compilation.has_stages and stage != (stage := each.stage):
            say(f"Stage {stage}, run {counted(each.count, 'time')}:")
        say(line)
        listing(f"{indent}  nodes:  ", map(found.labelled, each.launch.origins or ["none"]))
        say(f"{indent}  stores: {', '.join(map(typed, each.results))}, because {each.reason}")
    distinct = len({each.launch.kernel for each in inspection.kernels})
    say()
    say(
        f"{counted(inspection.launches, 'launch')} of {counted(distinct, 'kernel')}: "
        f"{amount(inspection.traffic, 'B')} and {amount(inspection.flops, 'FLOP')} in all."
    )
    say(inspection.about_registers)


def print_listings(found: Sequence[tuple[str, str]], level: Level) -> None:
    """A single one comes bare, so that another tool can read it."""
    for title, text in found:
        if len(found) > 1:
            say(f"{';' if level is Level.LLVM else '//'} ---- {title}")
        print(printable_lines(text.rstrip("\n")))
