"""The public surface of text generation."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console

from fusewright.core.system import forking
from fusewright.errors import DeviceError, InputError
from fusewright.llm import arguments, sizes
from fusewright.llm.arguments import Messages
from fusewright.llm.engine import Engine
from fusewright.llm.folders import find_folder, open_decoder
from fusewright.llm.plans import Plans
from fusewright.llm.replies import Completion, LatestStatistics, Reply, Statistics
from fusewright.llm.requests import Request
from fusewright.llm.sampling import Sampling
from fusewright.llm.sizes import Sizes
from fusewright.llm.text import Text
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler

_LEAST_CAPACITY = 512
_MOST_SEQUENCES = 1024
_CACHE_SHARE = 0.9  # by default, of the memory that the weights leave: plans need room too


class Generator:
    """A language model on a device. Threads may share it, and their replies join one batch."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        target: str = "auto",
        *,
        weights: str | None = None,
        context: int | None = None,
        cache_bytes: int | None = None,
        max_sequences: int | None = None,
        warm: bool = False,
        progress: bool = False,
    ) -> None:
        """`model` is a hub name, a checkpoint's folder, or one from ONNX Runtime's model builder.

        `weights` is "int4" or "int8", and quantises a checkpoint as it is loaded. `context` limits
        one sequence's tokens, `cache_bytes` the KV cache that all share, and `max_sequences` how
        many are in a batch. `warm` makes every plan now, and not when it is first needed.
        `progress` shows the slow steps on the standard error stream.
        """
        if not isinstance(target, str):
            arguments.refuse("the target", 'a name such as "cpu"', target)
        self._progress, warm = arguments.flag("progress", progress), arguments.flag("warm", warm)
        if cache_bytes is not None:
            cache_bytes = arguments.whole("cache_bytes", cache_bytes, 1)
        if max_sequences is not None:
            max_sequences = arguments.whole("max_sequences", max_sequences, 1, _MOST_SEQUENCES)
        found, folder = find_target(target), find_folder(model)
        self._compiler = Compiler(found, found.open())
        self._room = self._compiler.device.free_bytes()
        decoder = self._decoder = open_decoder(folder, found.chip, weights)
        if context is not None:
            context = arguments.whole("the context", context, 2, decoder.context)
        tuning = sizes.tuning_for(found.chip)
        self._tuning = tuning._replace(sequences=max_sequences or tuning.sequences)
        if decoder.is_paged:
            first = self._paged(context, cache_bytes)
            self._limit = first.context
        else:
            self._limit = self._unpaged_limit(context, cache_bytes)
            first = self._unpaged(self._limit if context or warm else 1)
        self._text = Text(folder)
        self._load()
        self._latest, self._growing = LatestStatistics(), forking.lock()
        self._engine = Engine(Plans(decoder, first, self._compiler, self._stage))
        if warm:
            self._engine.runner.warm()

    @property
    def statistics(self) -> Statistics:
        """Of the reply that this thread last asked for or read, or else of any thread's latest."""
        return self._latest.get()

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
        max_tokens, chat = (
            arguments.whole("max_tokens", max_tokens, 1),
            arguments.flag("chat", chat),
        )
        request = self._request(prompt, max_tokens, sampling, chat)
        return Reply(self._engine_for(request.end), request, self._text, self._latest)

    def generate(
        self,
        prompts: Sequence[str | Messages],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
    ) -> list[Completion]:
        """For each prompt, the whole of what `stream` would give. They are written together."""
        Sampling(temperature, top_k, top_p, seed)
        max_tokens, chat = (
            arguments.whole("max_tokens", max_tokens, 1),
            arguments.flag("chat", chat),
        )
        requests = []
        for place, prompt in enumerate(arguments.prompts(prompts)):
            sampling = Sampling(temperature, top_k, top_p, seed)  # with no seed, each draws its own
            try:
                requests.append(self._request(prompt, max_tokens, sampling, chat))
            except InputError as error:
                raise InputError(f"prompts[{place}]: {error}") from None
        engine = self._engine_for(max((each.end for each in requests), default=1))
        start = engine.clock()
        try:
            for each in requests:
                each.wanted = each.end
            engine.wait_for(requests)
        finally:
            for each in requests:
                each.is_dropped = True
        replies = [Completion.of(each, self._text, start) for each in requests]
        if replies:
            self._latest.set(replies[-1].statistics)
        return replies

    def _load(self) -> None:
        with self._stage("Loading the weights") as show:
            for share in self._decoder.load():
                show(f"{share:.0%}")

    def _request(
        self, prompt: str | Messages, max_tokens: int, sampling: Sampling, chat: bool
    ) -> Request:
        tokens, decoder = self._text.encode(prompt, chat), self._decoder
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) >= self._limit:
            cure = "" if self._limit == decoder.context else "; see `context` and `cache_bytes`"
            raise InputError(
                f"the prompt has {len(tokens):,} tokens, which leaves no room for a reply in the "
                f"context limit of {self._limit:,}{cure}"
            )
        if not 0 <= min(tokens) <= max(tokens) < decoder.vocabulary:
            raise InputError(
                f"the prompt has tokens past the {decoder.vocabulary:,} known to the model"
            )
        count, variant = min(max_tokens, self._limit - len(tokens)), decoder.variant(len(tokens))
        return Request(tokens, count, sampling, self._text.stop_tokens, variant)

    def _paged(self, context: int | None, cache_bytes: int | None) -> Sizes:
        decoder = self._decoder
        model = self._tuning, decoder.token_bytes, context or decoder.context
        if cache_bytes is None:
            room = int((self._room - decoder.weight_bytes) * _CACHE_SHARE)
            least = context or min(_LEAST_CAPACITY, decoder.context)
            found = sizes.by_default(*model, least, room)
        else:
            found, tokens = sizes.within(*model, cache_bytes), context or 2
            if found.cache_bytes > cache_bytes or found.context < tokens:
                _refuse_cache(cache_bytes, sizes.holding(*model, tokens).cache_bytes, tokens)
        self._check_memory(found.cache_bytes, found.context)
        return found

    def _unpaged_limit(self, context: int | None, cache_bytes: int | None) -> int:
        limit, size = context or self._decoder.context, self._decoder.token_bytes[None]
        if cache_bytes is None:
            return limit
        page = self._tuning.page
        if (held := cache_bytes // (size * page) * page) < (tokens := context or 2):
            _refuse_cache(cache_bytes, -(-tokens // page) * page * size, tokens)
        return min(limit, held)

    def _unpaged(self, tokens: int) -> Sizes:
        """Such a cache grows by powers of two, as attention may read all of it."""
        capacity = min(max(1 << (tokens - 1).bit_length(), _LEAST_CAPACITY), self._limit)
        self._check_memory(capacity * self._decoder.token_bytes[None], capacity)
        return sizes.unpaged(self._tuning, capacity, self._decoder.context)

    def _engine_for(self, tokens: int) -> Engine:
        with self._growing:
            if self._engine.plans.sizes.context < tokens:
                plans = Plans(self._decoder, self._unpaged(tokens), self._compiler, self._stage)
                self._engine = Engine(plans)
            return self._engine

    def _check_memory(self, cache: int, tokens: int) -> None:
        if (weights := self._decoder.weight_bytes) + cache > self._room:
            raise DeviceError(
                f"the model needs {weights / 1e9:,.2f} GB for weights and {cache / 1e9:,.2f} GB "
                f"for a cache with a context of {tokens:,} tokens, but {self._compiler.device.name} "
                f"has {self._room / 1e9:,.2f} GB; try int4 weights, or a smaller context or cache"
            )

    @contextmanager
    def _stage(self, name: str) -> Iterator[Callable[[str], None]]:
        console = Console(stderr=True, quiet=not self._progress, markup=False, highlight=False)
        start = time.perf_counter()
        with console.status(name) as status:
            yield lambda detail: status.update(f"{name}: {detail}")
        console.print(f"{name} took {time.perf_counter() - start:.1f} s.", soft_wrap=True)


def _refuse_cache(cache_bytes: int, needed: int, tokens: int) -> None:
    arguments.refuse("cache_bytes", f"at least {needed:,} to hold {tokens:,} tokens", cache_bytes)
