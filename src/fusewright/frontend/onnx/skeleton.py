"""A model as a small ModelProto, and the bytes of its large tensors beside it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TensorProto

from fusewright.core.dtypes import Array
from fusewright.frontend.onnx.external import ExternalData, external_tensors, messages_in
from fusewright.frontend.onnx.file import blaming
from fusewright.frontend.onnx.nodes import origin_of
from fusewright.frontend.onnx.tensors import external_span, read_weight

MOST_INLINE = 64  # elements


class Skeleton:
    """In `data`, a large tensor is external, and its location is a key of `stored`."""

    def __init__(
        self, model: ModelProto, external: ExternalData, bodies: Mapping[int, Array]
    ) -> None:
        """`bodies` has the `raw_data` that was read apart, by the initializers' places."""
        self.stored: dict[str, Array] = {}
        self._external = external
        bare = ModelProto(
            ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
        )
        for part in ("node", "input", "output", "sparse_initializer"):
            getattr(bare.graph, part).extend(getattr(model.graph, part))
        bare.graph.name = model.graph.name
        spans = []
        for each in (*external_tensors(bare), *model.graph.initializer):
            if each.data_location == TensorProto.EXTERNAL:
                with blaming(f"tensor {each.name!r}"):
                    spans.append(external_span(each))
        external.load(spans)
        for place, each in enumerate(model.graph.initializer):
            moved = self._outside(each, f"initializer {each.name!r}", bodies.get(place))
            bare.graph.initializer.append(moved)
        for each in messages_in(bare):
            if isinstance(each, NodeProto):
                self._strip(each.attribute, f"node {origin_of(each)!r} ({each.op_type})")
            elif isinstance(each, FunctionProto):
                self._strip(each.attribute_proto, f"function {each.name!r}")
        self.data: bytes = bare.SerializeToString()

    def _strip(self, attributes: Iterable[AttributeProto], subject: str) -> None:
        for attribute in attributes:
            held = [attribute.t] if attribute.HasField("t") else attribute.g.initializer
            for each in held:
                if (moved := self._outside(each, subject)) is not each:
                    each.CopyFrom(moved)

    def _outside(self, tensor: TensorProto, subject: str, body: Array | None = None) -> TensorProto:
        is_inline = tensor.data_location != TensorProto.EXTERNAL and body is None
        if is_inline and math.prod(tensor.dims) <= MOST_INLINE:
            return tensor
        with blaming(subject):
            array = read_weight(tensor, self._external, body).array
        location = str(len(self.stored))
        self.stored[location] = array.reshape(-1).view(np.uint8)
        moved = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        moved.data_location = TensorProto.EXTERNAL
        moved.external_data.add(key="location", value=location)
        return moved
