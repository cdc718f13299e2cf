"""The options of a reply, as `stream`, `replies` and `generate` take them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from fusewright.errors import InputError
from fusewright.llm import arguments
from fusewright.llm.chat.tools import toolbox
from fusewright.llm.grammars import json_rule
from fusewright.llm.sampling import Sampling

MOST_CHOICES = 1024

_MOST_STOPS, _LONGEST_STOP = 64, 1024  # each token's text is searched for them


class ReplyOptions:
    """Checks all that it can with no model at hand. Further options are those of `Sampling`."""

    def __init__(
        self,
        *,
        max_tokens: int = 256,
        chat: bool = True,
        stop: str | Sequence[str] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        template_args: Mapping[str, Any] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> None:
        _refuse_unknown(sampling)
        self.sampling, self._is_seeded = Sampling(**sampling), sampling.get("seed") is not None
        self.max_tokens = arguments.whole("max_tokens", max_tokens, 1)
        self.chat, self.stop = arguments.flag("chat", chat), _stop_strings(stop)
        choice = "auto" if tool_choice is None else tool_choice
        self.tools = toolbox(tools, choice, parallel_tool_calls)
        self.template_args = _template_args(template_args)
        self.json_schema = json_schema
        if json_schema is not None:
            json_rule(json_schema)
        self.given = sampling, self.stop, tool_choice, json_schema  # what a prompt does not show

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or bool(self.tools and self.tools.is_required)

    def sampling_of(self, choice: int) -> Sampling:
        """A prompt's replies count up from the seed. With none, each draws its own."""
        assert self.sampling.seed is not None
        seed = (self.sampling.seed + choice) % 2**64 if self._is_seeded else None
        return replace(self.sampling, seed=seed)


def option_names() -> list[str]:
    own = ReplyOptions.__init__.__kwdefaults__ or {}
    return [*own, *(each.name for each in fields(Sampling))]


def _refuse_unknown(given: Collection[str]) -> None:
    """As Python refuses any unknown keyword, but it would blame `Sampling`."""
    known = option_names()
    if "n" in given:
        raise TypeError("a stream is one reply; `replies` and `generate` take n")
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"a reply has no option {unknown[0]!r}, only {', '.join(known)}")


def _stop_strings(given: object) -> tuple[str, ...]:
    stops = () if given is None else (given,) if isinstance(given, str) else given
    if not isinstance(stops, list | tuple) or not all(isinstance(x, str) and x for x in stops):
        arguments.refuse("stop", "a string or a list of strings, none of them empty", given)
    if len(stops) > _MOST_STOPS or any(len(each) > _LONGEST_STOP for each in stops):
        raise InputError(
            f"stop may have {_MOST_STOPS} strings, of up to {_LONGEST_STOP:,} characters each"
        )
    return tuple(stops)


def _template_args(given: object) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        arguments.refuse("template_args", "a mapping from names to values", given)
    return dict(given)
