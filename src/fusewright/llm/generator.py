"""The public surface of text generation."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from fusewright.core.system import forking
from fusewright.core.system.threads import in_threads
from fusewright.errors import InputError
from fusewright.llm import arguments
from fusewright.llm.arguments import Messages
from fusewright.llm.budget import Budget
from fusewright.llm.engine import Engine
from fusewright.llm.folders import find_folder, open_decoder
from fusewright.llm.plans import Plans
from fusewright.llm.progress import Progress
from fusewright.llm.replies import Completion, LatestStatistics, Reply, Statistics
from fusewright.llm.requests import TextRequest
from fusewright.llm.sampling import Sampling
from fusewright.llm.sizes import Sizes, tuning_for
from fusewright.llm.text import Text
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler
from fusewright.target.cpu.chips import usable_cores

_MOST_SEQUENCES = 1024
_MOST_LOADERS = 4  # each may hold a matrix that is yet to be quantised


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
        self._progress = Progress(arguments.flag("progress", progress))
        warm = arguments.flag("warm", warm)
        if cache_bytes is not None:
            cache_bytes = arguments.whole("cache_bytes", cache_bytes, 1)
        if max_sequences is not None:
            max_sequences = arguments.whole("max_sequences", max_sequences, 1, _MOST_SEQUENCES)
        found, folder = find_target(target), find_folder(model)
        self._compiler = Compiler(found, found.open())
        decoder = self._decoder = open_decoder(folder, found.chip, weights)
        if context is not None:
            context = arguments.whole("the context", context, 2, decoder.context)
        tuning = tuning_for(found.chip)
        tuning = tuning._replace(sequences=max_sequences or tuning.sequences)
        self._budget = Budget(decoder, self._compiler.device, tuning, context, cache_bytes)
        first = self._budget.sizes_for(self._budget.context if context or warm else 1)
        self._text = self._load(folder)
        self._latest, self._growing = LatestStatistics(), forking.lock()
        self._engine = self._engine_with(first)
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
        max_tokens = arguments.whole("max_tokens", max_tokens, 1)
        chat = arguments.flag("chat", chat)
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
        Sampling(temperature, top_k, top_p, seed)  # refused even with no prompts
        max_tokens = arguments.whole("max_tokens", max_tokens, 1)
        chat = arguments.flag("chat", chat)
        requests = []
        for place, prompt in enumerate(arguments.prompts(prompts)):
            sampling = Sampling(temperature, top_k, top_p, seed)  # with no seed, each draws its own
            try:
                requests.append(self._request(prompt, max_tokens, sampling, chat))
            except InputError as error:
                raise InputError(f"prompts[{place}]: {error}") from None
        engine = self._engine_for(max((each.end for each in requests), default=1))
        start = engine.plans.clock()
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

    def _load(self, folder: Path) -> Text:
        """The tokenizer is read beside the weights."""
        texts, done = list[Text](), list[int]()
        with self._progress.stage("Loading the weights") as show:

            def load(weights: Callable[[], int]) -> None:
                done.append(weights())
                show(f"{sum(done) / self._decoder.weight_bytes:.0%}")

            tasks: list[Callable[[], None]] = [lambda: texts.append(Text(folder))]
            tasks += (partial(load, each) for each in self._decoder.loads())
            in_threads(lambda task: task(), tasks, min(usable_cores(), _MOST_LOADERS))
        return texts[0]

    def _request(
        self, prompt: str | Messages, max_tokens: int, sampling: Sampling, chat: bool
    ) -> TextRequest:
        tokens, decoder, limit = (
            self._text.encode(prompt, chat),
            self._decoder,
            self._budget.context,
        )
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) >= limit:
            cure = "" if limit == decoder.context else "; see `context` and `cache_bytes`"
            raise InputError(
                f"the prompt has {len(tokens):,} tokens, which leaves no room for a reply in the "
                f"context limit of {limit:,}{cure}"
            )
        if not 0 <= min(tokens) <= max(tokens) < decoder.vocabulary:
            raise InputError(
                f"the prompt has tokens past the {decoder.vocabulary:,} known to the model"
            )
        count, variant = min(max_tokens, limit - len(tokens)), decoder.variant(len(tokens))
        return TextRequest(tokens, count, sampling, self._text.stop_tokens, variant)

    def _engine_for(self, tokens: int) -> Engine:
        with self._growing:
            if self._engine.plans.sizes.context < tokens:
                self._engine = self._engine_with(self._budget.sizes_for(tokens))
            return self._engine

    def _engine_with(self, chosen: Sizes) -> Engine:
        return Engine(Plans(self._decoder, chosen, self._compiler, self._progress))
