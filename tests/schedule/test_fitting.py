"""There is always a plan: where a kernel would not fit the chip, a part of it is stored."""

import functools
import operator
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper, parser

import fusewright as fw
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.graph import builder as b
from fusewright.plan import tuning
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.target.chips import named_chip
from tests.support import oracle
from tests.support.graph_runner import SM_80, SM_90, Sketch
from tests.support.onnx_runner import import_graph

F16, F32 = DType.F16, DType.F32
SM_86 = named_chip("sm_86")


def kinds(plan):
    return [launch.kernel.name.split("_")[0] for launch in plan.launches]


def joined(s, pieces, axis, *shape):
    piece = [n // pieces if place == axis else n for place, n in enumerate(shape)]
    return b.concat([s.input(*piece) for _ in range(pieces)], axis)


def summed(s, terms, *shape):
    return functools.reduce(operator.add, (s.input(*shape) for _ in range(terms)))


def attention(q, k, v):
    return b.matmul(b.softmax(b.matmul(q, b.move_axis(k, -1, -2)) / 16, -1), v)


def concat_then_convolution(widths, side, made, size=1):
    names = [f"x{n}" for n in range(len(widths))]
    rng, shapes = np.random.default_rng(0), [(1, width, side, side) for width in widths]
    inputs = ", ".join(f"float{list(s)} {name}" for name, s in zip(names, shapes, strict=True))
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        g ({inputs}) => (float[1,{made},{side},{side}] y) {{
            x = Concat<axis=1>({", ".join(names)})
            r = Relu(x)
            y = Conv<pads={[size // 2] * 4}>(r, w)
        }}""")
    weights = rng.standard_normal((made, sum(widths), size, size), np.float32) / 16
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    values = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return model, dict(zip(names, values, strict=True))


def check_convolution(model, feeds, precision, **target):
    program = fw.compile(model, precision=precision, **target)
    results = program.run(feeds), oracle.expected(model, feeds)
    got, want = ({"y": each["y"].astype("f2" if precision else "f4")} for each in results)
    assert oracle.mismatch(got, want) is None


@pytest.mark.parametrize(("chip", "precision"), [("sm_89", None), ("sm_90", "f16")])
def test_concat_then_convolution(chip, precision):
    model, feeds = concat_then_convolution([16] * 16, 8, 32)
    check_convolution(model, feeds, precision, target=chip, simulate=True)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "f16"])
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(([64] + [32] * 5, 56, 128), id="densenet, first block"),
        pytest.param(([256] + [32] * 23, 14, 128), id="densenet, third block"),
        pytest.param(([128] * 8, 80, 256), id="yolo"),
        pytest.param(([32] * 8, 20, 128), id="equal pieces"),
        pytest.param(([32] * 8, 20, 128, 3), id="padded"),
    ],
)
def test_concat_then_convolution_on_the_gpu(sizes, precision):
    check_convolution(*concat_then_convolution(*sizes), precision, target="cuda")


PRODUCTS = {
    "joined along depth": lambda s: b.matmul(joined(s, 16, 1, 64, 256), s.weights(256, 64)),
    "joined along columns": lambda s: b.matmul(s.input(64, 128), joined(s, 16, 1, 128, 256)),
    "a sum on each side": lambda s: b.matmul(summed(s, 14, 64, 128), summed(s, 14, 128, 64)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_keeps_its_kernel_when_an_operand_is_stored(name):
    s = Sketch(F16)
    *stores, last = kinds(s.check(SM_86, PRODUCTS[name](s)).plan)
    assert (set(stores), last) == ({"pointwise"}, "matmul")


def test_an_operand_that_fits_stays_fused():
    s = Sketch(F16)
    graph = s.graph(b.matmul(joined(s, 2, 1, 64, 256), s.weights(256, 64)))
    assert kinds(passes.plan(graph, SM_86)) == ["matmul"]


def test_a_quantised_operand_is_stored_as_its_codes():
    s = Sketch()
    codes = b.concat([s.unfed(64, 32, dtype=DType.I8) for _ in range(24)], 1)
    graph = s.graph(b.matmul(codes.cast(F32) * 0.01, s.weights(768, 48)))
    found = {}
    plan = passes.plan(graph, replace(SM_86, shared_bytes=32 << 10), observe=found.__setitem__)
    stored, _ = found[plan].fused.groups
    assert (stored.buffer.dtype, stored.buffer.shape) == (DType.I8, (64, 768))
    assert "would not fit" in stored.reason


def test_every_layer_is_relieved_by_one_more_attempt(monkeypatch):
    s, attempts, fuse = Sketch(F16), [], passes.fuse
    monkeypatch.setattr(passes, "fuse", lambda *given: attempts.append(1) or fuse(*given))
    graph = s.graph(*(PRODUCTS["joined along depth"](s) for _ in range(3)))
    assert kinds(passes.plan(graph, SM_86)) == ["pointwise", "matmul"] * 3
    assert len(attempts) == 2


def test_attention_keeps_its_kernel_when_an_operand_is_stored():
    s = Sketch(F16)
    y = attention(joined(s, 16, 1, 32, 256), s.input(64, 256), s.input(64, 256))
    assert kinds(s.check(SM_86, y).plan) == ["pointwise", "attention"]


@pytest.mark.parametrize(
    "device",
    [SM_90, pytest.param({"target": "cuda"}, marks=pytest.mark.gpu)],
    ids=["simulator", "gpu"],
)
def test_wide_heads_with_a_joined_cache_on_hopper(device):
    """Only short steps of keys would fit, and a group's instruction cannot read those."""
    s = Sketch(F16)
    y = attention(s.input(32, 256), joined(s, 2, 0, 128, 256), joined(s, 2, 0, 128, 256))
    assert kinds(s.check(device, y).plan)[-1] == "attention"


def test_attention_comes_apart_where_no_tile_of_it_fits():
    s = Sketch()
    y = attention(s.input(2, 70, 256), s.input(2, 90, 256), s.input(2, 90, 256))
    plan = s.check(replace(SM_80, shared_bytes=24 << 10), y).plan
    assert kinds(plan) == ["matmul", "reduction", "matmul"]


def test_the_generic_schedule_is_the_last_resort():
    s = Sketch()
    y = b.matmul(s.input(40, 72), s.input(72, 40))
    assert kinds(s.check(replace(SM_80, shared_bytes=8 << 10), y).plan) == ["reduction"]


def test_a_config_that_fails_only_when_it_is_traced(monkeypatch, tmp_path):
    def emit(self, nest, emitter):
        raise KernelError("it needs too much")

    monkeypatch.setattr(TiledMatmul, "emit", emit)
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    model, feeds = concat_then_convolution([32, 32], 8, 32)
    graph = import_graph(model, feeds)
    for tuner in (None, functools.partial(tuning.tune, chip=SM_80, device="none", timer=None)):
        assert kinds(passes.plan(graph, SM_80, tuner)) == ["pointwise", "reduction"]
