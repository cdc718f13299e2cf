"""A model's chat template, and the form of its replies, which the template and tokenizer tell."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fusewright.errors import InputError, ModelError
from fusewright.llm.arguments import Messages
from fusewright.llm.chat import harmony, history
from fusewright.llm.chat.abilities import TemplateAbilities
from fusewright.llm.chat.calls import HERMES, CallSyntax, syntax_of
from fusewright.llm.chat.messages import (
    REASONING_KEYS,
    Message,
    checked_messages,
    tool_call,
    with_reasoning,
)
from fusewright.llm.chat.splitting import ReplySplitter, ReplyStart
from fusewright.llm.chat.tagged import TaggedSplitter, tags_of
from fusewright.llm.chat.tools import Toolbox, functions_of
from fusewright.llm.checkpoint.libraries import extra

_FOR_CALLERS = {"add_generation_prompt", "continue_final_message", "documents"}
_AWAITS_RESULT = "<|tool_response>"  # Gemma 4 ends its calls with this, and not its turn


class FittedChat(NamedTuple):
    """What a template is given."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    arguments: Mapping[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, given = tokenizer, tokenizer.chat_template
        self._source: str = "".join(given.values()) if isinstance(given, dict) else given
        self.added: dict[str, int] = tokenizer.get_added_vocab()
        self._tags = tags_of(self._source, " ".join(self.added))
        marks = harmony.CHANNEL, harmony.MESSAGE
        self._is_harmony = all(each in self._source or each in self.added for each in marks)
        self._abilities = TemplateAbilities(
            lambda said, tools: self.text(FittedChat(said, tools, {}))
        )

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Those that end the model's turn. Its config may list only the end of a document."""
        if self._is_harmony:
            names: Sequence[str] = harmony.TURN_ENDS
        else:
            after = self._abilities.after_reply.lstrip()
            special = (
                x.content for x in self._tokenizer.added_tokens_decoder.values() if x.special
            )
            names = [name for name in special if name.strip() and after.startswith(name)]
            names += [_AWAITS_RESULT] * (_AWAITS_RESULT in self._source)
        return frozenset(self.added[name] for name in names if name in self.added)

    def fit(
        self, prompt: Messages, tools: Toolbox | None, arguments: Mapping[str, Any]
    ) -> FittedChat:
        own = {*inspect.signature(self._tokenizer.apply_chat_template).parameters} - _FOR_CALLERS
        if taken := sorted(arguments.keys() & {*own, "self", "messages", "conversations"}):
            raise InputError(f"template_args cannot set {taken[0]!r}")
        template, listed = self._abilities, None
        messages = checked_messages(prompt, "" if template.takes_parts else "\n")
        if not tools and not template.takes_strings:  # it has its own idea of content
            return FittedChat(_in_parts(prompt, messages, template), None, arguments)
        if not re.search("""['"]developer['"]""", self._source):
            messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
        for place, each in enumerate(messages):
            follower = messages[place + 1]["role"] if place + 1 < len(messages) else None
            if each["role"] == "assistant" and (follower or not _continues(arguments)):
                messages[place] = self._taken_apart(each, follower == "tool", tools)
        if any("tool_calls" in each for each in messages):
            messages = history.with_calls(messages, template, self._syntax)
        if tools:
            messages, listed = history.with_tools(messages, tools.listed, template)
        messages = history.with_instructions(messages, template)
        return FittedChat(messages, listed, arguments)

    def text(self, chat: FittedChat) -> str:
        return str(self._apply(chat, tokenize=False))

    def tokens(self, chat: FittedChat) -> list[int]:
        return list(self._apply(chat, return_dict=False, tokenizer_kwargs={"verbose": False}))

    def splitter(self, chat: FittedChat, text: str, tools: Toolbox | None) -> ReplySplitter:
        """For the reply to a chat, of which the template has made this `text`."""
        opener, closer, end = "".join(self._tags.opener), self._tags.closer, text.rstrip()
        start = ReplyStart.ANSWERING if end.endswith(closer) else ReplyStart.OPEN
        if _continues(chat.arguments):
            begun = str(chat.messages[-1]["content"]).lstrip()
            is_inside = begun.startswith(opener) and closer not in begun
            start = ReplyStart.REASONING if is_inside else ReplyStart.ANSWERING
        elif end.endswith(opener) and self._tags.is_known:
            start = ReplyStart.REASONING
        return self._splitter(start, tools)

    @cached_property
    def _syntax(self) -> CallSyntax:
        has_tools = self._abilities.takes_tools or self._abilities.takes_tools_in_system
        return syntax_of(self._source) if has_tools else HERMES

    def _splitter(self, start: ReplyStart, tools: Toolbox | None) -> ReplySplitter:
        if self._is_harmony:
            return harmony.HarmonySplitter(tools, start)
        return TaggedSplitter(tools, start, self._tags, self._syntax if tools else HERMES)

    def _taken_apart(self, message: Message, has_results: bool, tools: Toolbox | None) -> Message:
        """Content may be a reply's whole text, where the template wants its parts."""
        text, start = message["content"], ReplyStart.OPEN
        opener, closer = "".join(self._tags.opener), self._tags.closer
        has_calls = has_results and "tool_calls" not in message and self._abilities.takes_calls
        if self._is_harmony:
            has_reasoning = harmony.CHANNEL in text
        else:
            is_marked = closer in text and REASONING_KEYS[0] not in message
            if has_reasoning := is_marked and self._tags.is_known:
                has_reasoning = self._abilities.takes_reasoning
                start = ReplyStart.OPEN if opener in text else ReplyStart.REASONING
        if not has_reasoning and not has_calls:
            return message
        known = Toolbox([], functions_of(tools.listed if tools else []))
        parts = self._splitter(start, known if has_calls else None).feed(text, last=True)
        message = with_reasoning(message | {"content": parts.content}, parts.reasoning)
        calls = [tool_call(name, json.loads(given)) for name, given in parts.calls]
        return message | {"tool_calls": calls} if calls else message

    def _apply(self, chat: FittedChat, **how: Any) -> Any:
        arguments = {"add_generation_prompt": not _continues(chat.arguments), **chat.arguments}
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages, chat.tools, **arguments, **how
            )
        except Exception as error:  # whatever the template's expressions raise
            is_refusal = type(error) is extra("jinja2").TemplateError  # from its `raise_exception`
            is_plain = len(chat.messages) == 1 and not chat.tools and not chat.arguments
            if is_refusal or (not is_plain and self._abilities.takes_strings):
                raise InputError(f"the chat template refuses these messages: {error}") from None
            raise ModelError(f"the chat template failed on this prompt: {error}") from None


def _in_parts(
    given: Messages, checked: list[Message], template: TemplateAbilities
) -> list[Message]:
    def content(original: object, text: str) -> object:
        if isinstance(original, list | tuple):
            return original
        return [{"type": "text", "text": text}] if template.takes_parts else text

    pairs = zip(given, checked, strict=True)
    return [each | {"content": content(x.get("content"), each["content"])} for x, each in pairs]


def _continues(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("continue_final_message"))
