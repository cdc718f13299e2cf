"""Small plans made by hand, which test the runtime apart from the compiler."""

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import InputError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.language import tracer
from fusewright.language.copies import tensor_map
from fusewright.language.memory import parameter
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.device import CompiledPlan, LiveSizes

SIZE = 128


def buffer(name, role, size=SIZE, dtype=DType.F32):
    return Buffer(name, role, dtype, (size,))


def constant(name, data):
    return Buffer(name, Role.CONSTANT, DType.of(data.dtype), data.shape, data)


def load(target, plan, device=None):
    return (device or target.open()).load(CompiledPlan(plan, target.chip))


def tracing(name, chip, size=SIZE):
    """One thread for each element."""
    return tracer.tracing(name, chip, blocks=size // chip.lanes, threads=chip.lanes)


def element(chip):
    return lang.block() * chip.lanes + lang.thread()


def add_kernel(chip, size=SIZE):
    """c = a + b, which overlaps its neighbours where the chip can."""
    with tracing("add", chip, size) as trace:
        a, b = (parameter(name, DType.F32, size, Access.READ) for name in "ab")
        c, at = parameter("c", DType.F32, size, Access.WRITE), element(chip)
        lang.grid_dependency_wait()
        lang.launch_dependents()
        c.store(at, a.load(at) + b.load(at))
    return trace.kernel


def doubling(chip, launches=4, size=SIZE):
    """y = x * 2**launches, through a chain of temporaries."""
    x, y = buffer("x", Role.INPUT, size), buffer("y", Role.OUTPUT, size)
    chain = [x, *(buffer(f"t{i}", Role.TEMPORARY, size) for i in range(launches - 1)), y]
    kernel = add_kernel(chip, size)
    steps = (Launch(kernel, (chain[i], chain[i], chain[i + 1])) for i in range(launches))
    return Plan((x,), (y,), (), tuple(steps))


def adding(chip):
    """y = a + b."""
    a, b, y = buffer("a", Role.INPUT), buffer("b", Role.INPUT), buffer("y", Role.OUTPUT)
    return Plan((a, b), (y,), (), (Launch(add_kernel(chip), (a, b, y)),))


def adding_reversed(chip, weights):
    """y = x + the sum of the weights, each of which is reversed when the plan is loaded."""
    size = weights[0].size
    with tracing("reverse", chip, size) as trace:
        source = parameter("source", DType.F32, size, Access.CONSTANT)
        packed, at = parameter("packed", DType.F32, size, Access.WRITE), element(chip)
        packed.store(at, source.load(size - 1 - at))
    x, y = buffer("x", Role.INPUT, size), buffer("y", Role.OUTPUT, size)
    sums = [x, *(buffer(f"t{i}", Role.TEMPORARY, size) for i in range(len(weights) - 1)), y]
    add, setup, launches = add_kernel(chip, size), [], []
    for i, data in enumerate(weights):
        packed = buffer(f"p{i}", Role.PACKED, size)
        setup.append(Launch(trace.kernel, (constant(f"w{i}", data), packed)))
        launches.append(Launch(add, (sums[i], packed, sums[i + 1])))
    return Plan((x,), (y,), tuple(setup), tuple(launches))


def gathering(chip, table):
    """y = table[indices], with a flag for an index past the end."""
    with tracing("gather", chip) as trace:
        values = parameter("table", DType.F32, table.size, Access.CONSTANT)
        indices = parameter("indices", DType.I32, SIZE, Access.READ)
        out = parameter("y", DType.F32, SIZE, Access.WRITE)
        fault, at = parameter("fault", DType.U32, 1, Access.FLAG), element(chip)
        index = indices.load(at)
        with lang.when(index >= table.size):
            fault.store(0, 1)
        out.store(at, values.load(lang.minimum(index, table.size - 1)))
    x, y = buffer("indices", Role.INPUT, dtype=DType.I32), buffer("y", Role.OUTPUT)
    arguments = constant("table", table), x, y, buffer("fault", Role.FAULT, 1, DType.U32)
    return Plan((x,), (y,), (), (Launch(trace.kernel, arguments, ("embed/Gather",)),))


def doubling_by_tiles(chip):
    """y = x + x, read once through each of two tensor maps."""
    with tracer.tracing("tiles", chip, blocks=1, threads=SIZE) as trace:
        shapes = [((32, 4), (1, 32), (32, 4)), ((32, 2, 2), (1, 32, 64), (32, 2, 2))]
        sources = [
            tensor_map(ir.Parameter("x", DType.F32, SIZE, Access.READ), extents=e, strides=s, box=b)
            for e, s, b in shapes
        ]
        y, at = parameter("y", DType.F32, SIZE, Access.WRITE), lang.thread()
        tiles = [lang.shared("tile", DType.F32, 2 * SIZE, swizzled=True) for _ in sources]
        arrived = lang.Signals("arrived", 1)
        with lang.when(at.eq(0)):
            arrived.init(0)
            pairs = zip(tiles, sources, strict=True)
            arrived.copy(0, [lang.TileTransfer(t, 0, x, [0] * len(x.memory.box)) for t, x in pairs])
        arrived.wait(0)
        first, second = (tile.load(at ^ at // 32 * 4) for tile in tiles)
        y.store(at, first + second)
    x, y = buffer("x", Role.INPUT), buffer("y", Role.OUTPUT)
    return Plan((x,), (y,), (), (Launch(trace.kernel, (x, x, y)),))


def ramp(start=0, size=SIZE):
    return np.arange(start, start + size, dtype=np.float32)


def graph_of(loaded):
    """The driver's graph, of a plan on a GPU that has run on one set of addresses."""
    (made,) = loaded._graphs._kept
    return made.graph


def scaling_twice(chip):
    """y = x * first * second, through a temporary. A run's scalars are those, and the blocks."""
    with tracing("scale", chip) as trace:
        trace.scalars.append(factor := ir.Scalar("factor", DType.F32))
        x = parameter("x", DType.F32, SIZE, Access.READ)
        y, at = parameter("y", DType.F32, SIZE, Access.WRITE), element(chip)
        y.store(at, x.load(at) * lang.Value(trace.define(ir.Argument, ir.Type(DType.F32), factor)))
    x, t, y = buffer("x", Role.INPUT), buffer("t", Role.TEMPORARY), buffer("y", Role.OUTPUT)
    first, second = (ir.Scalar(name, DType.F32) for name in ("first", "second"))
    blocks = ir.Scalar("blocks", DType.I32)
    launches = (
        Launch(trace.kernel, (x, t), scalars=(first,), blocks=blocks),
        Launch(trace.kernel, (t, y), scalars=(second,)),
    )
    return Plan((x,), (y,), (), launches, scalars=(first, second, blocks))


def check_scalars(target):
    loaded, blocks = load(target, scaling_twice(target.chip)), SIZE // target.chip.lanes
    for first, second in [(2, 3), (0.5, -8)]:
        y = loaded.run({"x": ramp()}, LiveSizes((first, second, blocks)))["y"]
        np.testing.assert_array_equal(y, ramp() * first * second)
    with pytest.raises(InputError, match="`second` of scale: 'two' is not"):
        loaded.run({"x": ramp()}, LiveSizes((1, "two", blocks)))
