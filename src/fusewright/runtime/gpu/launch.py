"""Kernels on the GPU, and their launches. All need the context."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fusewright.dtypes import Array
from fusewright.kernel import ir
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.overlap import awaits_producer
from fusewright.runtime.workspace import address_table


def uses_bulk_copies(kernels: Iterable[ir.Kernel]) -> bool:
    statements = (statement for kernel in kernels for statement in ir.walk(kernel.body))
    return any(isinstance(statement, ir.BulkCopy) for statement in statements)


class Function:
    """A kernel that the driver has loaded."""

    def __init__(
        self, gpu: Gpu, kernel: ir.Kernel, binary: bytes, *, prefer_shared: bool = False
    ) -> None:
        module = gpu.call(gpu.calls.load_module, binary)
        gpu.release_with(self, gpu.calls.unload_module, module)
        self.kernel, self.overlaps = kernel, awaits_producer(kernel)
        self._binary = binary  # HIP does not promise to copy it
        self.handle = gpu.call(gpu.calls.find_function, module, kernel.name.encode())
        self.launch_bytes = gpu.prepare(self.handle, kernel, prefer_shared=prefer_shared)


class Call:
    """A function with a table of addresses, which the driver reads each time that it is given."""

    def __init__(self, gpu: Gpu, function: Function, arguments: Array) -> None:
        self._gpu, self.function, self._arguments = gpu, function, arguments
        start = arguments.ctypes.data
        self._pointers = address_table(range(start, start + arguments.nbytes, arguments.itemsize))
        self._maps = {
            position: gpu.tensor_map(parameter)
            for position, parameter in enumerate(function.kernel.parameters)
            if isinstance(parameter, ir.TileSource)
        }
        for position, tensor_map in self._maps.items():
            self._pointers[position] = tensor_map.address

    @property
    def pointers(self) -> int:
        """The address of what the driver takes as a launch's parameters."""
        return int(self._pointers.ctypes.data)

    def refresh(self) -> None:
        """Brings the tensor maps up to date with the table."""
        for position, tensor_map in self._maps.items():
            tensor_map.describe(int(self._arguments[position]))

    def launch(self, stream: Any, *, early: bool = False) -> None:
        """An `early` launch may start before the one before it ends."""
        self.refresh()
        self._gpu.launch(self, stream, early=early)
