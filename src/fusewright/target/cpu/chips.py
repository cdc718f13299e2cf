"""Describes a CPU from LLVM's facts about it, names some, and counts the cores that may be used."""

from __future__ import annotations

import math
import os
from pathlib import Path

from fusewright.core.dtypes import DType
from fusewright.core.system.control_groups import folders, read
from fusewright.target.chip import Chip, Family

MOST_THREADS = 1024  # in a block of a user's kernel; they take turns on one core
_STACK_BYTES = 2 << 20  # a block's shared arrays live on its thread's stack
_MOST_NAMED = 6
_QUICK_SUBNORMALS = {"znver3"}  # as measured; on others, one may take a hundred cycles

# A named CPU's kernels are cut into enough blocks for so many cores, and run on all that there are.
_NAMED_CORES = 16
_V3 = "cx16 sahf popcnt sse3 ssse3 sse4.1 sse4.2 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"


def has_feature(features: str, name: str) -> bool:
    return f"+{name}" in features.split(",")


def is_arm(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))


def _integer_dots(triple: str, features: str) -> tuple[tuple[DType, DType, DType], ...]:
    u8, i8, i16, i32 = DType.U8, DType.I8, DType.I16, DType.I32
    if is_arm(triple):
        return ((i8, i8, i32), (u8, u8, i32)) if has_feature(features, "dotprod") else ()
    vnni = "avx512vnni" if has_feature(features, "avx512bw") else "avxvnni"
    optional = {vnni: (u8, i8, i32), "avx2": (u8, i8, i16)}
    return *(types for x, types in optional.items() if has_feature(features, x)), (i16, i16, i32)


def cpu_chip(triple: str, name: str, features: str, cores: int) -> Chip:
    width = 64 if has_feature(features, "avx512bw") else 32 if has_feature(features, "avx2") else 16
    vector_registers = 32 if width == 64 or is_arm(triple) else 16
    return Chip(
        name=name,
        family=Family.CPU,
        lanes=1,
        max_threads=1,
        processors=cores,
        vector_bytes=width,
        arithmetic_bytes=width,
        shared_bytes=_STACK_BYTES,
        registers=vector_registers * width // 4,
        cache_bytes=(1 << 20) if width == 64 else (1 << 19),
        integer_dots=_integer_dots(triple, features),
        quick_subnormals=name in _QUICK_SUBNORMALS,
        features=features,
        triple=triple,
    )


def _named(name: str, architecture: str, features: str) -> Chip:
    flags = ",".join(f"+{each}" for each in features.split())
    return cpu_chip(f"{architecture}-unknown-linux-gnu", name, flags, _NAMED_CORES)


CPUS = {
    "x86-64-v3": _named("x86-64-v3", "x86_64", _V3),
    "x86-64-v3+vnni": _named("x86-64-v3+vnni", "x86_64", f"{_V3} avxvnni"),
    "x86-64-v4": _named("x86-64-v4", "x86_64", _V4),
    "x86-64-v4+vnni": _named("x86-64-v4+vnni", "x86_64", f"{_V4} avx512vnni"),
    "aarch64": _named("aarch64", "aarch64", "fp-armv8 neon"),
    "aarch64+dotprod": _named("aarch64+dotprod", "aarch64", "fp-armv8 neon dotprod"),
}


def llvm_name(chip: Chip) -> str:
    """LLVM has no processor that is named for its architecture."""
    base = chip.name.partition("+")[0]
    return "generic" if base == "aarch64" else base


def system_of(triple: str) -> str:
    """What object code depends on: the triple, with Linux's vendor and C library left out."""
    return f"{triple.partition('-')[0]} Linux" if "-linux" in triple else triple


def shortfall(here: Chip, wanted: Chip) -> str | None:
    """Why the CPU `here` cannot run code for the one that is `wanted`, unless it can."""
    if system_of(wanted.triple) != system_of(here.triple):
        return f"{system_of(wanted.triple)}, and this is {system_of(here.triple)}"
    needed = (each[1:] for each in wanted.features.split(",") if each.startswith("+"))
    if missing := sorted(each for each in needed if not has_feature(here.features, each)):
        names = ", ".join(missing[:_MOST_NAMED]) + (", ..." if missing[_MOST_NAMED:] else "")
        return f"a CPU ({wanted.name}) with features that this one lacks ({names})"
    return None


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a control group rations their time."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (_quota(group) for group in folders("cpu", root))
    return max(1, math.ceil(min(allowed or 1, *quotas)))


def _quota(group: Path) -> float:
    """How many cores' worth of time the group gets."""
    fields = read(group / "cpu.max").split() or [
        read(group / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    if len(fields) == 2 and all(map(str.isdigit, fields)):
        return int(fields[0]) / int(fields[1])
    return math.inf
