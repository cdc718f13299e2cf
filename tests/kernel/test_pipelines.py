"""Each matmul loop gets just the barriers that it needs, and the simulator misses none of them."""

import re
from dataclasses import replace

import pytest

from fusewright import lang
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.barriers import insert_barriers
from tests.kernel import pipelines
from tests.kernel.support import outline

SHAPE = 100, 128, 320
LOOPS = {
    pipelines.copies_and_warps: "for(land BLOCK if(async) read)",
    pipelines.boxes_and_groups: "for(await multiply finish BLOCK if(copy))",
    pipelines.copies_and_groups: "for(land BLOCK multiply finish if(BLOCK async))",
    pipelines.one_buffer: "for(BLOCK write BLOCK read)",
}


def _without(body, barrier):
    def strip(statement):
        if isinstance(statement, ir.For):
            return replace(statement, body=_without(statement.body, barrier))
        if isinstance(statement, ir.If):
            return replace(statement, then=_without(statement.then, barrier))
        return statement

    return tuple(strip(each) for each in body if each is not barrier)


def _main_loop(kernel):
    """Its outline, with each run of one word as a single word."""
    words = outline([each for each in kernel.body if isinstance(each, ir.For)])
    return re.sub(r"\b(\w+)( \1\b)+", r"\1", words)


@pytest.mark.parametrize("pipeline", LOOPS)
def test_a_loop_is_right_with_just_its_barriers(pipeline):
    kernel = pipelines.trace(pipeline, *SHAPE)
    assert _main_loop(kernel) == _main_loop(insert_barriers(kernel)) == LOOPS[pipeline]
    assert not pipelines.check(kernel, *SHAPE).bank_conflicts


@pytest.mark.parametrize("pipeline", LOOPS)
def test_every_barrier_prevents_a_race(pipeline):
    kernel = pipelines.trace(pipeline, *SHAPE)
    barriers = [each for each in ir.walk(kernel.body) if isinstance(each, ir.Barrier)]
    assert barriers
    for barrier in barriers:
        with pytest.raises(KernelError, match="race on"):
            pipelines.check(replace(kernel, body=_without(kernel.body, barrier)), *SHAPE)


@pytest.mark.parametrize(
    ("pipeline", "wait"),
    [
        (pipelines.copies_and_warps, "await_copies"),
        (pipelines.copies_and_groups, "await_copies"),
        (pipelines.copies_and_groups, "await_wgmma"),
        (pipelines.boxes_and_groups, "await_wgmma"),
    ],
)
def test_leaving_one_batch_too_many_pending(monkeypatch, pipeline, wait):
    module = pipelines if wait == "await_wgmma" else lang
    original = getattr(module, wait)
    monkeypatch.setattr(module, wait, lambda pending=-1: original(pending + 1))
    with pytest.raises(KernelError, match="race on"):
        pipelines.check(pipelines.trace(pipeline, *SHAPE), *SHAPE)


def test_a_matmul_of_a_real_size():
    shape = 348, 768, 768
    report = pipelines.check(pipelines.trace(pipelines.boxes_and_groups, *shape), *shape)
    assert not report.bank_conflicts
