"""The `check` command."""

import textwrap
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from fusewright.core.system.writing import destination
from fusewright.errors import DeviceError, InputError, KernelError
from fusewright.target.cpu.chips import usable_cores
from fusewright.tools.check.case import Facts
from fusewright.tools.check.catalog import cases_of
from fusewright.tools.check.machine import examined
from fusewright.tools.check.report import FAILURES, CheckReport
from fusewright.tools.check.supervisor import Supervisor
from fusewright.tools.check.worker import CheckWorker
from fusewright.tools.cli import display
from fusewright.tools.cli.options import Simulate, TargetName

_MOST_JOBS = 8  # by default; each takes some 400 MB
_MOST_SAID = 200  # characters about a failure; the report has the rest


def check(
    target: TargetName = "auto",
    simulate: Simulate = False,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write the report.")
    ] = Path("fusewright-check.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Only these cases: a name, a kind, or a glob."),
    ] = None,
    lists: Annotated[bool, typer.Option("--list", help="Name the cases, and run none.")] = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=64, help="How many cases to compile at once.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="The seconds after which a case has hung.")
    ] = 60,
) -> None:
    """Check a GPU's instructions, copies and schedules, and write a report."""
    if not lists:
        destination(output)
    with CheckWorker() as runner:
        opened = runner.call(timeout, examined, target, simulate)
        if not isinstance(opened.value, tuple):
            lost = f"the device could not be opened: {opened.problem}\n{opened.log}"
            raise DeviceError(opened.value or lost)
        found, machine = opened.value
        names = _chosen(cases_of(found), only or ["*"])
        if lists:
            print(*names, sep="\n")
            return
        command = f"fusewright check --target {target}{' --simulate' * simulate}"
        report = CheckReport(output, machine, names, command)
        cases = display.counted(len(names), "case")
        display.say(f"Checking {found.chip.name} on the {machine['device']}: {cases}.")
        try:
            workers = jobs or min(usable_cores(), _MOST_JOBS)
            _follow(Supervisor(cases_of, found, runner, workers, timeout), report)
        finally:
            _summarise(report)
    if failed := sum(report.counts[each] for each in FAILURES):
        raise KernelError(f"{failed} of {cases} failed; please attach {output} to a bug report")


def _chosen(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('/')}/*")

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise InputError(f"no case of this target matches {pattern!r}; --list names them")
    return [name for name in names if any(matches(name, each) for each in patterns)]


def _follow(supervisor: Supervisor, report: CheckReport) -> None:
    console = Console()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Checking", total=len(report.cases))

        def note(name: str, facts: Facts) -> None:
            report.note(name, facts)
            if (status := facts["status"]) in ("passed", *FAILURES):
                progress.advance(task)
            if status in FAILURES:
                problem = textwrap.shorten(report.cases[name]["problem"], _MOST_SAID)
                display.say(f"{name} {status}: {problem}")

        supervisor.run(list(report.cases), note)


def _summarise(report: CheckReport) -> None:
    kinds: dict[str, list[bool]] = {}
    for name, case in report.cases.items():
        kinds.setdefault(name.partition("/")[0], []).append(case["status"] == "passed")
    display.table([(k, f"{sum(x)} of {len(x)} passed") for k, x in kinds.items()], "<>")
    timed = [(name, each["speed"]) for name, each in report.cases.items() if "speed" in each]
    if timed:
        heading = "", "µs", "speed", "roofline", "of", "share"
        display.table([heading, *(_speed_row(*each) for each in timed)], "<>>><>")
    display.say(f"Wrote {report.path} after {report.seconds:.0f} s.")


def _speed_row(name: str, speed: Facts) -> tuple[str, ...]:
    unit = "B/s" if speed["bound"] == "memory" else "FLOP/s"
    rates = (display.amount(speed[key], unit) for key in ("per_second", "roofline"))
    share = display.percent(speed["per_second"] / speed["roofline"])
    return name, display.microseconds(speed["seconds"]), *rates, speed["bound"], share
