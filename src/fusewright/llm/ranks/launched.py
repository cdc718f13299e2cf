"""Whether this process is one of several, which is known without importing PyTorch."""

from __future__ import annotations

import os
import sys

_VARIABLES = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


def has_group() -> bool:
    """Whether the program has called `init_process_group`."""
    library = sys.modules.get("torch.distributed")
    return bool(library and library.is_available() and library.is_initialized())


def is_rank() -> bool:
    return has_group() or all(map(os.environ.get, _VARIABLES))


def rank() -> int:
    """0 for a process that is alone."""
    if has_group():
        return int(sys.modules["torch.distributed"].get_rank())
    return int(os.environ["RANK"]) if is_rank() else 0
