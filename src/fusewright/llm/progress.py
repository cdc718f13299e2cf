"""Shows the slow steps of a generator on the standard error stream."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console


@dataclass(frozen=True)
class Progress:
    is_shown: bool = False

    @contextmanager
    def stage(self, name: str) -> Iterator[Callable[[str], None]]:
        """Gives what shows a detail beside the name."""
        if not self.is_shown:
            yield lambda detail: None
            return
        console, start = Console(stderr=True, markup=False, highlight=False), time.perf_counter()
        with console.status(name) as status:
            yield lambda detail: status.update(f"{name}: {detail}")
        console.print(f"{name} took {time.perf_counter() - start:.1f} s.", soft_wrap=True)
