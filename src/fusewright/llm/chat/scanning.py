"""Reads the values in a tool call: JSON, and the looser notations that models write."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)  # models leave line breaks in strings as they are
_PYTHON = {"True": True, "False": False, "None": None}
_BARE_KEY = r"[^:=,{}()\[\]]+"


class CallScanner:
    """Each method moves past what it reads, or raises ValueError."""

    def __init__(self, text: str, at: int = 0, quote: str = "") -> None:
        """Between two of a model's own `quote`, nothing is escaped."""
        self.text, self.at, self._quote = text, at, quote

    @property
    def is_at_end(self) -> bool:
        return self._next() == len(self.text)

    def sees(self, word: str | tuple[str, ...]) -> bool:
        return self.text.startswith(word, self._next())

    def takes(self, word: str) -> bool:
        if is_there := self.sees(word):
            self.at = self._next() + len(word)
        return is_there

    def expect(self, word: str) -> None:
        if not self.takes(word):
            raise ValueError(word)

    def match(self, pattern: str) -> str:
        if not (found := re.compile(pattern).match(self.text, self._next())):
            raise ValueError(pattern)
        self.at = found.end()
        return found[0]

    def until(self, word: str) -> str:
        start, end = self.at, self.text.index(word, self.at)
        self.at = end + len(word)
        return self.text[start:end]

    def json(self) -> Any:
        value, self.at = _JSON.raw_decode(self.text, self._next())
        return value

    def value(self) -> Any:
        """JSON, but also with Python's constants and quotes, the model's quotes, and bare keys."""
        if self._quote and self.takes(self._quote):
            return self.until(self._quote)
        if self.takes("{"):
            return self.pairs(":", "}")
        if self.takes("["):
            return [self.value() for _ in self._items("]")]
        if self.takes("'"):
            inside = re.compile(r"(?:[^'\\]|\\.)*+'", re.DOTALL).match(self.text, self.at)
            if not inside:
                raise ValueError("'")
            self.at, swaps = inside.end(), {"\\'": "'", '"': '\\"'}
            as_json = re.sub(r'\\.|"', lambda x: swaps.get(x[0], x[0]), inside[0][:-1])
            return _JSON.decode(f'"{as_json}"')
        for word, constant in _PYTHON.items():
            if self.takes(word):
                return constant
        return self.json()

    def pairs(self, sign: str, closer: str) -> dict[str, Any]:
        found = {}
        for _ in self._items(closer):
            is_quoted = self.sees(('"', "'", self._quote or '"'))
            key = self.value() if is_quoted else self.match(_BARE_KEY).strip()
            self.expect(sign)
            found[key] = self.value()
        return found

    def _items(self, closer: str) -> Iterator[None]:
        while not self.takes(closer):
            yield
            if not self.takes(","):
                self.expect(closer)
                return

    def _next(self) -> int:
        space = _SPACE.match(self.text, self.at)
        return space.end() if space else self.at
