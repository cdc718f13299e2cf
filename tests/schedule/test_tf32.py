"""TF32 products: which instructions they get, and how their operands are rounded."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.runtime.targets import Target, find_target
from fusewright.session.executable import Executable
from fusewright.session.program import Program
from fusewright.target.chips import named_chip, with_tf32
from fusewright.target.compile import generate
from tests.models.building import ModelBuilder
from tests.support import oracle
from tests.support.graph_runner import Sketch, only_launch
from tests.support.ptxas import assemble

MNEMONICS = {
    "sm_80": "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
    "sm_90": "k8.f32.tf32.tf32",
    "sm_120": "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
    "gfx942": "_xf32",
}
PLACES = ["sm_80", "sm_90", "gfx942", pytest.param("cuda", marks=pytest.mark.gpu)]


def options(place):
    return {"target": place, "simulate": place != "cuda"}


def run(s, y, place):
    target = find_target(place, simulate=place != "cuda")
    target = Target(with_tf32(target.chip), simulate=target.simulate)
    return Program(Executable.from_graph(s.graph(y), target)).run(s.feeds)["y0"]


def nearest(x):
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.rint(fraction * 2048) / 2048, exponent)


def without_ties(x):
    return (x.view(np.uint32) | 1).view(np.float32)


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def flipped(x):
    return b.transpose(x, (1, 0))


# Each takes another way to the instruction: by TMA, by threads' copies, or through registers.
OPERANDS = {
    "along k": lambda s, x: s.fed(x),
    "across k": lambda s, x: flipped(s.fed(np.ascontiguousarray(x.T))),
    "unaligned": lambda s, x: b.slice_axis(s.fed(np.pad(x, ((0, 0), (1, 0)))), 1, 1, None, 1),
    "computed": lambda s, x: s.fed(x / 2) * 2,
    "constant": lambda s, x: flipped(b.constant(np.ascontiguousarray(x.T))),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("along k", "along k"),
        ("along k", "across k"),
        ("across k", "across k"),
        ("unaligned", "constant"),
        ("computed", "unaligned"),
    ],
)
def test_operands_are_rounded_to_the_nearest_and_summed_in_float32(left, right, place):
    s, (m, n, k) = Sketch(), (1032, 776, 392) if place == "cuda" else (72, 40, 72)
    x, w = without_ties(s.normal(m, k)), without_ties(s.normal(n, k))
    got = run(s, b.matmul(OPERANDS[left](s, x), flipped(OPERANDS[right](s, w))), place)
    assert error(got, nearest(x) @ nearest(w).T) < 1e-5 < 1e-4 < error(got, x @ w.T)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", ["along k", "unaligned"])
def test_rounding_keeps_infinities_and_every_nan(way, place):
    s, x = Sketch(), np.zeros((64, 32), np.float32)
    x.view(np.uint32)[:5, 3] = 0x7F800000, 0xFF800000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001
    got = run(s, b.matmul(OPERANDS[way](s, x), flipped(s.fed(np.ones_like(x)))), place)
    np.testing.assert_array_equal(got[:6, 0], [np.inf, -np.inf, np.nan, np.nan, np.nan, 0])


def linear(s, depth=256):
    return s.graph(b.matmul(s.unfed(256, depth), flipped(s.unfed(256, depth))))


def attention(s):
    q, k, v = (s.unfed(4, 256, 64) for _ in range(3))
    return s.graph(b.matmul(b.softmax(b.matmul(q, b.move_axis(k, -1, -2)) / 8, -1), v))


@pytest.mark.each_once
@pytest.mark.parametrize("name", MNEMONICS)
@pytest.mark.parametrize("make", [linear, attention])
def test_a_chip_uses_its_instruction_only_if_it_may(make, name):
    exact = named_chip(name)
    for chip in (exact, with_tf32(exact)):
        (code,) = generate([only_launch(make(Sketch()), chip).kernel], chip)
        mnemonic = MNEMONICS["sm_80" if make is attention and name == "sm_90" else name]
        assert ("f32.tf32" in code.assembly or "xf32" in code.assembly) == (chip is not exact)
        assert (mnemonic in code.assembly) == (chip is not exact)
    if name.startswith("sm_"):
        assert not assemble(code.assembly, name).spills


def test_tma_rounds_what_wgmma_reads_in_place():
    kernel = only_launch(linear(Sketch()), with_tf32(named_chip("sm_90"))).kernel
    maps = [each for each in kernel.parameters if isinstance(each, ir.TensorMapped)]
    assert [each.rounded for each in maps] == [True, True]


@pytest.mark.parametrize("name", ["sm_75", "gfx950", "gfx1100", "gfx1201", "gfx1250", "x86-64-v3"])
def test_other_chips_stay_as_they_are(name):
    assert with_tf32(named_chip(name)) == named_chip(name)


@pytest.mark.parametrize(
    ("dtype", "depth"), [(DType.F64, 256), (DType.F16, 256), (DType.F32, 12)], ids=str
)
def test_other_types_and_short_sums_stay_as_they_are(dtype, depth):
    chip, graph = named_chip("sm_90"), linear(Sketch(dtype), depth)
    kernels = (only_launch(graph, each).kernel for each in (chip, with_tf32(chip)))
    assert len({code.assembly for code in generate([*kernels], with_tf32(chip))}) == 1


def convolution():
    m = ModelBuilder(np.float32, 0)
    y = m.op("Conv", m.input("x", 2, 8, 9, 11), m.normal(24, 8, 3, 3), pads=[1, 1, 1, 1])
    return m.finish(y, 2, 24, 9, 11)


def self_attention():
    m = ModelBuilder(np.float32, 0)
    q, k, v = m.input("q", 2, 70, 32), m.input("k", 2, 32, 90), m.input("v", 2, 90, 32)
    weights = m.op("Softmax", m.op("Mul", m.op("MatMul", q, k), 0.25), axis=-1)
    return m.finish(m.op("MatMul", weights, v), 2, 70, 32)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("make", [convolution, self_attention])
def test_the_precision_reaches_convolutions_and_attention(make, place):
    model, feeds = make()
    (want,) = oracle.expected(model, feeds).values()
    (got,) = fw.compile(model, precision="tf32", **options(place)).run(feeds).values()
    assert 5e-5 < error(got, want) < 1e-3
