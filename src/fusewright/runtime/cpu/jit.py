"""Links object code into this process, with LLVM's ORC."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import llvmlite.binding as llvm

from fusewright.core.system.lifetimes import hidden
from fusewright.errors import DeviceError

_serials = itertools.count()


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


class Library:
    """One object file, in a name space of its own. Its code is unloaded with this object."""

    def __init__(self, binary: bytes, *symbols: str) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        try:
            self._tracker = hidden(builder.link(_linker(), f"library{next(_serials)}"))
        except RuntimeError as error:
            raise DeviceError(f"cannot load {symbols[0]} into this process: {error}") from None

    def __getitem__(self, symbol: str) -> int:
        return int(self._tracker.item()[symbol])
