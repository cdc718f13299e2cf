"""Writes a grammar in llguidance's Lark."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

from fusewright.llm.chat.tools import Schema, parameters_of
from fusewright.llm.grammars import json_rule

SPACE = r"/[ \n]{1,2}/?"


class LarkWriter:
    """Each method gives an expression, which may stand in a sequence of others."""

    def __init__(self, added: Mapping[str, int]) -> None:
        """`added` has the tokens that stand for themselves, and that no text matches."""
        self._added, self._rules = added, list[str]()

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule_{len(self._rules)}')}{options}: {body}")
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def words(self, *words: str) -> str:
        return " ".join(
            f"<[{self._added[each]}]>" if each in self._added and each.strip() else _quoted(each)
            for each in words
            if each
        )

    def until(self, end: str, pattern: str = ".*") -> str:
        """Text, and then the first `end`."""
        if end in self._added:
            return f"{self.rule(f'/(?s:{pattern})/')} {self.words(end)}"
        return self.rule(f"/(?s:{pattern})/ {_quoted(end)}", "[lazy]")

    def thought(self, end: str, tokens: int) -> str:
        """At most so many tokens, and then `end`."""
        if end not in self._added:  # a limit on its tokens would cut `end` off too
            return self.until(end, f".{{0,{tokens}}}")
        return f"{self.rule('/(?s:.*)/', f'[max_tokens={tokens}]')} {self.words(end)}"

    def json(self, schema: object) -> str:
        return self.rule(json_rule(schema))

    def arguments(self, function: Schema, schema: object = None) -> str:
        """The JSON of all of them, or of the one that has this `schema`."""
        whole = parameters_of(function)
        own = whole if schema is None else schema if isinstance(schema, Mapping) else {}
        if "$ref" in str(own):
            own = {key: whole[key] for key in ("$defs", "definitions") if key in whole} | dict(own)
        return self.rule(json_rule(own, "the schema of a tool", not function.get("strict")))

    def in_order(self, items: Sequence[tuple[str, bool]], between: str = "") -> str:
        """Each item comes with whether it is required."""
        later = first = '""'
        for item, is_required in reversed(items):
            first = self.rule(f"{item} {later}" + ("" if is_required else f" | {first}"))
            later = self.rule(f"({between} {item}){'' if is_required else '?'} {later}")
        return first


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
