"""All that rewritten code calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fusewright.language.syntax.branches import (
    Branch,
    both,
    chain,
    choose,
    contains,
    either,
    negate,
    truth,
)
from fusewright.language.syntax.loops import ForLoop, TracedRange, WhileLoop
from fusewright.language.syntax.state import Absence
from fusewright.language.values import Value, maximum, minimum

__all__ = [
    "UNSET",
    "Branch",
    "ForLoop",
    "WhileLoop",
    "both",
    "chain",
    "choose",
    "contains",
    "either",
    "negate",
    "truth",
]

UNSET = Absence.UNSET


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """The language's own `range`, `min` or `max`, unless the name means something else."""
    if function is range:
        return TracedRange.of
    if function is not min and function is not max:
        return function

    def extreme(*given: Any, **options: Any) -> Any:
        items = list(given[0]) if len(given) == 1 else given
        if options or not any(isinstance(item, Value) for item in items):
            return function(items, **options)
        values_first = sorted(items, key=lambda item: not isinstance(item, Value))
        return functools.reduce(minimum if function is min else maximum, values_first)

    return extreme
