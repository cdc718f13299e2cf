"""A kernel's work is counted from its IR, and its time follows what an H100 measured."""

import numpy as np
import pytest

from fusewright import language as lang
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.kernel.ir import Access
from fusewright.language.memory import parameter
from fusewright.language.tile.scheduler import TileScheduler
from fusewright.language.tracer import tracing
from fusewright.plan.estimate import accesses
from fusewright.plan.estimate.census import census
from fusewright.plan.estimate.instructions import Tally
from fusewright.plan.estimate.model import Limit, estimate
from fusewright.target.chips import named_chip
from tests.models.building import parsed

H100 = named_chip("sm_90")
SIZE, THREADS = 1 << 26, 256


def traced(body, blocks=64, chip=H100):
    with tracing("test", chip, blocks=blocks, threads=THREADS) as trace:
        x = parameter("x", DType.F32, SIZE, Access.READ)
        y = parameter("y", DType.F32, SIZE, Access.WRITE)
        body(x, y, lang.block() * THREADS + lang.thread())
    return trace.kernel


def counted(body, chip=H100):
    """The mean work of a block."""
    phases = census(traced(body, chip=chip), chip, 64).phases
    return sum(each.work for each in phases).mean(1)


def planned(text, chip=H100):
    model = parsed(text, opset=23)
    return passes.plan(OnnxModel(model).graph({}), chip).launches


def seconds(launches, chip=H100):
    return sum(estimate(x.kernel, chip, x.kernel.blocks, x.traffic).seconds for x in launches)


@pytest.mark.parametrize(("stride", "sectors", "lines"), [(1, 32, 8), (2, 64, 16), (64, 256, 256)])
def test_strided_loads_touch_more_sectors_and_lines(stride, sectors, lines):
    work = counted(lambda x, y, at: y.store(at, x.load(at * stride)))
    assert (work[Tally.MISS], work[Tally.STORED], work[Tally.LINE]) == (sectors, 32, lines + 8)


def test_a_window_that_slides_finds_its_sectors_in_the_cache():
    def body(step, x, y, at):
        total = lang.Variable(x.load(at))
        with lang.loop(0, 64) as trip:
            total.set(total.get() + x.load(at + trip * step))
        y.store(at, total.get())

    near, far = (counted(lambda *a, step=step: body(step, *a))[Tally.MISS] for step in (1, 4096))
    assert near < 3 * 32 and far == 65 * 32


@pytest.mark.parametrize(
    ("stride", "length", "turns"), [(4, 4, 1), (0, 4, 1), (128, 4, 32), (132, 4, 1), (16, 16, 4)]
)
def test_lanes_that_meet_at_a_bank_take_turns(stride, length, turns):
    assert accesses.wavefronts(np.arange(32)[None] * stride, length, 32) == turns


def test_loops_count_for_their_trips_and_branches_for_their_warps():
    def body(x, y, at):
        with lang.loop(0, lang.block() + 1), lang.when(lang.thread() < 40):
            y.store(at, x.load(at))

    assert counted(body)[Tally.ACCESS] == pytest.approx(32.5 * 2 * 2, rel=0.03)


def test_a_persistent_block_counts_for_all_of_its_tiles():
    def body(x, y, at):
        with TileScheduler(640).tiles() as (_, follows), lang.when(follows):
            y.store(at, x.load(at))

    assert not census(traced(body), H100, 64).depends_on_data
    assert counted(body)[Tally.ACCESS] == pytest.approx(9 * 2 * THREADS / 32, rel=0.12)


def test_products_side_by_side_count_only_in_their_own_blocks():
    weights = ", ".join(f"float16[2048,{n}] w{n}" for n in (2048, 512))
    body = "y = MatMul(x, w2048) z = MatMul(x, w512)"
    launches = planned(
        f"(float16[2048,2048] x, {weights}) => (float16[] y, float16[] z) {{{body}}}"
    )
    assert seconds(launches) < 1.5 * seconds(planned(product(2048, 2560, 2048)))


def test_what_a_loop_does_not_change_counts_once():
    def body(x, y, at):
        value = x.load(at)
        with lang.loop(0, 100) as trip:
            y.store(at + trip, value * value)

    assert counted(body)[Tally.FLOAT] == THREADS // 32


def test_trips_that_data_decides_are_said_to_be_guessed():
    def body(x, y, at):
        with lang.loop(0, x.load(0).to(DType.I32)) as trip:
            y.store(at + trip, x.load(at))

    assert estimate(traced(body), H100, 64, 0).depends_on_data


def test_a_copy_is_bound_by_memory_and_a_naive_transpose_by_the_cache():
    def time(place):
        def body(x, y, at):
            y.store(4 * at, lang.join([x.load(place(4 * at + n)) for n in range(4)]), alignment=4)

        kernel = traced(body, SIZE // THREADS // 4)
        return estimate(kernel, H100, kernel.blocks, 8 * SIZE)

    copy, turned = time(lambda at: at), time(lambda at: at % 8192 * 8192 + at // 8192)
    assert (copy.limit, turned.limit) == (Limit.MEMORY, Limit.CACHE)
    assert turned.seconds > 2 * copy.seconds > 2 * 8 * SIZE / 3.35e12


def test_one_block_for_all_the_work_is_too_few():
    def body(x, y, at):
        with lang.loop(0, 1 << 20, THREADS) as step:
            y.store(at + step, x.load(at + step))

    assert estimate(traced(body, 1), H100, 1, 8 << 20).limit is Limit.IDLE


def product(m, n, k, dtype="bfloat16"):
    return (
        f"({dtype}[{m},{k}] a, {dtype}[{n},{k}] b) => ({dtype}[] y) {{ y = Gemm<transB=1>(a, b) }}"
    )


@pytest.mark.parametrize("name", ["sm_80", "sm_90", "gfx942", "gfx1100"])
def test_a_product_s_matrix_instructions_add_up_to_its_flops(name):
    chip = named_chip(name)
    (launch,) = planned(product(4096, 4096, 1024, "float16"), chip)
    phases = census(launch.kernel, chip, launch.kernel.blocks).phases
    work = sum(each.work for each in phases).mean(1) * launch.kernel.blocks
    assert (
        0.95 < (work[Tally.PRODUCT] + work[Tally.GROUP_PRODUCT]) / (2 * 4096 * 4096 * 1024) < 1.15
    )


_HEADS = ", ".join(f"bfloat16[2,32,4096,64] {name}" for name in "qkv")
MEASURED = {  # microseconds on an H100
    product(16384, 768, 768): 35,
    product(1, 14336, 4096): 42,
    f"({_HEADS}) => (bfloat16[] y) {{ y = Attention<is_causal = 1>(q, k, v) }}": 360,
    "(bfloat16[4096,32000] x) => (bfloat16[] y) { y = Softmax(x) }": 220,
}


@pytest.mark.parametrize("text", MEASURED, ids=["matmul", "matvec", "attention", "softmax"])
def test_estimates_are_near_what_was_measured(text):
    assert 1 / 1.5 < seconds(planned(text)) * 1e6 / MEASURED[text] < 1.5
