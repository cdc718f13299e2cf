"""A reply's text as its tokens come, up to the first stop string."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.llm.chat.splitting import before_any, first_of
from fusewright.llm.text import Text


class StoppedText:
    """Follows a list of tokens that grows. What may be the start of a stop string is held back."""

    def __init__(self, text: Text, tokens: Sequence[int], stops: Sequence[str]) -> None:
        """So far, `tokens` has only the prompt's."""
        self._text, self._tokens, self._stops = text, tokens, stops
        self._place, self.has_stopped = (text.cursor_after(tokens), ""), False

    def read(self, end: int, last: bool) -> str:
        cursor, held = self._place
        piece, cursor = self._text.piece(self._tokens, cursor, last, end)
        held += piece
        at, stop = first_of(held, self._stops)
        if not stop and not last:
            at = before_any(held, self._stops)
        self._place, self.has_stopped = (cursor, held[at:]), bool(stop)
        return held[:at]

    def is_complete(self) -> bool:
        """Whether a stop string would be in the text if the reply ended now."""
        self.read(end := len(self._tokens), last=False)
        cursor, held = self._place
        if cursor.end < end:
            rest, _ = self._text.piece(self._tokens, cursor, True)
            held += rest.rstrip("\N{REPLACEMENT CHARACTER}")
        return any(stop in held for stop in self._stops)
