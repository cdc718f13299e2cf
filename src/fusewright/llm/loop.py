"""Runs a decoder token by token. Shapes are static, so a growing KV cache compiles nothing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fusewright import passes
from fusewright.core.dtypes import Array, DType
from fusewright.errors import InputError
from fusewright.graph import builder as b
from fusewright.graph.nodes import Graph, Shape
from fusewright.llm.checkpoint.decoder import Pass
from fusewright.llm.sampling import Sampling, choose, placeholders
from fusewright.runtime.device import AnyArray, Device
from fusewright.runtime.targets import Target
from fusewright.session.compiler import Compiler
from fusewright.session.plans import PlanCache, SizedPlan

CHUNKS = (16, 64, 512, 2048)  # the numbers of tokens that a prefill program may take

Stage = Callable[[str], AbstractContextManager[object]]  # encloses a slow step, given its name


class Decoder(Protocol):
    context: int  # the most tokens that it can attend to
    vocabulary: int
    weight_bytes: int

    def cache_bytes(self, capacity: int) -> int: ...

    def load(self) -> Iterator[float]:
        """Reads and prepares the weights, and tells the share that is done."""

    def state_for(self, prompt: int, capacity: int) -> dict[str, Array]:
        """What a prompt of this length needs besides its caches."""

    def forward(self, tokens: b.Proxy, start: b.Proxy, capacity: int) -> Pass: ...


def prefill_graph(decoder: Decoder, capacity: int, count: int) -> Graph:
    """It only fills the caches. The prompt's last token goes through the decode step."""
    tokens = b.placeholder("tokens", DType.I32, [count])
    start = b.placeholder("start", DType.I32, [1])
    made = decoder.forward(tokens, b.squeeze(start, 0), capacity)
    return passes.finished(b.finish([tokens, start, *made.caches], {}, effects=made.updates))


def decode_graph(decoder: Decoder, capacity: int, sampling: Mapping[str, Shape]) -> Graph:
    """It leaves the next token and position where it found these, so it needs no host."""
    token, position = (b.state(name, DType.I32, [1]) for name in ("token", "position"))
    settings = placeholders(sampling)
    made = decoder.forward(token, b.squeeze(position, 0), capacity)
    with b.originating_in("sampling"):
        chosen, first = choose(made.logits, position, settings).cast(DType.I32), b.constant(0)
        steps = [b.update(token, chosen, 0, first), b.update(position, position + 1, 0, first)]
    inputs = [token, position, *settings.values(), *made.caches]
    return b.finish(inputs, {"logits": made.logits}, effects=[*made.updates, *steps])


def _graph(decoder: Decoder, capacity: int, shapes: Mapping[str, Shape]) -> Graph:
    """A prefill is known by the shape of its tokens, and a decode step by its sampling settings."""
    if "tokens" in shapes:
        return prefill_graph(decoder, capacity, *shapes["tokens"])
    return decode_graph(decoder, capacity, shapes)


def _name(shapes: Mapping[str, Shape]) -> str:
    if "tokens" in shapes:
        return f"the prefill of {shapes['tokens'][0]} tokens"
    return " with ".join(filter(None, ["the decode step", ", ".join(shapes)]))


@dataclass(frozen=True)
class DecodeStep:
    """The decode program with its feeds. Each call makes one more token, and gives its logits."""

    program: SizedPlan
    feeds: dict[str, AnyArray]

    def __call__(self) -> AnyArray:
        return self.program.loaded.run(self.feeds)["logits"]


