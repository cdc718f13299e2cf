"""Weight-free copies of models, small enough to carry, and seeded weights to fill them with.

python tests/seeded_weights.py MODEL COPY
"""

import copy
import math
import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

_MEAN, _DEVIATION = "seeded.mean", "seeded.deviation"
_FEW_VALUES = 8  # a tensor with no more than this is a mask or a table, and not a weight
_SPREAD = 0.05  # of biases, gains and embeddings


def _is_weight(values):
    if "float" not in values.dtype.name or len(np.unique(values.flat[:4096])) <= _FEW_VALUES:
        return False
    return bool(np.abs(values).max() < 1e4)


def _fan_ins(graph):
    """For each operand of a product, the axes that are summed."""
    summed = {}
    for node in graph.node:
        if node.op_type == "Conv":
            summed[node.input[1]] = slice(1, None)
        elif node.op_type in ("MatMul", "Gemm"):
            transposed = any(each.name == "transB" and each.i for each in node.attribute)
            summed[node.input[1]] = slice(-1, None) if transposed else slice(-2, -1)
    return summed


def _distribution(values, summed):
    """Products keep the size of their input, and gains and variances stay positive."""
    if summed:
        return 0.0, math.prod(values.shape[summed]) ** -0.5
    mean = float(values.mean(dtype=np.float64))
    return mean, _SPREAD * (mean if values.min() > 0 else 1)


def _load(source):
    return copy.deepcopy(source) if isinstance(source, onnx.ModelProto) else onnx.load(source)


def without_weights(source):
    """A path's or a ModelProto's model, with each weight replaced by a note of how to draw it."""
    model = _load(source)
    summed = _fan_ins(model.graph)
    for tensor in model.graph.initializer:
        if _is_weight(values := numpy_helper.to_array(tensor)):
            mean, deviation = _distribution(values, summed.get(tensor.name))
            tensor.CopyFrom(
                onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            )
            tensor.metadata_props.add(key=_MEAN, value=repr(mean))
            tensor.metadata_props.add(key=_DEVIATION, value=repr(deviation))
    for node in model.graph.node:
        node.ClearField("metadata_props")  # the exporter's stack traces
    return model


def with_seeded_weights(source, seed=0):
    """A weight-free copy, filled in."""
    model, rng = _load(source), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        notes = {entry.key: entry.value for entry in tensor.metadata_props}
        if _MEAN in notes:
            values = rng.standard_normal(tuple(tensor.dims), np.float32)
            values = values * float(notes[_DEVIATION]) + float(notes[_MEAN])
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.raw_data = values.astype(dtype).tobytes()
    return model


if __name__ == "__main__":
    onnx.save(without_weights(sys.argv[1]), sys.argv[2])
