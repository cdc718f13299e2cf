"""Takes the weights out of a model's file before protobuf sees it, which copies them twice."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import GraphProto, ModelProto, TensorProto

from fusewright.core.dtypes import Array
from fusewright.core.system.reading import OpenFile

LEAST_BYTES = 1 << 16  # of an initializer that is worth it

_WINDOW_BYTES, _HEAD_BYTES = 1 << 14, 20
_VARINT, _SIZED = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA = (
    message.DESCRIPTOR.fields_by_name[name].number << 3 | _SIZED
    for message, name in (
        (ModelProto, "graph"),
        (GraphProto, "initializer"),
        (TensorProto, "raw_data"),
    )
)


def split(file: OpenFile) -> tuple[bytes, dict[int, Array]] | None:
    """The model without its large initializers' `raw_data`, and that, by their places.

    It is None for a file that cannot be followed, which is for protobuf to judge.
    """
    splitter = _Splitter(file)
    try:
        rest = splitter.without_bodies(0, file.size, _GRAPH)
    except (ValueError, LookupError):
        return None
    return rest, dict(zip(splitter.spans, file.read_all([*splitter.spans.values()]), strict=True))


class _Splitter:
    def __init__(self, file: OpenFile) -> None:
        self.spans: dict[int, tuple[int, int]] = {}  # a start and a size
        self._file, self._initializers = file, 0
        self._window, self._window_start = b"", 0

    def without_bodies(self, start: int, end: int, wanted: int) -> bytes:
        """A message, in which the field `wanted` leads to the bodies."""
        parts: list[bytes] = []
        for tag, head, body, stop in self._fields(start, end):
            if tag != wanted:
                continue
            self._initializers += tag == _INITIALIZER
            if tag == _INITIALIZER and stop - body < LEAST_BYTES:
                continue
            parts.append(self._file.read(start, head - start).tobytes())
            if tag == _RAW_DATA:
                self.spans[self._initializers - 1] = body, stop - body
            else:
                inner = self.without_bodies(
                    body, stop, _INITIALIZER if tag == _GRAPH else _RAW_DATA
                )
                parts += _varint(tag), _varint(len(inner)), inner
            start = stop
        return b"".join([*parts, self._file.read(start, end - start).data])

    def _fields(self, head: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Each one's tag, and where it starts, where its contents do, and where it ends."""
        while head < end:
            if not 0 <= head - self._window_start <= len(self._window) - _HEAD_BYTES:
                self._window, self._window_start = self._file.front(_WINDOW_BYTES, head), head
            tag, body = self._number(head)
            if tag & 7 == _SIZED:
                size, body = self._number(body)
            elif tag & 7 == _VARINT:
                size = self._number(body)[1] - body
            else:
                size = _FIXED_BYTES[tag & 7]
            if not tag or body + size > end:
                raise ValueError
            yield tag, head, body, body + size
            head = body + size

    def _number(self, at: int) -> tuple[int, int]:
        value = 0
        for place in range(_HEAD_BYTES // 2):
            byte = self._window[at - self._window_start + place]
            value |= (byte & 127) << 7 * place
            if byte < 128:
                return value, at + place + 1
        raise ValueError


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
