"""The public surface of text generation."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console

from fusewright.errors import DeviceError, InputError
from fusewright.generation.folders import find_folder, open_decoder
from fusewright.generation.loop import Loop
from fusewright.generation.sampling import Sampling
from fusewright.generation.text import Messages, Text
from fusewright.runtime.targets import find_target

_LEAST_CAPACITY = 512


@dataclass
class Statistics:
    """Of one prompt so far, by the wall clock and without compiling."""

    prompt_tokens: int = 0
    tokens: int = 0  # a stop token counts
    stopped: bool = False  # the model ended its text
    first_token_seconds: float = 0.0
    tokens_per_second: float = 0.0  # after the first


class Generator:
    """A language model on a device. It writes one text at a time."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        target: str = "auto",
        *,
        weights: str | None = None,
        context: int | None = None,
        progress: bool = False,
    ) -> None:
        """`model` is a hub name, a checkpoint's folder, or one from ONNX Runtime's model builder.

        `weights` is "int4" or "int8", and quantises a checkpoint as it is loaded. `context` fixes
        the cache's length in tokens; without it, a prompt that needs a longer cache than any
        before it compiles anew. `progress` shows the slow steps on the standard error stream.
        """
        self._target, folder = find_target(target), find_folder(model)
        self._decoder = open_decoder(folder, self._target.chip, weights)
        if context is not None and not 1 < context <= self._decoder.context:
            raise InputError(f"the context must be 2 to {self._decoder.context:,}, not {context:,}")
        self._text, self._context = Text(folder), context
        self._console = Console(stderr=True, quiet=not progress, markup=False, highlight=False)
        self._device = self._target.open()
        self._room = self._device.free_bytes()
        self._check_memory(self._capacity(1))
        self._loop: Loop | None = None
        self.statistics = Statistics()

    def stream(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
    ) -> Iterator[str]:
        """The reply in pieces, until a stop token, `max_tokens` or the end of the context.

        `prompt` is a list of messages, or a string: the user's message, or with `chat=False` the
        text to continue. A temperature of 0 takes the likeliest token, and a `top_k` of 0 is off.
        """
        sampling, tokens = (
            Sampling(temperature, top_k, top_p, seed),
            self._text.encode(prompt, chat),
        )
        limit = self._context or self._decoder.context
        if max_tokens < 1:
            raise InputError(f"max_tokens must be 1 or more, not {max_tokens}")
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) >= limit:
            raise InputError(
                f"the prompt has {len(tokens):,} tokens, which leaves no room for a reply in the "
                f"context limit of {limit:,}"
            )
        count = min(max_tokens, limit - len(tokens))
        loop = self._loop_for(self._capacity(len(tokens) + count))
        loop.prepare(len(tokens), sampling)
        self.statistics = Statistics(len(tokens))
        return self._text.pieces(
            self._reply(loop, tokens, count, sampling, self.statistics), tokens
        )

    def _reply(
        self, loop: Loop, prompt: Sequence[int], count: int, sampling: Sampling, so_far: Statistics
    ) -> Iterator[int]:
        start = time.perf_counter()
        for token in loop.tokens(prompt, count, sampling):
            seconds = time.perf_counter() - start
            if so_far.tokens:
                so_far.tokens_per_second = so_far.tokens / (seconds - so_far.first_token_seconds)
            else:
                so_far.first_token_seconds = seconds
            so_far.tokens += 1
            if token in self._text.stop_tokens:
                so_far.stopped = True
                return
            yield token

    def _capacity(self, tokens: int) -> int:
        rounded = max(1 << (tokens - 1).bit_length(), _LEAST_CAPACITY)
        return self._context or min(rounded, self._decoder.context)

    def _check_memory(self, capacity: int) -> None:
        weights, cache = self._decoder.weight_bytes, self._decoder.cache_bytes(capacity)
        if weights + cache > self._room:
            raise DeviceError(
                f"the model needs {weights / 1e9:,.2f} GB for weights and {cache / 1e9:,.2f} GB "
                f"for a cache of {capacity:,} tokens, but {self._device.name} has "
                f"{self._room / 1e9:,.2f} GB; try int4 weights or a shorter context"
            )

    def _loop_for(self, capacity: int) -> Loop:
        if self._loop is None or self._loop.capacity < capacity:
            self._check_memory(capacity)
            if self._loop is None:
                with self._stage("Loading the weights") as show:
                    for share in self._decoder.load():
                        show(f"{share:.0%}")
            self._loop = Loop(self._decoder, self._target, self._device, capacity, self._stage)
        return self._loop

    @contextmanager
    def _stage(self, name: str) -> Iterator[Callable[[str], None]]:
        start = time.perf_counter()
        with self._console.status(name) as status:
            yield lambda detail: status.update(f"{name}: {detail}")
        self._console.print(f"{name} took {time.perf_counter() - start:.1f} s.", soft_wrap=True)
