"""The proof that overlapped launches are safe."""

import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.fusion.buffer import Role
from fusewright.kernel.ir import Access
from fusewright.language.memory import parameter
from fusewright.plan.arena import Arena, plan_arena
from fusewright.plan.launches import Launch, Plan
from fusewright.plan.overlap import check_overlap
from fusewright.runtime.device import CompiledPlan
from fusewright.target.chips import named_chip
from tests.runtime.plans import SIZE, buffer, constant, ramp, tracing

CHIP = named_chip("sm_90")
X, WEIGHT = buffer("x", Role.INPUT), constant("weight", ramp())
A, B, C, D = (buffer(name, Role.TEMPORARY) for name in "abcd")


def launch(steps, source, result):
    with tracing("step", CHIP) as trace:
        x = parameter("source", DType.F32, SIZE, Access.READ)
        y = parameter("result", DType.U32, SIZE, Access.WRITE)
        flag = parameter("flag", DType.U32, 1, Access.FLAG)
        tile, signals = lang.shared("tile", DType.F32, SIZE), lang.Signals("arrived", 1)
        actions = {
            "wait": lang.grid_dependency_wait,
            "release": lang.launch_dependents,
            "load": lambda: x.load(0),
            "prefetch": lambda: x.prefetch(0),
            "copy": lambda: signals.copy(0, [lang.Transfer(tile, 0, x, 0, SIZE)]),
            "fetch": lambda: lang.copy_async(lang.Transfer(tile, 4 * lang.thread(), x, 0, 4)),
            "store": lambda: y.store(0, 1),
            "arrive": lambda: y.arrive(0, 4),
            "flag": lambda: flag.store(0, 1),
            "stash": lambda: tile.store(lang.thread(), 1.0),
        }
        for step in steps.split():
            with lang.when(lang.thread().eq(0) if step.endswith("?") else True):
                actions[step.rstrip("?")]()
    return Launch(trace.kernel, (source, result, buffer("fault", Role.FAULT, 1, DType.U32)))


def check(*launches):
    """Gives what is wrong, if anything."""
    try:
        CompiledPlan(Plan((X,), (), (), launches), CHIP)
    except KernelError as error:
        return str(error)
    return None


@pytest.mark.parametrize("source", [X, WEIGHT])
def test_inputs_and_constants_may_be_read_early(source):
    first = launch("release wait store", X, A)
    assert check(first, launch("load copy? flag? stash wait store", source, B)) is None


@pytest.mark.parametrize("read", ["load", "load?", "copy?", "fetch"])
def test_the_producers_result_may_not(read):
    problem = check(launch("wait store", X, A), launch(f"{read} wait store", A, B))
    assert "launch 1 (step) reads a before its wait, while launch 0 (step) may write" in problem


def test_a_prefetch_reads_nothing():
    assert check(launch("wait store", X, A), launch("prefetch wait load store", A, B)) is None


@pytest.mark.parametrize(
    ("middle", "is_safe"),
    [
        ("wait release load store", True),
        ("wait load store", True),
        ("release load store", True),  # without a wait, it starts only after the first has ended
        ("release wait load store", False),
        ("release? wait load store", False),
    ],
)
def test_an_older_result_is_complete_unless_the_producer_releases_early(middle, is_safe):
    launches = launch("wait store", X, A), launch(middle, A, B), launch("load wait store", A, C)
    assert (check(*launches) is None) == is_safe


def test_an_early_release_passes_on_what_was_complete():
    start = launch("wait store", X, A), launch("wait release store", X, B)
    start += (launch("release wait store", X, C),)
    assert check(*start, launch("load wait store", A, D)) is None
    assert "while launch 1" in check(*start, launch("load wait store", B, D))


def test_memory_that_is_used_again_counts_as_written():
    launches = launch("wait store", X, A), launch("wait store", X, B), launch("load wait", A, C)
    check_overlap(launches, plan_arena(launches))
    with pytest.raises(KernelError, match="reads a before its wait, while launch 1"):
        check_overlap(launches, Arena({A: 0, B: 256, C: 1024}, 2048))


def test_a_temporary_must_have_been_written():
    assert "no earlier launch writes it" in check(launch("load wait store", A, B))


@pytest.mark.parametrize("store", ["store", "store?", "arrive?"])
def test_nothing_is_stored_before_the_wait(store):
    assert "stores to result before its wait" in check(launch(f"{store} wait", X, A))


def test_the_wait_is_unconditional():
    assert "unconditionally" in check(launch("wait? store", X, A))
