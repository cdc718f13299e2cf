"""The files beside an ONNX model that hold its tensors."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto, TensorProto

from fusewright.core.dtypes import Array
from fusewright.core.system import reading
from fusewright.errors import ModelError

LFS_POINTER = b"version https://git-lfs"


class FileSpan(NamedTuple):
    location: str
    start: int
    end: int


def messages_in(root: Any) -> Iterator[Any]:
    """A protobuf message and all within it. Listing a tensor's fields would copy its data."""
    pending = [root]
    while pending:
        yield (message := pending.pop())
        if isinstance(message, TensorProto):
            pending += message.external_data
            continue
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE and field.name != "metadata_props":
                pending += [value] if hasattr(value, "DESCRIPTOR") else value


def span_of(tensor: TensorProto, size: int) -> FileSpan:
    entries = _entries(tensor)
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    if not (offset.isdecimal() and length.isdecimal()):
        raise ModelError(f"{offset!r} and {length!r} are not an offset and a length")
    return FileSpan(entries.get("location", ""), int(offset), int(offset) + int(length))


def external_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """At any depth of subgraphs and functions, whether they are supported or not."""
    tensors = (each for each in messages_in(model) if isinstance(each, TensorProto))
    return (each for each in tensors if each.data_location == TensorProto.EXTERNAL)


def files_of(path: Path, model: ModelProto) -> list[Path]:
    """The model's own file, and all that it refers to."""
    locations = {_entries(each).get("location", "") for each in external_tensors(model)}
    return [path, *(path.parent / each for each in sorted(locations))]


class ExternalData:
    """Bytes by their location: those of `stored`, or else of a file near the path `model`."""

    def __init__(self, model: Path | None, stored: Mapping[str, Array] | None = None) -> None:
        self._model = model
        self._runs = {location: [(0, data)] for location, data in (stored or {}).items()}

    def load(self, spans: Iterable[FileSpan]) -> None:
        """Reads only these, and once where they overlap. It checks all before it reads any."""
        runs: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for location, start, end in sorted(spans):
            if location not in self._runs:
                if (own := runs[location]) and start < own[-1][1]:
                    start, end = own[-1][0], max(own.pop()[1], end)
                own.append((start, end))
        if not runs:
            return
        paths = {location: self._locate(location) for location in runs}
        for location, own in runs.items():
            _check_file(paths[location], location, own[-1][1])
        total = sum(end - start for own in runs.values() for start, end in own)
        reading.require_room(total, self._model)
        for location, own in runs.items():
            with reading.opened(paths[location]) as file:
                self._runs[location] = [(at, file.read(at, end - at)) for at, end in own]

    def __getitem__(self, span: FileSpan) -> Array:
        """A span that was given to `load`, or is in `stored`."""
        if not (runs := self._runs.get(span.location)):
            raise ModelError(f"its external data in {span.location!r} cannot be found")
        start, data = runs[bisect_right(runs, span.start, key=lambda run: run[0]) - 1]
        return data[span.start - start : span.end - start]

    def _locate(self, location: str) -> Path:
        if self._model is None:
            raise ModelError(
                f"the model's data is in the external file {location!r}; "
                "pass the model's path, or load the data into the ModelProto"
            )
        try:
            path = (self._model.parent / location).resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise ModelError(f"cannot find the external data file {location!r}: {error}") from error
        # A download cache links the model and its data to one folder of blobs.
        folders = (self._model.parent.resolve(), self._model.resolve().parent)
        if not any(path.is_relative_to(folder) for folder in folders):
            raise ModelError(
                f"the external data file {location!r} is outside the model's folder; "
                "copy it there, and save the model again"
            )
        return path


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _check_file(path: Path, location: str, end: int) -> None:
    if not os.path.isfile(path):
        raise ModelError(
            f"the external data file {path} is missing; "
            "download it too, and put it beside the model"
        )
    with reading.opened(path) as file:
        if file.front(len(LFS_POINTER)) == LFS_POINTER:
            raise ModelError(
                f"the external data file {path} is a Git LFS pointer; fetch it with `git lfs pull`"
            )
        if file.size < end:
            raise ModelError(
                f"the external data file {location!r} is cut short: "
                f"it has {file.size} bytes, and {end} are needed; download it again"
            )
