"""The files of a Hugging Face checkpoint. Tensors are listed first, and read when asked for."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.system import reading
from fusewright.errors import ModelError, UnsupportedError

LFS_POINTER = b"version https://git-lfs"

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPES = {name: DType[name] for name in ("BF16", "F16", "F32", "U8", "I8", "I32", "I64")}
_TYPES |= {"F8_E4M3": DType.F8E4M3, "F8_E5M2": DType.F8E5M2, "F8_E8M0": DType.F8E8M0}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's limit
_COMPARED_BYTES = 1 << 22


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in a file. Each `np.asarray` reads it into memory of its own."""

    name: str
    format: str
    shape: tuple[int, ...]
    path: Path
    version: tuple[int, int]  # of the file, when it was listed
    start: int
    nbytes: int

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.format not in _TYPES:
            raise UnsupportedError(
                f"{self.name} is stored as {self.format}, which is not supported"
            )
        return _TYPES[self.format].numpy

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Array:
        return self.read_bytes(0, self.nbytes).view(self.dtype).reshape(self.shape)

    def is_copy_of(self, other: Stored) -> bool:
        return (self.format, self.shape) == (other.format, other.shape) and all(
            np.array_equal(
                self.read_bytes(at, _COMPARED_BYTES), other.read_bytes(at, _COMPARED_BYTES)
            )
            for at in range(0, self.nbytes, _COMPARED_BYTES)
        )

    def read_bytes(self, offset: int, most: int) -> Array:
        with reading.opened(self.path) as file:
            data = file.read(self.start + offset, min(most, self.nbytes - offset))
            if version_of(self.path) != self.version:
                raise ModelError(f"{self.path} changed while it was read; try again")
        return data


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, which is empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        contents = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{path} is not JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return contents


def weight_files(folder: Path) -> list[str]:
    """As in transformers: what the config names, or else the single file, or else the shards."""
    name = read_json(folder / "config.json").get("transformers_weights")
    if name is None:
        sharded = (folder / _INDEX).is_file() and not (folder / _SINGLE).is_file()
        name = _INDEX if sharded else _SINGLE
    if not _inside(folder, name).endswith(".index.json"):
        return [name]
    if not isinstance(places := read_json(folder / name).get("weight_map"), dict):
        raise ModelError(f"{folder / name} has no weight_map")
    return sorted({_inside(folder, shard) for shard in places.values()})


def list_tensors(folder: Path) -> dict[str, Stored]:
    """Every tensor of every shard, by name."""
    tensors: dict[str, Stored] = {}
    for shard in weight_files(folder):
        if not (path := folder / shard).is_file():
            raise ModelError(f"{folder} has no {shard}; only safetensors weights are read")
        tensors |= list_file(path)
    return tensors


def list_file(path: Path) -> dict[str, Stored]:
    try:
        return _list_shard(path.absolute())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is not a whole safetensors file: {error}") from None


def _inside(folder: Path, name: object) -> str:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"{folder} keeps weights in {name!r}, which is outside its folder")
    return name


def version_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _list_shard(path: Path) -> dict[str, Stored]:
    with reading.opened(path) as file:
        version, size = version_of(path), file.size
        if file.front(len(LFS_POINTER)) == LFS_POINTER:
            raise ModelError(f"{path} is a Git LFS pointer; fetch it with `git lfs pull`")
        length = int.from_bytes(file.front(_LENGTH_BYTES), "little")
        front = file.front(_LENGTH_BYTES + length) if length < _LONGEST_HEADER else b""
    if (body := _LENGTH_BYTES + length) > len(front):
        raise ValueError("its header is longer than the file")
    header = json.loads(front[_LENGTH_BYTES:])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        (start, stop), shape, kind = entry["data_offsets"], tuple(entry["shape"]), entry["dtype"]
        needed = math.prod(shape) * _TYPES[kind].bytes if kind in _TYPES else stop - start
        if not 0 <= start <= stop <= size - body or stop - start != needed:
            raise ValueError(f"the bytes of {name} are missing")
        tensors[name] = Stored(name, kind, shape, path, version, body + start, needed)
    return tensors
