"""Which copy of the HIP runtime is used. PyTorch brings its own, and two cannot share streams."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fusewright.core.system.control_groups import read


def loaded() -> list[str]:
    """The paths of those in this process, PyTorch's first."""
    paths = re.findall(r"(?m) (/.*/libamdhip64[^/\s]*)$", read(Path("/proc/self/maps")))
    return sorted(set(paths), key=lambda path: ("/torch/lib/" not in path, path))


@contextmanager
def preferring_loaded() -> Iterator[None]:
    """Around the first call, in which the bindings choose a library. They cannot be told which."""
    from rocm.bindings.util import paths

    search = paths.get_library_path
    if found := loaded():
        paths.get_library_path = lambda name, *rest: (
            os.fsencode(found[0]) if name == "amdhip64" else search(name, *rest)
        )
    try:
        yield
    finally:
        paths.get_library_path = search
