"""The public surface of text generation."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from fusewright.errors import DeviceError, InputError
from fusewright.llm import arguments
from fusewright.llm.arguments import Messages
from fusewright.llm.folders import find_folder, open_decoder
from fusewright.llm.loop import DecodeLoop, check_tokens
from fusewright.llm.replies import Reply, ReplyTurns, Statistics
from fusewright.llm.sampling import Sampling
from fusewright.llm.text import Text
from fusewright.runtime.targets import find_target

_LEAST_CAPACITY = 512


class Generator:
    """A language model on a device. Threads may share it, and their replies take turns."""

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
        if not isinstance(target, str):
            arguments.refuse("the target", 'a name such as "cpu"', target)
        self._progress = arguments.flag("progress", progress)
        self._target, folder = find_target(target), find_folder(model)
        self._device = self._target.open()
        self._room = self._device.free_bytes()
        decoder = self._decoder = open_decoder(folder, self._target.chip, weights)
        if context is not None:
            context = arguments.whole("the context", context, 2, decoder.context)
        self._text, self._context = Text(folder), context
        self._check_memory(self._capacity(1))
        with self._stage("Loading the weights") as show:
            for share in decoder.load():
                show(f"{share:.0%}")
        self._loop: DecodeLoop | None = None
        self._turns = ReplyTurns((self._room - decoder.weight_bytes) // 2)  # programs need room too

    @property
    def statistics(self) -> Statistics:
        """Of the reply that this thread last asked for or read, or else of any thread's latest."""
        return self._turns.statistics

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
    ) -> Reply:
        """The reply in pieces, until a stop token, `max_tokens` or the end of the context.

        `prompt` is a list of messages, or a string: the user's message, or with `chat=False` the
        text to continue. A temperature of 0 takes the likeliest token, and a `top_k` of 0 is off.
        """
        sampling = Sampling(temperature, top_k, top_p, seed)
        max_tokens = arguments.whole("max_tokens", max_tokens, 1)
        tokens = self._text.encode(prompt, arguments.flag("chat", chat))
        limit = self._context or self._decoder.context
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) >= limit:
            raise InputError(
                f"the prompt has {len(tokens):,} tokens, which leaves no room for a reply in the "
                f"context limit of {limit:,}"
            )
        check_tokens(self._decoder, tokens)
        count = min(max_tokens, limit - len(tokens))
        with self._turns.lock:
            loop = self._loop_for(self._capacity(len(tokens) + count))
            loop.prepare(len(tokens), sampling)
        return Reply(self._turns, loop, self._text, tokens, count, sampling)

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

    def _loop_for(self, capacity: int) -> DecodeLoop:
        if self._loop is None or self._loop.capacity < capacity:
            self._check_memory(capacity)
            if self._loop:
                self._loop.free_caches()
            self._loop = DecodeLoop(
                self._decoder, self._target, self._device, capacity, self._stage
            )
        return self._loop

    @contextmanager
    def _stage(self, name: str) -> Iterator[Callable[[str], None]]:
        console = Console(stderr=True, quiet=not self._progress, markup=False, highlight=False)
        start = time.perf_counter()
        with console.status(name) as status:
            yield lambda detail: status.update(f"{name}: {detail}")
        console.print(f"{name} took {time.perf_counter() - start:.1f} s.", soft_wrap=True)
