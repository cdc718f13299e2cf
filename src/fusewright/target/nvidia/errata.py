"""Keeps PTX clear of what drivers translate wrongly."""

from __future__ import annotations

import re

# LLVM makes these from Hopper on, of 16-bit integers and of indices that it finds to be that small.
_ON_PAIRS = re.compile(
    r"\b(?P<op>add|min|max)(?P<early>\.relu)?\.(?P<type>[su]16)x2(?P<late>\.relu)?"
    r"\s+(?P<result>\S+),\s*(?P<a>\S+),\s*(?P<b>\S+);"
)


def with_integers_apart(assembly: str) -> str:
    """CUDA 13.0 loses a constant that is added to a pair of integers, if only one is then read."""
    return _ON_PAIRS.sub(_apart, assembly)


def _apart(found: re.Match[str]) -> str:
    op, kind = found["op"], found["type"]
    steps = [f"{op}.{kind} a{n}, a{n}, b{n};" for n in range(2)]
    if found["early"] or found["late"]:
        steps += [f"max.s16 a{n}, a{n}, 0;" for n in range(2)]
    parts = (f"mov.b32 pair, {found[x]}; mov.b32 {{{x}0, {x}1}}, pair;" for x in "ab")
    registers = ".reg .b32 pair; .reg .b16 a<2>, b<2>;"
    return f"{{ {' '.join([registers, *parts, *steps])} mov.b32 {found['result']}, {{a0, a1}}; }}"
