"""A repeated layer is fused once, and one that differs a little is not taken for a repeat."""

import cProfile
import gc
from collections import Counter

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.extents import Assumptions, assuming
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.fusion import repeats
from fusewright.graph import builder as b
from tests.models.large_graphs import GRAPHS, feeds_for
from tests.support.graph_runner import SM_90, Sketch, check

ROWS, WIDTH, LAYERS = 24, 32, 5
CPU = {"target": "cpu"}
WORK = {"_define", "_objection", "find_attention", "abstracted", "split", "_joined_nest", "build"}


def work_to_plan(name, nodes, varies):
    gc.collect()  # or what was found for an earlier model might still be known
    model = GRAPHS[name](nodes)
    rows, width = feeds_for(model)[0]["x"].shape
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    with assuming(assumptions := Assumptions({"rows": rows})):
        rows = assumptions.dimension("rows", 1, 4096) if varies else rows
        graph = OnnxModel(model).graph({"x": (rows, width)})
        with cProfile.Profile() as profile:
            passes.plan(graph, SM_90)
    # A library that is imported on first use has a `split` too.
    ours = (x for x in profile.getstats() if "fusewright" in getattr(x.code, "co_filename", ""))
    calls = ((each.code.co_name, each.callcount) for each in ours)
    return Counter({function: count for function, count in calls if function in WORK})


@pytest.mark.parametrize(
    ("name", "nodes", "varies"),
    [("transformer", 80, False), ("quantized_layers", 40, False), ("quantized_layers", 40, True)],
)
def test_more_layers_make_no_more_expressions_or_kernels(name, nodes, varies):
    few, many = (work_to_plan(name, count, varies) for count in (nodes, 3 * nodes))
    assert few["_define"]
    assert many == few


def stack(change):
    """Layers of attention and an MLP. `change` names how the fourth one differs."""
    s, taps = Sketch(), []
    x, mask, previous = s.input(ROWS, WIDTH), s.input(ROWS, ROWS), None
    for place in range(LAYERS):
        odd = change if place == 3 else None
        gain = b.constant(np.ones(WIDTH, np.float32)) if odd == "ones" else s.weights(WIDTH)
        h = (x - b.mean(x, [1], keep=True)) * gain
        wq, wk, wv = (s.weights(WIDTH, WIDTH, scale=0.1) for _ in range(3))
        wk = {"one weight twice": wq, "the last layer's weight": previous}.get(odd, wk)
        q, k, v = (b.matmul(h, each) for each in (wq, wk, wv))
        scores = b.matmul(q, b.transpose(k, (1, 0))) * (0.5 if odd == "scale" else 0.25)
        shares = b.softmax(scores + (s.input(ROWS, ROWS) if odd == "mask" else mask), -1)
        mixed = b.matmul(shares, v)
        x, previous = (mixed - x if odd == "order" else x - mixed), wq
        taps += {"tapped shares": [shares], "tapped norm": [h]}.get(odd, [])
    return s.graph(x, *taps), s.feeds


def fused_text(graph):
    groups = passes.fused(graph, SM_90).groups
    return [(str(each), each.origins, str(each.operands), each.algorithm) for each in groups]


@pytest.mark.parametrize(
    "change",
    [
        "ones",
        "scale",
        "order",
        "mask",
        "one weight twice",
        "the last layer's weight",
        "tapped shares",
        "tapped norm",
    ],
)
def test_a_layer_that_differs_is_fused_as_itself(change, monkeypatch):
    graph, feeds = stack(change)
    check(graph, feeds, CPU)
    remembered = fused_text(graph)
    monkeypatch.setattr(repeats, "_MOST_MEMBERS", 0)
    assert remembered == fused_text(graph)
