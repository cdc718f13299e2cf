"""Watches the files that a program's weights are mapped from."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from fusewright.dtypes import Array
from fusewright.errors import ModelError


class SourceFiles:
    """A mapping outlives a file's removal or replacement, but shows what is written in place."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self.states: dict[str, os.stat_result] = {}
        for name in set(map(_mapped_from, arrays)) - {""}:
            with suppress(OSError):
                self.states[name] = os.stat(name)

    def check_unchanged(self) -> None:
        for name, before in self.states.items():
            with suppress(OSError):
                now = os.stat(name)
                is_same = (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
                if os.path.samestat(now, before) and not is_same:
                    raise ModelError(
                        f"{name} holds the program's weights, and has been written to since they "
                        "were read; compile or load the program again"
                    )


def _mapped_from(array: object) -> str:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename:
            return os.fspath(array.filename)
        array = array.base
    return ""
