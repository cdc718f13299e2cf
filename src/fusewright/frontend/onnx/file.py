"""Reads an ONNX model into plain Python data, and checks its structure."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import GraphProto, ModelProto, ValueInfoProto

from fusewright.core.dtypes import Array, DType
from fusewright.core.system import reading
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.inputs import InputSpec
from fusewright.frontend.onnx import bodies
from fusewright.frontend.onnx.external import LFS_POINTER, ExternalData, messages_in
from fusewright.frontend.onnx.limits import check_limits, too_deep
from fusewright.frontend.onnx.tensors import Weight, element_type, read_weight

_MOST_BYTES = 1 << 31
_NEVER_READ = {"doc_string", "denotation", "producer_name", "producer_version"}


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Says what an error is about."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        error.__traceback__ = None  # from Python 3.12 on, it is in a cycle with contextlib's frame
        raise type(error)(f"{subject}: {error}") from error.__cause__


def load_proto(path: Path) -> ModelProto:
    """The model in a file, which has passed `check_proto`."""
    try:
        if (size := path.stat().st_size) > _MOST_BYTES:
            raise ModelError(
                f"{path} ({size} bytes) is not an ONNX model, which has under 2 GiB; "
                "a larger model keeps its weights as external data, beside a small .onnx file"
            )
        data = path.read_bytes()
    except OSError as error:
        cure = "; give the path of an .onnx file" if isinstance(error, IsADirectoryError) else ""
        raise ModelError(f"cannot read {path}: {error.strerror}{cure}") from error
    except ValueError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error
    return parse_proto(data, str(path))


def parse_proto(data: bytes, name: str) -> ModelProto:
    if data.startswith(LFS_POINTER):
        raise ModelError(f"{name} is a Git LFS pointer; fetch the model with `git lfs pull`")
    complaint = (
        f"{name} ({len(data)} bytes) is not an ONNX model, or is cut short; "
        "download or export it again"
    )
    try:
        proto: ModelProto = ModelProto.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():  # protobuf's own limit is a little above ours
            raise too_deep() from error
        raise ModelError(complaint) from error
    if not (proto.HasField("graph") and proto.opset_import):  # the opsets come after the graph
        raise ModelError(complaint)
    check_proto(proto)
    return proto


def load_apart(path: Path) -> tuple[ModelProto, dict[int, Array]]:
    """As `load_proto`, but with the `raw_data` of large initializers beside it, by their places."""
    if os.path.isfile(path) and bodies.LEAST_BYTES <= os.path.getsize(path) <= _MOST_BYTES:
        with reading.opened(path) as file:
            found = bodies.split(file)
        with suppress(ModelError):  # the whole file gives the better message
            if found:
                return parse_proto(found[0], str(path)), found[1]
    return load_proto(path), {}


def check_proto(proto: ModelProto) -> None:
    """Refuses what could not be read safely, or in good time."""
    check_limits(proto)
    for message in messages_in(proto):
        for name in _text_fields(message.DESCRIPTOR):
            value = getattr(message, name)
            for each in [value] if isinstance(value, str | bytes) else value:
                if isinstance(each, bytes):  # protobuf gives these for a string that is not UTF-8
                    raise ModelError(
                        f"the {name} {each[:80]!r} in the model is not UTF-8; "
                        "the file is damaged, so download or export it again"
                    )


@functools.cache
def _text_fields(descriptor: Any) -> list[str]:
    names = (field.name for field in descriptor.fields if field.type == field.TYPE_STRING)
    return [name for name in names if name not in _NEVER_READ]


def read_weights(graph: GraphProto, external: ExternalData) -> dict[str, Weight]:
    if graph.sparse_initializer:
        name = graph.sparse_initializer[0].values.name
        raise UnsupportedError(f"the sparse initializer {name!r} is not supported")
    weights = {}
    for proto in graph.initializer:
        with blaming(f"initializer {proto.name!r}"):
            if proto.name in weights:
                raise ModelError("it is defined twice")
            weights[proto.name] = read_weight(proto, external)
    return weights


def declared_type(proto: ValueInfoProto) -> DType | None:
    kind = proto.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"only tensors are supported, and this is of {kind}")
    code = proto.type.tensor_type.elem_type
    return element_type(code) if code else None


def read_input(proto: ValueInfoProto, optional: bool) -> InputSpec:
    with blaming(f"input {proto.name!r}"):
        dtype = declared_type(proto)
        if dtype is None:
            raise ModelError("it has no element type")
    return InputSpec(proto.name, dtype, declared_shape(proto), optional)


def declared_shape(proto: ValueInfoProto) -> tuple[int | str | None, ...] | None:
    if not proto.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in proto.type.tensor_type.shape.dim
    )
