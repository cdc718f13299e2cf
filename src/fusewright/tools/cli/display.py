"""What the commands print. Names from a model are never read as markup or terminal codes."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout

_PREFIXES = "", "k", "M", "G", "T", "P"


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs()) for line in text.split("\n"))


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def aside(wanted: bool) -> AbstractContextManager[object]:
    """Sends what is said to the standard error, so that the output can be piped."""
    return redirect_stdout(sys.stderr) if wanted else nullcontext()


@contextmanager
def timed(done: str) -> Iterator[None]:
    """Says that a step is done, and how long it took."""
    start = time.perf_counter()
    yield
    say(f"{done} in {time.perf_counter() - start:.1f} s.")


def columns(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """A line for each row. `sides` has `<` or `>` for each column; empty ones are left out."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    laid_out = (zip(row, sides, widths, strict=True) for row in cells)
    return ["".join(f"  {c:{s}{w}}" for c, s, w in row if w).rstrip() for row in laid_out]


def table(rows: Sequence[Sequence[str]], sides: str) -> None:
    for line in columns(rows, sides) if rows else ():
        say(line)


def listing(lead: str, items: Iterable[str]) -> None:
    """Wraps between items, and never within one."""
    width, line, is_first = shutil.get_terminal_size((100, 0)).columns, lead, True
    for item in map(printable, items):
        if not is_first and len(line) + len(item) + 3 > width:
            say(f"{line},")
            line, is_first = " " * len(lead), True
        line, is_first = line + (item if is_first else f", {item}"), False
    say(line)


def amount(number: float, unit: str = "") -> str:
    """Three digits and a decimal prefix: `1.25 MB`."""
    power, number = 0, float(f"{number:.3g}")
    while number >= 1000 and power < len(_PREFIXES) - 1:
        power, number = power + 1, number / 1000
    return f"{number:.3g} {_PREFIXES[power]}{unit}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}" if share >= 0.095 else f"{share:.1%}"
