"""What a generator asks of its ranks, and the answers of a process that has none."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from fusewright.errors import InputError
from fusewright.llm.engine import Engine
from fusewright.llm.plans import Plans
from fusewright.llm.requests import TextRequest
from fusewright.llm.share import Share
from fusewright.llm.step import Decoder
from fusewright.runtime.device import Device
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler


class Alone:
    rank = 0
    share: Share | None = None

    def failing_together(self) -> AbstractContextManager[None]:
        """An error within it ends the other ranks too."""
        return nullcontext()

    def compiler(self, target: str) -> Compiler:
        found = find_target(target)
        return Compiler(found, found.open())

    def agree(self, *paths: Path | None, **options: object) -> None:
        """Raises unless all ranks were given the same models and options."""

    def part(self, decoder: Decoder) -> Decoder:
        """Takes the decoder that was opened with `share`."""
        return decoder

    def room(self, device: Device, decoder: Decoder) -> int:
        """The bytes for its weights and its cache."""
        return device.free_bytes()

    def engine(self, plans: Plans, warm: bool = False) -> Engine:
        engine = Engine(plans)
        if warm:
            engine.runner.warm()
        return engine

    def note(self, request: TextRequest, options: object) -> None:
        """Takes a new request's options as they were given, which all ranks must have alike."""

    def check(self) -> None:
        """Raises DeviceError if another rank has ended."""

    def leave(self) -> None:
        """Ends its part in good order."""

    def follow(self, engine: Engine) -> None:
        raise InputError("only a rank other than 0 can follow")
