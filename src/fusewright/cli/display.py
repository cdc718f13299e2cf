"""What the commands print. Names from a model are never read as markup or terminal codes."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table

from fusewright.schedule.plan import Launch


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def say(line: str) -> None:
    _console().print(printable(line), soft_wrap=True)


@contextmanager
def stage(done: str) -> Iterator[None]:
    """Says that a step is done, and how long it took."""
    start = time.perf_counter()
    yield
    say(f"{done} in {time.perf_counter() - start:.1f} s.")


def timings(launches: Sequence[Launch], each: Sequence[float], whole: float) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("kernel", overflow="fold")
    for heading in ("blocks", "time, us", "MB", "GB/s"):
        table.add_column(heading, justify="right", no_wrap=True)
    for launch, seconds in zip(launches, each, strict=True):
        kernel = launch.kernel
        table.add_row(kernel.name, f"{kernel.blocks:,}", *_figures(launch.traffic, seconds))
    traffic = sum(launch.traffic for launch in launches)
    table.add_row("whole run", "", *_figures(traffic, whole), style="bold")
    _console().print(table)


def _figures(traffic: int, seconds: float) -> tuple[str, str, str]:
    bandwidth = f"{traffic / seconds / 1e9:,.1f}" if seconds else ""
    return f"{seconds * 1e6:,.1f}", f"{traffic / 1e6:,.2f}", bandwidth
