"""Models for the tests of the command line, and faults to put in their kernels."""

from dataclasses import replace

import numpy as np

from fusewright import passes
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from tests.models.building import parsed

ROWS, WIDTH = 4, 32


def named(model):
    """Each node is called after its result."""
    pending = [model.graph]
    for graph in pending:
        for node in graph.node:
            node.name = f"{node.output[0]}_node"
            pending += (each.g for each in node.attribute if each.HasField("g"))
    return model


def weights(*names, dtype=np.float32):
    random = np.random.default_rng(0)
    return {n: (random.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5).astype(dtype) for n in names}


def layers():
    """Three launches of one kernel."""
    body = "a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) d = Tanh(c) f = MatMul(d, w) y = Tanh(f)"
    tensor = f"float[{ROWS}, {WIDTH}]"
    return named(parsed(f"({tensor} x) => ({tensor} y) {{ {body} }}", **weights(*"uvw")))


def looping():
    """A product, three trips of another, and a result whose size depends on data."""
    tensor = f"float[{ROWS}, {WIDTH}]"
    text = f"""({tensor} x) => ({tensor} y, int64[2, ?] where) {{
        a = MatMul(x, u)
        top = ReduceMax<keepdims = 0>(a)
        go = Greater(top, zero)
        y = Loop(trips, go, a) <body = f(int64 i, bool b, {tensor} h) => (bool on, {tensor} k) {{
            on = Identity(b)
            g = MatMul(h, v)
            k = Tanh(g)
        }}>
        positive = Greater(y, half)
        where = NonZero(positive)
    }}"""
    numbers = {"trips": np.array(3), "zero": np.float32(0), "half": np.float32(0.5)}
    return named(parsed(text, **weights(*"uv"), **{k: np.array(v) for k, v in numbers.items()}))


MODELS = layers, looping


def scaled(value):
    return e.apply(Op.MUL, value, e.const(1.5, value.dtype))


def inject(monkeypatch, *nodes, fault=scaled):
    """Spoils what the kernels that compute these nodes store, after fusion has been decided."""
    schedule = passes.schedule

    def spoilt(group):
        if set(nodes).isdisjoint(group.origins):
            return group
        return replace(group, body=group.nest.holding(fault(group.nest.value)))

    def faulty(fused, *rest):
        return schedule(replace(fused, groups=tuple(map(spoilt, fused.groups))), *rest)

    monkeypatch.setattr(passes, "schedule", faulty)
