"""From PyTorch's strided tensors to a graph's dense inputs, without a copy."""

from __future__ import annotations

from fusewright.core.extents import same
from fusewright.core.index import Index
from fusewright.frontend.aten.specs import Sizes, TensorSpec
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


def strided_input(name: str, spec: TensorSpec, sizes: Sizes) -> tuple[Proxy, Proxy]:
    """The memory from a tensor's first element to its last, and the tensor as a view of that."""
    shape, strides, dense = spec.shape(sizes), spec.strides(sizes), spec.dense_strides(sizes)
    if 0 in shape or all(
        n == 1 or same(x, y) for n, x, y in zip(shape, strides, dense, strict=True)
    ):
        memory = b.placeholder(name, spec.dtype, [shape[axis] for axis in spec.order])
        return memory, b.arrange(memory, shape, spec.order)
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    memory = b.placeholder(name, spec.dtype, [span])
    steps = (stride * at for at, stride in zip(b.indices_of(shape), strides, strict=True))
    return memory, b.read(memory, shape, [sum(steps, Index.of(0))])
