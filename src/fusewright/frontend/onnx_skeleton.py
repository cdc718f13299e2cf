"""A model as a small ModelProto, and the bytes of its large tensors beside it."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from fusewright.dtypes import Array
from fusewright.frontend.onnx_file import blaming
from fusewright.frontend.onnx_nodes import origin_of
from fusewright.frontend.onnx_tensors import WeightReader

_MOST_INLINE = 64  # elements


class Skeleton:
    """In `data`, a large tensor is external, and its location is a key of `stored`."""

    def __init__(self, model: ModelProto, reader: WeightReader) -> None:
        self.stored: dict[str, Array] = {}
        self._reader = reader
        bare = ModelProto(
            ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
        )
        for part in ("node", "input", "output", "sparse_initializer"):
            getattr(bare.graph, part).extend(getattr(model.graph, part))
        bare.graph.name = model.graph.name
        for each in model.graph.initializer:
            bare.graph.initializer.append(self._outside(each, f"initializer {each.name!r}"))
        for holder in (bare.graph, *bare.functions):
            self._strip(holder.node)
        self.data: bytes = bare.SerializeToString()

    def reader(self) -> WeightReader:
        reader = WeightReader(None)
        reader.files.update(self.stored)
        return reader

    def _strip(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            for attribute in node.attribute:
                held = [attribute.t] if attribute.HasField("t") else attribute.g.initializer
                for each in held:
                    subject = f"node {origin_of(node)!r} ({node.op_type})"
                    if (moved := self._outside(each, subject)) is not each:
                        each.CopyFrom(moved)
                self._strip(attribute.g.node)

    def _outside(self, tensor: TensorProto, subject: str) -> TensorProto:
        if tensor.data_location != TensorProto.EXTERNAL and math.prod(tensor.dims) <= _MOST_INLINE:
            return tensor
        with blaming(subject):
            array = self._reader.read(tensor).array
        location = str(len(self.stored))
        self.stored[location] = array.reshape(-1).view(np.uint8)
        moved = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        moved.data_location = TensorProto.EXTERNAL
        moved.external_data.add(key="location", value=location)
        return moved
