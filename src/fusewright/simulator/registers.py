"""The variables of one warp's threads."""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.threads import Threads

_EVERYBODY = np.ones((1, 1), bool)


class RegisterFile:
    def __init__(self) -> None:
        self._values: dict[ir.Register, Array] = {}
        self._unset: dict[ir.Register, Array] = {}  # only where some threads have set it

    def get(self, threads: Threads, variable: ir.Register, line: str) -> Array:
        unset = self._unset.get(variable) if variable in self._values else _EVERYBODY
        if unset is not None and (readers := threads.where(unset)):
            who = readers.describe()
            raise KernelError(f"a variable is uninitialised when read by {who} at {line}")
        return self._values[variable]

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
