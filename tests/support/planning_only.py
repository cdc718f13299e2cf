"""Workloads of any size as graphs to plan: their large weights are zeros that take no memory."""

import math
import tempfile
from unittest.mock import patch

import numpy as np
from onnx import TensorProto, helper

from fusewright.frontend.onnx.model import OnnxModel
from tests.models import moe_spellings, workloads
from tests.models.building import ModelBuilder

_LARGE = 1 << 17  # elements; fusion would notice that a smaller constant is all zeros
_ZEROS = "zeros"


def weightless(build, *arguments, **sizes):
    """The graph of a function in `workloads` or `moe_spellings`."""
    with tempfile.TemporaryFile() as file:
        file.truncate(1 << 36)
        zeros = np.asarray(np.memmap(file, np.uint8, "r"))

    def builder(dtype, seed, data=None):
        return _Builder(dtype, seed, zeros)

    with (
        patch.object(workloads, "ModelBuilder", builder),
        patch.multiple(moe_spellings, ModelBuilder=builder, _codes=_codes),
    ):
        model, feeds = build(*arguments, **sizes)
    shapes = {name: value.shape for name, value in feeds.items()}
    return OnnxModel(model, {_ZEROS: zeros}).graph(shapes, {})


class _Random:
    def __init__(self, rng, zeros):
        self.rng, self.zeros = rng, zeros

    def __getattr__(self, name):
        return getattr(self.rng, name)

    def bytes(self, count):
        return self.rng.bytes(count) if count < _LARGE else self.zeros[:count]

    def integers(self, low, high, shape, dtype):
        if math.prod(shape) < _LARGE:
            return self.rng.integers(low, high, shape, dtype)
        return np.broadcast_to(dtype(0), shape)


class _Builder(ModelBuilder):
    def __init__(self, dtype, seed, zeros):
        super().__init__(dtype, seed)
        self.rng = _Random(self.rng, zeros)

    def normal(self, *shape, scale=1.0):
        if math.prod(shape) < _LARGE:
            return super().normal(*shape, scale=scale)
        return np.broadcast_to(self.dtype.type(0), shape)

    def constant(self, value):
        if np.size(value) < _LARGE:
            return super().constant(value)
        return self.zeros(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape, value.nbytes)

    def zeros(self, kind, shape, length):
        tensor = TensorProto(name=f"c{len(self.weights)}", data_type=kind, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=_ZEROS)
        tensor.external_data.add(key="length", value=str(length))
        self.weights.append(tensor)
        return tensor.name


def _codes(b, storage, shape, random_codes=moe_spellings._codes):
    if math.prod(shape) < 2 * _LARGE:
        with patch.object(b, "rng", b.rng.rng):
            return random_codes(b, storage, shape)
    length = -(-math.prod(shape) * int(storage[-1]) // 8)
    return b.zeros(getattr(TensorProto, storage.upper()), shape, length)
