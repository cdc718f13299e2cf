"""A GGUF model's metadata and the list of its tensors. Tensors are read when asked for."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.system import reading
from fusewright.errors import ModelError, UnsupportedError
from fusewright.llm.checkpoint.files import LFS_POINTER, Stored, version_of
from fusewright.llm.checkpoint.gguf.naming import MAGIC, splits

FLOATS = {"F32": DType.F32, "F16": DType.F16, "BF16": DType.BF16}

_ARRAY, _LENGTH = struct.Struct("<IQ"), struct.Struct("<Q")


@dataclass(frozen=True, eq=False)
class GgufTensor:
    name: str
    format: str  # such as F16 or Q4_K
    shape: tuple[int, ...]  # with the columns last
    data: Stored  # its bytes

    @property
    def row_axis(self) -> int:
        """A vector has a row for each entry, as has each expert's bias."""
        return -1 if len(self.shape) == 1 or self.name.endswith(".bias") else -2

    @property
    def rows(self) -> int:
        return self.shape[self.row_axis]

    def read_rows(self, start: int, stop: int) -> Array:
        """As [rows, bytes]. Each expert's rows follow those of the one before."""
        size = self.data.nbytes // (math.prod(self.shape[: self.row_axis]) * self.rows)
        return self.data.read_bytes(start * size, (stop - start) * size).reshape(-1, size)

    def floats(self) -> DType:
        if self.format not in FLOATS:
            raise UnsupportedError(f"{self.name} is stored as {self.format}, and not as floats")
        return FLOATS[self.format]


@dataclass(frozen=True, eq=False)
class GgufHeader:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


@contextmanager
def trusting_metadata(header: GgufHeader) -> Iterator[None]:
    """Blames the file for what comes of values of the wrong type or size."""
    try:
        yield
    except (TypeError, ValueError, LookupError, ArithmeticError, MemoryError) as error:
        raise ModelError(f"{header.path} has malformed metadata: {error}") from None


def read_header(path: Path) -> GgufHeader:
    """Of a model's only file, or of all its files, given any of them."""
    paths = [path.with_name(name) for name in splits(path.name)]
    if missing := [each.name for each in paths if not each.exists()]:
        raise ModelError(f"{path} is a part of a split model, and {missing[0]} is not beside it")
    (metadata, tensors), *others = parts = [*map(_read_file, paths)]
    for place, (own, _) in enumerate(parts):
        number, count = own.get("split.no", 0), own.get("split.count") or 1
        if (number, count) != (place, len(paths)):
            raise ModelError(
                f"{paths[place]} is part {number + 1} of {count} of a split model, whose files "
                f"must be named as in model-{number + 1:05}-of-{count:05}.gguf"
            )
    for _, more in others:
        tensors |= more
    if others and metadata.get("split.tensors.count") != len(tensors):
        raise ModelError(f"the parts of {paths[0]} are not all from one model")
    return GgufHeader(paths[0], metadata, tensors)


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    with reading.opened(path) as file:
        version, front = version_of(path), file.front(len(LFS_POINTER))
    if front == LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer; fetch it with `git lfs pull`")
    if not front.startswith(MAGIC):
        raise ModelError(f"{path} is {'not GGUF' if front else 'empty'}")
    try:
        reader = _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise ModelError(f"{path} is cut short or damaged: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    tensors = {}
    for name, kind, shape, start, size in reader.listed:
        if start + size > version[0]:
            raise ModelError(f"{path} is cut short: the bytes of {name} are missing")
        data = Stored(name, "U8", (size,), path.absolute(), version, start, size)
        tensors[name] = GgufTensor(name, kind, shape, data)
    return metadata, tensors


class _Reader(gguf.GGUFReader):
    """Takes an array whole. Item by item, a vocabulary takes ten seconds and 500 MB."""

    listed: list[tuple[str, str, tuple[int, ...], int, int]]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Maps none of them, so the one that is missing or of a newer type can be named."""
        self.listed = []
        for field in fields:
            sizes, (number,), (offset,) = (part.tolist() for part in field.parts[3:])
            if number not in gguf.GGML_QUANT_SIZES:
                raise UnsupportedError(f"{field.name} is of the unknown GGML type {number}")
            kind, (weights, size) = gguf.GGMLQuantizationType(number), gguf.GGML_QUANT_SIZES[number]
            if not sizes or not all(sizes) or sizes[0] % weights:
                raise ValueError(f"{field.name} is not a whole number of {kind.name} blocks")
            place = int(start_offs) + offset, math.prod(sizes) // weights * size
            self.listed.append((field.name, kind.name, tuple(sizes[::-1]), *place))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise UnsupportedError("big-endian GGUF files are not supported")
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, orig_offs + _ARRAY.size
        kind, count = _ARRAY.unpack_from(data, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(count):
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(data, at)[0]
                items.append(str(data[start:at], "utf-8", "replace"))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, at)
            items, at = numbers.tolist(), at + numbers.nbytes
        return at - orig_offs, [items], [0], [gguf.GGUFValueType.ARRAY]


def _value(field: gguf.ReaderField) -> Any:
    if field.types == [gguf.GGUFValueType.ARRAY]:
        return field.parts[-1]
    if field.types == [gguf.GGUFValueType.FLOAT32]:  # as it was written: 0.6, and not 0.60000002
        return float(str(field.parts[-1][0]))
    return field.contents()
