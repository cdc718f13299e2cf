"""Writes a model, whole or not at all."""

from __future__ import annotations

import mmap
from pathlib import Path

from fusewright.calibration.editing import EditedModel
from fusewright.core.system.writing import replacing
from fusewright.frontend.onnx.external import external_tensors

_MOST_BYTES = (1 << 31) - (1 << 24)  # protobuf's limit, less room for the tensors' headers


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def is_large(model: EditedModel) -> bool:
    sizes = (model.bytes_of(each).nbytes for each in external_tensors(model.proto))
    return bool(model.proto.ByteSize() + sum(sizes) > _MOST_BYTES)


def save_model(model: EditedModel, path: Path) -> list[Path]:
    """Gives the files. A large model has a second one, and neither appears until both are whole."""
    with replacing(path) as file:
        if not is_large(model):
            file.write(model.whole().SerializeToString())
            return [path]
        proto = model.copy().proto
        with replacing(beside := data_path(path)) as data:
            for tensor in external_tensors(proto):
                held = model.bytes_of(tensor)
                offset = data.seek(-data.tell() % mmap.PAGESIZE, 1)  # so that it can be mapped
                data.write(held.data)
                del tensor.external_data[:]
                entries = {"location": beside.name, "offset": offset, "length": held.nbytes}
                for key, value in entries.items():
                    tensor.external_data.add(key=key, value=str(value))
            file.write(proto.SerializeToString())
            file.flush()
    return [path, beside]
