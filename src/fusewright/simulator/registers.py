"""The variables of one warp's threads."""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.threads import Numbering, Threads

_EVERYBODY = np.ones((1, 1), bool)


class RegisterFile:
    def __init__(self, numbering: Numbering) -> None:
        self._numbering = numbering
        self._values: dict[ir.Register, Array] = {}
        self._unset: dict[ir.Register, Array] = {}  # only where some threads have set it

    def get(self, threads: Threads, variable: ir.Register, line: str) -> Array:
        value = self._values.get(variable)
        if value is not None and variable not in self._unset:
            return value
        thread = threads.first(self._unset.get(variable, _EVERYBODY))
        if value is None or thread is not None:
            who = self._numbering.describe(thread or 0)
            raise KernelError(f"a variable is uninitialised when read by {who} at {line}")
        return value

    def set(self, threads: Threads, variable: ir.Register, value: Array) -> None:
        old = self._values.get(variable)
        if threads.mask is None:
            self._unset.pop(variable, None)
        elif old is None:
            self._unset[variable] = ~threads.mask
        else:
            value = np.where(threads.mask[..., None], value, old)
            if variable in self._unset:
                self._unset[variable] = self._unset[variable] & ~threads.mask
        self._values[variable] = value
