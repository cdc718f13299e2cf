"""The planner takes another kind of schedule where its estimate is clearly less."""

import numpy as np
import pytest

from fusewright import passes
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.plan import planner, second_opinion
from fusewright.schedule.generic.pointwise import Pointwise
from fusewright.schedule.rivals import rivals
from fusewright.target.chips import named_chip
from tests.models.building import parsed
from tests.support.graph_runner import check, groups, only_launch

H100 = named_chip("sm_90")


def graph_of(shape, body):
    return OnnxModel(parsed(f"(float{shape} x) => (float[] y) {{ {body} }}")).graph({})


def test_a_thread_for_each_long_row_is_overruled(monkeypatch):
    monkeypatch.setattr(planner, "candidates", lambda *_: [Pointwise(256, 1, 256, 1)])
    graph = graph_of([256, 65536], "y = ReduceSum<keepdims=0>(x, $[1])")
    assert only_launch(graph).config.startswith("Reduction")


def test_many_tiny_products_leave_the_matvec():
    """On an H100 it takes 149 us for these, and a thread for each result takes 36."""
    text = "(float16[20000,12,32] a, float16[20000,32,12] b) => (float16[] y) { y = MatMul(a, b) }"
    assert only_launch(OnnxModel(parsed(text)).graph({})).config.startswith("Pointwise")


@pytest.mark.parametrize("shape", [[16384, 4096], [8, 512]])
def test_no_rival_is_traced_for_a_kernel_that_is_quick(monkeypatch, shape):
    monkeypatch.setattr(second_opinion, "rivals", lambda *_: pytest.fail("it was asked"))
    assert len(passes.plan(graph_of(shape, "y = Softmax(x)"), H100).launches) == 1


@pytest.mark.parametrize("name", ["sm_90", "gfx942", "gfx1100"])
@pytest.mark.parametrize("body", ["y = Softmax<axis=1>(x)", "y = ReduceMax(x, $[0, 2])"])
def test_every_rival_gives_the_right_result(monkeypatch, name, body):
    graph, chip = graph_of([3, 37, 12], body), named_chip(name)
    feeds = {"x": np.random.default_rng(0).standard_normal((3, 37, 12), np.float32)}
    every = rivals(groups(graph, chip)[0].algorithm, chip, frozenset())
    assert len({type(configs[0]) for configs in every}) > 1
    for configs in every:
        monkeypatch.setattr(planner, "reconsidered", lambda *_, configs=configs: configs)
        check(graph, feeds, {"target": name, "simulate": True})