class DecodeLoop:
    """The plans for KV caches of one capacity. It serves one thread at a time."""

    def __init__(
        self,
        decoder: Decoder,
        target: Target,
        device: Device,
        capacity: int,
        stage: Stage = nullcontext,
    ) -> None:
        self.decoder, self.capacity = decoder, capacity
        self.cache_bytes = decoder.cache_bytes(capacity)
        self._device = device
        self._plans = PlanCache(
            lambda shapes, _: _graph(decoder, capacity, shapes),
            Compiler(target, device),
            compiling=lambda shapes: stage(f"Compiling {_name(shapes)}"),
        )
        self._spare: dict[str, AnyArray] = {}  # caches that no call of `tokens` is using

    def prepare(self, length: int, sampling: Sampling) -> None:
        """Compiles whatever a prompt of this length will need."""
        self._decode_program(sampling.feeds())
        if length > 1:
            self.prefill_program(length)

    def prefill_program(self, length: int) -> SizedPlan:
        """One size serves a whole prompt: the largest that is not mostly padding."""
        most = min(max(2 * length, CHUNKS[0]), self.capacity)
        count = max((size for size in CHUNKS if size <= most), default=most)
        return self._plans.plan_for({"tokens": (count,)})

    def _decode_program(self, settings: Mapping[str, Array]) -> SizedPlan:
        return self._plans.plan_for({name: array.shape for name, array in settings.items()})

    def begin(self, prompt: Sequence[int], sampling: Sampling) -> DecodeStep:
        """Reads a prompt into the spare caches, in place of what they held."""
        return self._begin(prompt, sampling, self._spare)

    def tokens(self, prompt: Sequence[int], count: int, sampling: Sampling) -> Iterator[int]:
        """Up to `count` more tokens, from caches that are its own until it ends or is dropped.

        A device that queues its work runs ahead of the reader.
        """
        caches, self._spare = self._spare, {}
        try:
            step = self._begin(prompt, sampling, caches)
            pending: deque[Callable[[], Array]] = deque()
            for _ in range(min(count, self.capacity - len(prompt) + 1)):
                step()
                pending.append(self._device.fetch(step.feeds["token"]))
                if len(pending) > self._device.lookahead:
                    yield int(pending.popleft()()[0])
            for arrival in pending:
                yield int(arrival()[0])
        finally:
            self._spare = caches

    def free_caches(self) -> None:
        self._spare = {}

    def _begin(
        self, prompt: Sequence[int], sampling: Sampling, caches: dict[str, AnyArray]
    ) -> DecodeStep:
        if not 0 < len(prompt) <= self.capacity:
            raise InputError(
                f"a prompt must have 1 to {self.capacity:,} tokens, not {len(prompt):,}"
            )
        check_tokens(self.decoder, prompt)
        settings = sampling.feeds()
        program = self._decode_program(settings)
        arrays = settings | {"token": _integers(prompt[-1]), "position": _integers(len(prompt) - 1)}
        feeds = {name: self._device.copy_of(array) for name, array in arrays.items()}
        for name, array in self.decoder.state_for(len(prompt), self.capacity).items():
            caches[name] = self._device.copy_of(array)
        if len(prompt) > 1:
            self._prefill(prompt, caches)
        return DecodeStep(program, self._with_caches(program, feeds, caches))

    def _prefill(self, prompt: Sequence[int], caches: dict[str, AnyArray]) -> None:
        """Padding lands in rows that are masked until they are written again."""
        program = self.prefill_program(len(prompt))
        count = program.plan.inputs[0].size
        for wanted in range(0, len(prompt) - 1, count):
            start = min(wanted, self.capacity - count)  # reading tokens again changes nothing
            tokens = np.resize(_integers(*prompt[start : start + count]), count)
            feeds: dict[str, AnyArray] = {"tokens": tokens, "start": _integers(start)}
            program.loaded.run(self._with_caches(program, feeds, caches))

    def _with_caches(
        self, program: SizedPlan, feeds: dict[str, AnyArray], caches: dict[str, AnyArray]
    ) -> dict[str, AnyArray]:
        for buffer in program.plan.inputs:
            if buffer.name not in feeds and buffer.name not in caches:
                caches[buffer.name] = self._device.zeros(buffer.dtype, buffer.shape)
        return caches | feeds


def check_tokens(decoder: Decoder, prompt: Sequence[int]) -> None:
    if not 0 <= min(prompt) <= max(prompt) < decoder.vocabulary:
        raise InputError(
            f"the prompt has tokens past the {decoder.vocabulary:,} known to the model"
        )


def _integers(*values: int) -> Array:
    return np.array(values, np.int32)
