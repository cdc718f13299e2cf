"""The public surface of text generation."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from fusewright.core.system import forking
from fusewright.core.system.threads import in_threads
from fusewright.errors import InputError, UnsupportedError
from fusewright.llm import arguments
from fusewright.llm.arguments import ContextError, Prompt
from fusewright.llm.budget import Budget
from fusewright.llm.chat.lark import LarkWriter
from fusewright.llm.engine import Engine, EngineLoad
from fusewright.llm.folders import open_decoder, open_text
from fusewright.llm.grammars import Grammars
from fusewright.llm.locations import find_model
from fusewright.llm.options import MOST_CHOICES, ReplyOptions
from fusewright.llm.plans import Plans
from fusewright.llm.progress import Progress
from fusewright.llm.ranks.joining import join
from fusewright.llm.records import Completion, Statistics
from fusewright.llm.replies import LatestStatistics, Reply, Transcript, completions
from fusewright.llm.requests import TextRequest
from fusewright.llm.sizes import Sizes, tuning_for
from fusewright.llm.text import Text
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
        adapter: str | os.PathLike[str] | None = None,
        context: int | None = None,
        cache_bytes: int | None = None,
        max_sequences: int | None = None,
        warm: bool = False,
        resident: bool = False,
        progress: bool = False,
        shard: bool = True,
    ) -> None:
        """`model` is a hub name, a checkpoint's folder, a GGUF file, or an ONNX builder's folder.

        `weights` is "int4", "int8" or "mixed", and quantises a checkpoint as it is loaded.
        `adapter` is a PEFT LoRA's folder or hub name. `context` limits one sequence's tokens,
        `cache_bytes` the KV cache that all share, and `max_sequences` how many are in a batch.
        `warm` makes every plan now, and not when it is first needed. `resident` does so too, and
        takes the memory that later replies would: the CPU's whole cache, and what schemas need.
        `progress` shows the slow steps on the standard error stream. Under torchrun the ranks
        share one model and must make the same calls, unless `shard` is off.
        """
        if not isinstance(target, str):
            arguments.refuse("the target", 'a name such as "cpu"', target)
        progress, shard = arguments.flag("progress", progress), arguments.flag("shard", shard)
        warm = arguments.flag("warm", warm) | arguments.flag("resident", resident)
        if cache_bytes is not None:
            cache_bytes = arguments.whole("cache_bytes", cache_bytes, 1)
        if max_sequences is not None:
            max_sequences = arguments.whole("max_sequences", max_sequences, 1, _MOST_SEQUENCES)
        self._latest, self._growing = LatestStatistics(), forking.lock()
        self._engines = WeakSet[Engine]()  # one that was outgrown lasts as long as its replies
        ranks = self._ranks = join(shard)
        self.rank, self._progress = ranks.rank, Progress(progress and ranks.rank == 0)
        with ranks.failing_together():
            self._compiler, folder = ranks.compiler(target), find_model(model)
            chip, device = self._compiler.target.chip, self._compiler.device
            is_local = isinstance(adapter, str | os.PathLike) and os.path.isdir(adapter)
            lora, name = (Path(adapter), None) if adapter and is_local else (None, adapter)
            ranks.agree(folder, lora, weights=weights, warm=warm, adapter=name)
            decoder = open_decoder(folder, chip, weights, adapter, ranks.share)
            decoder = self._decoder = ranks.part(decoder)
            if context is not None:
                context = arguments.whole("the context", context, 2, decoder.context)
            tuning, room = tuning_for(chip), ranks.room(device, decoder)
            tuning = tuning._replace(sequences=max_sequences or tuning.sequences)
            self._budget = Budget(decoder, device, tuning, context, cache_bytes, room)
            first = self._budget.sizes_for(self._budget.context if context or warm else 1)
            text = self._text = self._load(folder)
            self._grammars = Grammars(text.tokenizer, decoder.vocabulary, text.stop_tokens)
            self._engine = self._engine_with(first, warm)
            if resident:
                self._occupy()

    @property
    def statistics(self) -> Statistics:
        """Of the reply that this thread last asked for or read, or else of any thread's latest."""
        return self._latest.get()

    @property
    def context(self) -> int:
        """The most tokens of one prompt and its reply."""
        return self._budget.context

    @property
    def max_sequences(self) -> int:
        return self._engine.plans.sizes.sequences

    @property
    def defaults(self) -> dict[str, Any]:
        """The model's own sampling options. They apply only where a caller passes them on."""
        return self._text.config.sampling()

    @property
    def load(self) -> EngineLoad:
        """How many replies run and wait, and how many of the cache's pages they hold."""
        return self._engine.load

    def stream(self, prompt: Prompt, **options: Any) -> Reply:
        """The reply in pieces, until a stop token or string, `max_tokens` or the context's end.

        `prompt` is a list of messages or of token ids, or a string: the user's message, or with
        `chat=False` the text to continue. `ReplyOptions` and `Sampling` list the options.
        """
        return self._replies([self._transcripts(prompt, 1, ReplyOptions(**options))])[0]

    def replies(self, prompt: Prompt, *, n: int = 1, **options: Any) -> list[Reply]:
        """`n` streams for one prompt, whose seeds count up from `seed`."""
        n = arguments.whole("n", n, 1, MOST_CHOICES)
        return self._replies([self._transcripts(prompt, n, ReplyOptions(**options))])

    def generate(
        self, prompts: Sequence[Prompt], *, n: int = 1, **options: Any
    ) -> list[Completion]:
        """For each prompt in turn, the whole of its `n` replies. All are written together."""
        n, chosen = arguments.whole("n", n, 1, MOST_CHOICES), ReplyOptions(**options)
        transcripts = []
        for place, prompt in enumerate(arguments.prompts(prompts)):
            try:
                transcripts.append(self._transcripts(prompt, n, chosen))
            except InputError as error:
                raise type(error)(f"prompts[{place}]: {error}") from None
        return completions(self._replies(transcripts))

    def step(self) -> bool:
        """Takes one step for the replies that have been started. False once none is left."""
        with self._growing:
            engines = list(self._engines)
        return sum(each.advance() for each in engines) > 0

    def decode(self, tokens: Sequence[int]) -> str:
        return self._text.decode(self._known(arguments.token_ids(tokens)))

    def token_bytes(self, token: int) -> bytes:
        return self._text.token_bytes(*self._known([arguments.whole("the token", token, 0)]))

    def follow(self) -> None:
        """On a rank other than 0: takes its part in rank 0's replies, until that has ended."""
        self._ranks.follow(self._engine)

    def leave(self) -> None:
        """Ends this rank's part before its process does. On rank 0, that lets followers return."""
        self._ranks.leave()

    def check(self) -> None:
        """Raises DeviceError if another rank has ended, which an idle rank would not notice."""
        self._ranks.check()

    def _load(self, folder: Path) -> Text:
        """The tokenizer is read beside the weights."""
        texts, done = list[Text](), list[int]()
        with self._progress.stage("Loading the weights") as show:

            def load(weights: Callable[[], int]) -> None:
                done.append(weights())
                show(f"{sum(done) / self._decoder.weight_bytes:.0%}")

            tasks: list[Callable[[], None]] = [lambda: texts.append(open_text(folder))]
            tasks += (partial(load, each) for each in self._decoder.loads())
            in_threads(lambda task: task(), tasks, min(usable_cores(), _MOST_LOADERS))
        return texts[0]

    def _occupy(self) -> None:
        """A host lends memory as it is first written, and kept prefixes write it all in time."""
        for array in self._engine.runner.state.values():
            if isinstance(array, np.ndarray):
                array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] |= 0
        with suppress(UnsupportedError):  # which a request with a schema will hear of
            _ = self._grammars.tokens

    def _transcripts(self, prompt: Prompt, n: int, options: ReplyOptions) -> list[Transcript]:
        text, decoder, limit = self._text, self._decoder, self.context
        options.sampling.check_tokens(decoder.vocabulary)
        tokens, template, splitter = text.prompt(prompt, options, limit)
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) >= limit:
            cure = "" if limit == decoder.context else "; see `context` and `cache_bytes`"
            raise ContextError(
                f"the prompt has {len(tokens):,} tokens, which leaves no room for a reply in the "
                f"context limit of {limit:,}{cure}"
            )
        self._known(tokens)
        count, variant = min(options.max_tokens, limit - len(tokens)), decoder.variant(len(tokens))
        stops, grammar = text.stop_tokens | (template.stop_tokens if template else set()), None
        if options.is_constrained:
            lark = LarkWriter(template.added if template else {})
            start = splitter.grammar(lark, options.json_schema, max(count // 2, 1))
            name = "the schema of a tool or of the reply" if options.tools else "json_schema"
            grammar = self._grammars.compile(lark.grammar(start), name)
        transcripts = []
        for choice in range(n):
            request = TextRequest(
                tokens, count, options.sampling_of(choice), stops, variant, grammar, decoder.renewal
            )
            self._ranks.note(request, (options.given, choice))
            transcripts.append(Transcript(request, text, options.stop, splitter))
        return transcripts

    def _known(self, tokens: list[int] | None) -> list[int]:
        if tokens is None:
            raise InputError("tokens must be a list of token ids")
        if max(tokens, default=0) >= (vocabulary := self._decoder.vocabulary):
            raise InputError(f"the prompt has tokens past the {vocabulary:,} known to the model")
        return tokens

    def _replies(self, groups: list[list[Transcript]]) -> list[Reply]:
        engine = self._engine_for(max((group[0].request.end for group in groups), default=1))
        return [Reply(engine, each, self._latest) for group in groups for each in group]

    def _engine_for(self, tokens: int) -> Engine:
        with self._growing:
            if self._engine.plans.sizes.context < tokens:
                self._engine = self._engine_with(self._budget.sizes_for(tokens))
            return self._engine

    def _engine_with(self, chosen: Sizes, warm: bool = False) -> Engine:
        plans = Plans(self._decoder, chosen, self._compiler, self._progress)
        self._engines.add(engine := self._ranks.engine(plans, warm))
        return engine
