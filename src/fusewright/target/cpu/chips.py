"""Describes a CPU from LLVM's facts about it, and counts the cores that may be used."""

from __future__ import annotations

import math
import os
from pathlib import Path

from fusewright.core.system.control_groups import folders, read
from fusewright.target.chip import Chip, Family

MOST_THREADS = 1024  # in a block of a user's kernel; they take turns on one core
_STACK_BYTES = 2 << 20  # a block's shared arrays live on its thread's stack


def has_feature(features: str, name: str) -> bool:
    return f"+{name}" in features.split(",")


def is_arm(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))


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
        features=features,
        triple=triple,
    )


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
