"""Decides whether a generator has ranks."""

from __future__ import annotations

import importlib.util

from fusewright.errors import UnsupportedError
from fusewright.llm.ranks import launched
from fusewright.llm.ranks.alone import Alone


def join(shard: bool) -> Alone:
    """Under a launcher it waits for the other ranks."""
    if not (shard and launched.is_rank()):
        return Alone()
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(
            "this process is a rank, and ranks need PyTorch: pip install torch; "
            "with shard=False it has a generator of its own"
        )
    from fusewright.llm.ranks.together import Together  # importing PyTorch is slow

    return Together()
