"""Grammars that a reply must follow. llguidance says which tokens may come next."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.system import forking
from fusewright.errors import InputError, UnsupportedError
from fusewright.llm import arguments
from fusewright.llm.checkpoint.libraries import extra

# With no bound, a model that would rather write something else writes spaces to the end.
_LAYOUT = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_MOST_REASON = 300  # characters
# llguidance recurses through a schema, up to 4 KB for each value, and an overflow ends the process.
_MOST_VALUES, _STACK_BYTES = 10_000, 1 << 28
_starting = forking.lock()  # the size of new stacks is the whole process's


def json_rule(schema: object, name: str = "json_schema", lenient: bool = False) -> str:
    """For a Lark grammar, what stands for the JSON that follows a schema.

    If `lenient`, keywords and formats that llguidance cannot enforce are ignored.
    """
    if not isinstance(schema, Mapping):
        arguments.refuse(name, 'a JSON schema, such as {"type": "object"}', schema)
    try:
        options = {**_LAYOUT, "lenient": lenient}
        text = json.dumps({"x-guidance": options, **schema}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    values: list[object] = [schema]
    for value in values:
        if isinstance(value, Mapping | list | tuple):
            values += value.values() if isinstance(value, Mapping) else value
        if len(values) > _MOST_VALUES:
            raise InputError(f"{name} has more than {_MOST_VALUES:,} values")
    return f"%json {text}"


class Grammars:
    """Compiles grammars for one model. Any thread may call."""

    def __init__(self, tokenizer: Any, vocabulary: int, stops: Collection[int]) -> None:
        """`tokenizer` is transformers', and `vocabulary` the number of the model's logits."""
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._stops = sorted(token for token in stops if 0 <= token < vocabulary)

    def compile(self, lark: str, name: str = "json_schema") -> Grammar:
        """Of llguidance's Lark. A stop token may come, and ends the reply, where it is complete."""
        library = extra("llguidance")
        limits = library.LLParserLimits(verbose_errors=False)  # they would quote the reply
        tokens = self.tokens
        matcher = _on_a_deep_stack(
            lambda: library.LLMatcher(tokens, lark, log_level=0, limits=limits)
        )
        matcher.compute_bitmask()  # some grammars fail only here
        if matcher.is_error():
            raise InputError(f"{name} cannot be used: {_reason(matcher)}")
        return Grammar(matcher)

    @cached_property
    def tokens(self) -> Any:
        """llguidance's trie of the vocabulary, which takes up to a second to build."""
        if not self._stops:
            raise UnsupportedError("a reply cannot follow a grammar: the model has no stop token")
        size = max(self._vocabulary, len(self._tokenizer))
        try:
            return extra("llguidance.hf").from_tokenizer(self._tokenizer, size, self._stops)
        except ValueError as error:
            raise UnsupportedError(f"llguidance cannot read the tokenizer: {error}") from None


class Grammar:
    """Any number of requests may share one."""

    def __init__(self, start: Any) -> None:
        self._start = start

    def matcher(self) -> Any:
        return self._start.deep_copy()


class Constraint:
    """One reply's place in a grammar. It follows from the reply's tokens, whatever befalls it."""

    def __init__(self, grammar: Grammar, prompt: int) -> None:
        self._grammar, self._prompt = grammar, prompt
        self._place: tuple[Any, int] | None = None  # a matcher, and the length that it is at

    def allowed(self, tokens: Sequence[int]) -> Array:
        """A bit for each token that may follow this prompt and reply, in int32 words."""
        place, self._place = self._place, None  # an interrupt leaves none that is half moved
        matcher, length = place or (self._grammar.matcher(), self._prompt)
        matcher.consume_tokens(tokens[length:])
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise InputError(f"the reply cannot go on in its grammar: {_reason(matcher)}")
        self._place = matcher, len(tokens)
        return np.frombuffer(mask, np.int32)


def _on_a_deep_stack(work: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as pool:
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _reason(matcher: Any) -> str:
    """Without the lines that quote the grammar, or the place in it, which no user wrote."""
    first, *later = str(matcher.get_error()).strip().splitlines()
    reason = " ".join([first, *(line for line in later if line.startswith("error: "))])
    reason = reason.replace("NoExtensionBias", "no text can follow it")
    return _PLACE.sub("", reason)[:_MOST_REASON]
