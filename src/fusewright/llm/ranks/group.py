"""The ranks of one generator: their messages, their plans' collectives, and their common end."""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fusewright.core.dtypes import DType
from fusewright.core.system.lifetimes import when_gone
from fusewright.errors import DeviceError
from fusewright.kernel.arguments import Collective
from fusewright.llm.ranks.links import RankLinks
from fusewright.llm.ranks.meeting import Meeting
from fusewright.llm.ranks.pulse import Ending, tensor_of
from fusewright.plan.launches import Launch
from fusewright.runtime import dlpack

# The pulse finds a rank that is gone. This is for one that lives, and loads, compiles or strays.
PATIENCE = timedelta(minutes=30)
FOR_EVER = timedelta(days=3650)

_LENGTH = struct.Struct("<Q")
_FRAME = 2048  # bytes of a message that go with its length. A longer one takes a second broadcast.

_Value = TypeVar("_Value")


class RankGroup:
    """One thread at a time may use it. Once a rank has failed, all of it raises DeviceError."""

    is_capturable = False

    def __init__(self, meeting: Meeting) -> None:
        self.rank, self.count = meeting.rank, len(meeting.members)
        self._meeting, self._place = meeting, dlpack.DeviceId(dlpack.CPU, 0)
        try:
            self._links = RankLinks(meeting)
        except RuntimeError as error:
            raise DeviceError(f"the ranks could not connect: {error}") from None
        self._tensor = functools.lru_cache(4096)(_tensor)
        self.leave = self._links.leave
        when_gone(self, self._links.release, at_exit=True)

    def use_gpu(self, place: dlpack.DeviceId, *, is_shared: bool) -> None:
        """NCCL refuses ranks that share a GPU, which gloo serves through the host."""
        self._place, self.is_capturable = place, not is_shared
        if not is_shared:
            store = dist.PrefixStore("nccl", self._meeting.store)
            with self._talking(), torch.cuda.device(place.ordinal):
                nccl = dist.ProcessGroupNCCL(store, self.rank, self.count, PATIENCE)
                self._links.adopt_nccl(nccl, place.ordinal)
                # It connects on first use, which must not be during a capture.
                nccl.allreduce([torch.zeros(1, device="cuda")]).wait()
                torch.cuda.current_stream().synchronize()

    @property
    def ending(self) -> Ending | None:
        return self._links.pulse.ending

    def check(self) -> None:
        """Raises if a rank has failed, after which no collective's result can be trusted."""
        if self._links.is_inherited:
            raise DeviceError("a forked process cannot use its parent's ranks")
        if (ending := self.ending) and ending.leaver is None:
            raise DeviceError(ending.reason)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For what the others would wait on for ever, if it raised here."""
        self.check()
        try:
            yield
        except BaseException as error:
            self._links.fail(error)
            raise

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's."""
        return [self._broadcast(value, root, PATIENCE) for root in range(self.count)]

    def send(self, message: object) -> None:
        """From rank 0, to each other's `receive`."""
        if ending := self.ending:
            raise DeviceError(ending.reason)
        self._broadcast(message, 0, PATIENCE)

    def receive(self, timeout: timedelta = PATIENCE) -> Any:
        return self._broadcast(None, 0, timeout)

    def exchange(self, step: Launch, operand: int, result: int, stream: int) -> None:
        given, made = (
            self._tensor(self._place, address, each.dtype, each.size)
            for address, each in zip((operand, result), step.arguments, strict=True)
        )
        group = self._links.nccl or self._links.gloo
        with self._talking(), _on_stream(self._place, stream):
            if step.collective is Collective.ALL_GATHER:
                work = group._allgather_base(made, given, _options("AllgatherOptions"))
            else:
                if operand != result:
                    made.copy_(given)
                if step.collective is Collective.ALL_REDUCE:
                    work = group.allreduce([made], _options("AllreduceOptions"))
                else:
                    work = group.broadcast([made], _options("BroadcastOptions"))
            if work:  # NCCL has queued it on the stream, and gives none
                work.wait()

    def _broadcast(self, value: _Value, root: int, timeout: timedelta) -> _Value:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, timeout
        data = pickle.dumps(value) if root == self.rank else b""
        frame = bytearray(_LENGTH.pack(len(data)) + data[:_FRAME].ljust(_FRAME))
        with self._talking():
            self._links.gloo.broadcast([tensor_of(frame)], options).wait()
            (length,) = _LENGTH.unpack_from(frame)
            if rest := bytearray(data[_FRAME:].ljust(length - _FRAME)):
                self._links.gloo.broadcast([tensor_of(rest)], options).wait()
        return value if root == self.rank else pickle.loads(frame[_LENGTH.size :] + rest)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """A broken connection is the symptom, and the pulse knows the cause."""
        self.check()
        try:
            yield
        except RuntimeError as error:
            ending = self._links.fail(error)
            raise DeviceError(ending.reason if ending else str(error)) from None


def _tensor(place: dlpack.DeviceId, address: int, dtype: DType, size: int) -> torch.Tensor:
    view = dlpack.ExportedMemory(address, dtype.numpy, (size,), None, None)
    return torch.from_dlpack(dlpack.lend(view, place))


@functools.cache
def _options(kind: str) -> Any:
    """On the caller's stream, and from rank 0."""
    options = getattr(torch._C._distributed_c10d, kind)()
    options.asyncOp, options.timeout = False, PATIENCE
    return options


def _on_stream(place: dlpack.DeviceId, stream: int) -> Any:
    if place.kind == dlpack.CPU:
        return nullcontext()
    if stream == dlpack.DEFAULT_STREAMS[place.kind]:
        return torch.cuda.stream(torch.cuda.default_stream(place.ordinal))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, place.ordinal))
