"""The files of a Hugging Face checkpoint. Tensors are mapped into memory, and never copied."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.dtypes import Array, DType
from fusewright.errors import ModelError, UnsupportedError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPES = {"BF16": DType.BF16, "F16": DType.F16, "F32": DType.F32, "U8": DType.U8}
_LENGTH_BYTES = 8


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, which is empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path} is not JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return contents


def read_tensors(folder: Path) -> dict[str, Array]:
    """Every tensor of every shard, by name."""
    places = read_json(folder / _INDEX).get("weight_map") or {"": _SINGLE}
    if not isinstance(places, dict):
        raise ModelError(f"the weight_map of {folder / _INDEX} is not an object")
    tensors: dict[str, Array] = {}
    for shard in sorted(set(map(str, places.values()))):
        if Path(shard).name != shard:
            raise ModelError(f"{_INDEX} names {shard!r}, which is outside its folder")
        if not (folder / shard).is_file():
            raise ModelError(f"{folder} has no {shard}; only safetensors weights are read")
        try:
            tensors |= _read_shard(folder / shard)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{folder / shard} is not a whole safetensors file: {error}") from None
    return tensors


def _read_shard(path: Path) -> dict[str, Array]:
    mapped = np.asarray(np.memmap(path, np.uint8, "r"))
    end = _LENGTH_BYTES + int.from_bytes(mapped[:_LENGTH_BYTES].tobytes(), "little")
    if end > mapped.size:
        raise ValueError("its header is longer than the file")
    header, body = json.loads(mapped[_LENGTH_BYTES:end].tobytes()), mapped[end:]
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if (dtype := _TYPES.get(entry["dtype"])) is None:
            raise UnsupportedError(f"{name} is stored as {entry['dtype']}, which is not supported")
        (start, stop), shape = entry["data_offsets"], entry["shape"]
        if not 0 <= start <= stop <= body.size or stop - start != math.prod(shape) * dtype.bytes:
            raise ValueError(f"the bytes of {name} are missing")
        tensors[name] = body[start:stop].view(dtype.numpy).reshape(shape)
    return tensors
