"""A generator's answers where it is one of several ranks."""

from __future__ import annotations

import hashlib
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from fusewright.errors import DeviceError
from fusewright.llm.engine import Engine
from fusewright.llm.plans import Plans
from fusewright.llm.ranks import devices
from fusewright.llm.ranks.alone import Alone
from fusewright.llm.ranks.copies import Fingerprints, diverged, spelled
from fusewright.llm.ranks.engines import FollowingEngine, LeadingEngine
from fusewright.llm.ranks.group import RankGroup
from fusewright.llm.ranks.meeting import meet
from fusewright.llm.ranks.shard import Shard
from fusewright.llm.requests import TextRequest
from fusewright.llm.share import Share
from fusewright.llm.step import Decoder
from fusewright.runtime.device import Device
from fusewright.session.compiler import Compiler
from fusewright.target.chip import Family

_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file, which tell one fine-tune from another


class Together(Alone):
    def __init__(self) -> None:
        self._meeting = meet()
        self._group, self._fingerprints = RankGroup(self._meeting), Fingerprints()
        self.rank, self.share = self._group.rank, Share(self._group.rank, self._group.count, True)
        self._sharers = 1  # of its device's memory

    def failing_together(self) -> AbstractContextManager[None]:
        return self._group.failing_together()

    def compiler(self, target: str) -> Compiler:
        found = devices.target_of(target, self._meeting)
        self.agree(device=found.chip.family.name)
        memories = self._group.gather(devices.memory_of(found, self._meeting))
        self._sharers = memories.count(memories[self.rank])
        if found.chip.family is not Family.CPU:
            is_shared = len(set(memories)) < len(memories)
            if is_shared and self.rank == 0:
                warnings.warn("ranks share a GPU, so they use gloo, which is slow", stacklevel=3)
            self._group.use_gpu(found.gpu.place, is_shared=is_shared)
        device = found.open()
        device.peers = self._group
        return Compiler(found, device)

    def agree(self, *paths: Path | None, **options: object) -> None:
        own = {name: spelled(each) for name, each in options.items()}
        own["model or adapter"] = spelled([path and _fingerprint(path) for path in paths])
        first, *others = self._group.gather(own)
        for rank, other in enumerate(others, 1):
            if names := [name for name in first if first[name] != other.get(name)]:
                raise diverged(f"rank {rank} has another {names[0]} than rank 0")

    def part(self, decoder: Decoder) -> Decoder:
        every = self._group.gather(dict(decoder.token_bytes))
        return Shard(decoder, {pool: max(each[pool] for each in every) for pool in every[0]})

    def room(self, device: Device, decoder: Decoder) -> int:
        """Each leaves its cache as much as the rank that has the least."""
        left = device.free_bytes() // self._sharers - decoder.weight_bytes
        return min(self._group.gather(left)) + decoder.weight_bytes

    def engine(self, plans: Plans, warm: bool = False) -> Engine:
        self.agree(cache=repr(plans.sizes))  # and so all have loaded
        kind = FollowingEngine if self.rank else LeadingEngine
        engine = kind(plans, self._group, self._fingerprints)
        if warm:
            engine.warm()
        return engine

    def note(self, request: TextRequest, options: object) -> None:
        self._fingerprints.note(request, options)

    def check(self) -> None:
        if ending := self._group.ending:
            raise DeviceError(ending.reason)

    def leave(self) -> None:
        self._group.leave()

    def follow(self, engine: Engine) -> None:
        """A launcher signals every rank, and rank 0 needs the others to finish its replies."""
        if not isinstance(engine, FollowingEngine):
            super().follow(engine)
            return
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for each in signal.SIGTERM, signal.SIGINT:
                    stack.callback(signal.signal, each, signal.signal(each, signal.SIG_IGN))
            engine.follow()


def _fingerprint(path: Path) -> str:
    """Machines may have different files beside those that are read."""
    patterns = "config.json", "model*.safetensors", "adapter_*"
    files = sorted(x for each in patterns for x in path.glob(each)) if path.is_dir() else [path]
    digest = hashlib.sha256()
    for sample in (sample for each in files if each.is_file() for sample in _samples(each)):
        digest.update(sample)
    return digest.hexdigest()


def _samples(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        size = path.stat().st_size
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            yield file.read(_SAMPLE_BYTES)
