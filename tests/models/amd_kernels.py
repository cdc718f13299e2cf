"""The kernels whose AMD machine code is held against a peer's, as graphs that are only planned."""

from functools import partial

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.target.compile import generate
from tests.models import moe_spellings
from tests.support.graph_runner import Sketch
from tests.support.planning_only import weightless

SIZE, HEAD, GROUP = 4096, 128, 32


def gemm(dtype=DType.F16, *, turned=False, size=SIZE):
    """The right operand is `[N, K]`, or `[K, N]` if it is turned."""
    s = Sketch(dtype)
    left, right = (s.unfed(size, size) for _ in range(2))
    if dtype.is_integer:
        left, right = left.cast(DType.I32), right.cast(DType.I32)
    return s.graph(b.matmul(left, right if turned else b.transpose(right, [1, 0])))


def attention():
    s = Sketch(DType.F16)
    q, k, v = (s.unfed(32, SIZE, HEAD) for _ in range(3))
    return s.graph(b.matmul(b.softmax(b.matmul(q, b.move_axis(k, -1, -2)) * HEAD**-0.5, -1), v))


def experts(storage):
    style = moe_spellings.Style(storage, group=GROUP, gate=None, activation="relu", bias=False)
    sizes = dict.fromkeys(("tokens", "hidden", "inner"), SIZE)
    return weightless(moe_spellings.expert_layer, style, **sizes)


KERNELS = {
    "gemm": gemm,
    "gemm_turned": partial(gemm, turned=True),
    "gemm_int8": partial(gemm, DType.I8),
    "attention": attention,
    "experts": partial(experts, "float"),
    "experts_int4": partial(experts, "packed"),
}


def main_launch(graph, chip):
    """The only one, or an expert layer's first grouped product."""
    launches = passes.plan(graph, chip).launches
    return next((each for each in launches if "is_persistent=True" in each.config), launches[0])


def main_code(graph, chip):
    (code,) = generate([main_launch(graph, chip).kernel], chip)
    return code
