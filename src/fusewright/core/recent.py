"""A cache of bounded size."""

from __future__ import annotations

from collections import OrderedDict
from typing import TypeVar

_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")


class Recent(OrderedDict[_Key, _Entry]):
    """Holds the `most` entries that were kept or used last. Any thread may call, with no lock."""

    def __init__(self, most: int = 1) -> None:
        self.most = most

    def use(self, key: _Key) -> _Entry | None:
        try:
            self.move_to_end(key)
            return self[key]
        except KeyError:
            return None

    def keep(self, key: _Key, entry: _Entry) -> _Entry:
        self[key] = entry
        if len(self) > self.most:
            self.popitem(last=False)
        return entry

    def entries(self) -> list[_Entry]:
        """The oldest first."""
        return list(self.values())
