"""Keeps what LLVM made on disk. The key is all that LLVM was given, so no entry can be stale."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from fusewright.core.system import cache
from fusewright.target.workers import POOL, Generated, Job

_KIND = "code"
_LENGTH_BYTES = 8


def run(jobs: Mapping[Job, str]) -> dict[Job, Generated]:
    """As the pool's `run`, which gets only the jobs that have no entry."""
    paths = {job: _path(job) for job in jobs}
    outputs = {job: found for job, path in paths.items() if (found := _recall(path))}
    if missing := {job: name for job, name in jobs.items() if job not in outputs}:
        for job, output in POOL.run(missing).items():
            outputs[job] = output
            _remember(paths[job], output)
    return outputs


def offer(job: Job) -> None:
    if not os.path.exists(_path(job)):
        POOL.offer(job)


def _path(job: Job) -> Path:
    return cache.path(_KIND, f"{_compiler()} {job}")


@functools.cache
def _compiler() -> str:
    """The worker's source stands for the passes that it runs."""
    passes = hashlib.sha256(Path(__file__).with_name("worker.py").read_bytes()).hexdigest()
    return f"{llvmlite.__version__} {llvm.llvm_version_info} {passes}"


def _remember(path: Path, output: Generated) -> None:
    assembly = output.assembly.encode()
    cache.write_sealed(path, len(assembly).to_bytes(_LENGTH_BYTES) + assembly + output.object)


def _recall(path: Path) -> Generated | None:
    if (body := cache.read_sealed(path)) is None:
        return None
    end = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES])
    return Generated(body[_LENGTH_BYTES:end].decode(), body[end:])
