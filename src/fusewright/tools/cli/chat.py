"""The `chat` command. Only the answers go to the standard output."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from io import TextIOWrapper
from typing import Any

import typer

from fusewright.errors import InputError
from fusewright.llm.arguments import ContextError
from fusewright.llm.generator import Generator
from fusewright.llm.replies import Reply
from fusewright.tools.cli import language_models as shared
from fusewright.tools.cli.display import counted, printable

_GREETING = (
    "Ctrl-C ends a reply, and Ctrl-D or /exit the chat. /clear forgets it. "
    "A line that ends in \\ goes on."
)
_FAINT, _PLAIN = "\x1b[2m", "\x1b[0m"


def chat(
    command: typer.Context,
    model: shared.LanguageModel,
    system: shared.System = None,
    max_tokens: shared.MaxTokens = None,
    temperature: shared.Temperature = None,
    top_k: shared.TopK = None,
    top_p: shared.TopP = None,
    min_p: shared.MinP = None,
    repetition_penalty: shared.RepetitionPenalty = None,
    presence_penalty: shared.PresencePenalty = None,
    frequency_penalty: shared.FrequencyPenalty = None,
    seed: shared.SamplingSeed = None,
    stop: shared.Stop = None,
    template_args: shared.TemplateArgs = None,
    weights: shared.Weights = None,
    adapter: shared.Adapter = None,
    context: shared.Context = None,
    target: shared.Target = "auto",
    shard: shared.Shard = True,
) -> None:
    """Chat with a language model. Sampling options that are left out are the model's own."""
    options = shared.reply_options(command)
    generator = shared.open_generator(
        model,
        target,
        weights=weights,
        adapter=adapter,
        context=context,
        shard=shard,
        max_sequences=1,
    )
    options = {"max_tokens": generator.context} | generator.defaults | options
    conversation, is_terminal = Conversation(generator, system, options), sys.stdin.isatty()
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # such a message is then refused
    for line in _typed() if is_terminal else _piped():
        if line.strip() == "/exit":
            break
        if line.strip() == "/clear":
            conversation.turns.clear()
        elif line.strip():
            try:
                conversation.say(line)
            except (InputError, KeyboardInterrupt) as error:
                if not is_terminal:
                    raise
                _note(f"error: {error}" if isinstance(error, InputError) else "Interrupted.")


class Conversation:
    def __init__(self, generator: Generator, system: str | None, options: dict[str, Any]) -> None:
        self._generator, self._options = generator, options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, Any]] = []
        self._reply([{"role": "user", "content": "Hi"}])  # fails now if any message would

    def say(self, line: str) -> None:
        """A reply that is interrupted stays in the history, as far as it has come."""
        message = {"role": "user", "content": line}
        reply = self._with_room(message)
        try:
            with closing(reply):
                _show(reply)
                whole = reply.completion()
        except KeyboardInterrupt:
            if (whole := reply.completion()).content:
                self.turns += [message, whole.message]
            raise
        if whole.content:  # some templates refuse an empty reply
            self.turns += [message, whole.message]
        if whole.finish_reason == "length":
            _note("The reply was cut short at its limit.")

    def _with_room(self, message: dict[str, Any]) -> Reply:
        """A new start is read afresh, so half of the context is freed at once."""
        context = self._generator.context
        room = min(self._options["max_tokens"], context // 4)
        for first in range(0, len(self.turns), 2):
            with suppress(ContextError):
                reply = self._reply([*self.turns[first:], message])
                if reply.statistics.prompt_tokens + (context // 2 if first else room) <= context:
                    break
        else:
            first, reply = len(self.turns), self._reply([message])
        if first:
            _note(f"The context is full, so the chat forgets {counted(first // 2, 'early turn')}.")
            del self.turns[:first]
        return reply

    def _reply(self, messages: list[dict[str, Any]]) -> Reply:
        return self._generator.stream([*self._system, *messages], **self._options)


def _piped() -> Iterator[str]:
    return (line.rstrip("\r\n").removeprefix("\N{BYTE ORDER MARK}") for line in sys.stdin)


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it lets `input` edit lines)
    _note(_GREETING)
    while True:
        try:
            lines = [_asked("> ")]
            while lines[-1].endswith("\\"):
                lines[-1:] = lines[-1][:-1], _asked("  ")
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:
            print(file=sys.stderr)
            _note("Ctrl-D or /exit ends the chat.")
            continue
        yield "\n".join(lines)


def _asked(sign: str) -> str:
    if sys.stdout.isatty():
        return input(sign)
    print(sign, end="", file=sys.stderr, flush=True)
    return input()


def _show(reply: Reply) -> None:
    """Reasoning goes to the standard error, and is faint on a terminal."""
    is_reasoning = False
    try:
        for delta in reply.deltas():
            if delta.reasoning:
                _faint(("" if is_reasoning else "Thinking: ") + delta.reasoning)
                is_reasoning = True
            if delta.content:
                print(end="\n\n" * is_reasoning, file=sys.stderr, flush=True)
                print(shared.without_terminal_codes(delta.content), end="", flush=True)
                is_reasoning = False
    finally:
        print(end="\n" * is_reasoning, file=sys.stderr, flush=True)
        print(flush=True)


def _faint(text: str) -> None:
    text = shared.without_terminal_codes(text)
    is_styled = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"{_FAINT}{text}{_PLAIN}" if is_styled else text, end="", file=sys.stderr, flush=True)


def _note(text: str) -> None:
    _faint(f"{printable(text)}\n")
