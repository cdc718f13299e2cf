"""Says what stays in PyTorch: once for each compiled function, however often that is retraced."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from torch._guards import CompileContext

from fusewright.errors import UnsupportedError

_told: set[tuple[object, str]] = set()


class Refusals:
    def __init__(self, strict: bool) -> None:
        compile_id = CompileContext.current_compile_id()
        self._strict, self._function = strict, compile_id.frame_id if compile_id else object()

    def report(self, things: Iterable[str], cause: Exception | None = None) -> None:
        listed = list(dict.fromkeys(things))
        if listed and self._strict:
            raise UnsupportedError(
                f"fusewright cannot compile {', '.join(listed)}; "
                "without the option 'strict', PyTorch runs what it cannot"
            ) from cause
        if fresh := [each for each in listed if (self._function, each) not in _told]:
            _told.update((self._function, each) for each in fresh)
            message = f"fusewright cannot compile, and so leaves in PyTorch: {', '.join(fresh)}"
            warnings.warn(message, stacklevel=1)


def forget() -> None:
    _told.clear()
