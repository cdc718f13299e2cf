"""Compiling does work in proportion to a model's nodes. benchmarks/compile_scaling.py times it."""

import cProfile
import gc
from collections import Counter

import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.core import index
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.fusion.buffer import Role
from fusewright.runtime.device import CompiledPlan
from fusewright.session.history import History
from fusewright.session.patterns import Request
from fusewright.target.chips import named_chip
from tests.models.large_graphs import GRAPHS, feeds_for, uneven_concat
from tests.support.sweeps import sweep

GROWTH = 3
# Up to 450 nodes, all of shape_arithmetic is one expression, whose walks grow with it.
NODES = {"transformer": 54, "quantized_layers": 40, "long_skips": 60, "shape_arithmetic": 450}


def calls_to_plan(model):
    """By function, as one that is quadratic would be lost in the total of a small model."""
    for each in vars(index).values():
        if hasattr(each, "cache_clear"):
            each.cache_clear()  # or what an earlier model worked out would not count
    gc.collect()  # or the freeing of an earlier model's expressions would count
    with cProfile.Profile() as profile:
        source, chip = OnnxModel(model), named_chip("sm_90")
        history = History({spec.name: spec.shape for spec in source.inputs})
        for feeds in feeds_for(model):
            request = Request({"x": feeds["x"].shape})
            draft = history.draft(source.graph, request, None, looks_ahead=False)
        draft.through(lambda graph: CompiledPlan(passes.plan(graph, chip), chip))
    return Counter({entry.code: entry.callcount for entry in profile.getstats()})


@pytest.mark.parametrize(
    "name", sweep(GRAPHS, quick=["pointwise_chain", "transformer", "wide_concat", "views"])
)
def test_no_function_is_called_ever_more_for_each_node(name):
    nodes = NODES.get(name, 150)
    few, many = (calls_to_plan(GRAPHS[name](count)) for count in (nodes, GROWTH * nodes))
    allowance = 30 * GROWTH * nodes  # for what a small model never needs, such as cutting a kernel
    excess = {f: (few[f], n) for f, n in many.items() if n > 1.6 * GROWTH * few[f] + allowance}
    assert excess == {}


@pytest.mark.parametrize("rows", [3, "rows"])
def test_many_uneven_pieces_are_joined_in_order(rows):
    widths = [piece % 4 for piece in range(100)]
    program = fw.compile(uneven_concat(rows, widths), "cpu")
    for count in (3,) if rows == 3 else (3, 5, 4):
        x = np.arange(count * 3, dtype=np.float32).reshape(count, 3)
        expected = np.concatenate([x[:, :width] + at for at, width in enumerate(widths)], axis=1)
        (joined,) = program.run({"x": x}).values()
        np.testing.assert_array_equal(joined, expected)


def test_joining_many_pieces_stores_them_at_most_once_on_the_way():
    model, chip = GRAPHS["wide_concat"](400), named_chip("sm_90")
    plan = passes.plan(OnnxModel(model).graph({"x": (8, 64)}), chip)
    scratch = CompiledPlan(plan, chip).buffers(Role.TEMPORARY)
    assert sum(buffer.size for buffer in scratch) <= plan.outputs[0].size


def test_kernels_do_not_inline_ever_more_of_a_chain_of_views():
    def most_nodes_in_a_kernel(nodes):
        graph = OnnxModel(GRAPHS["viewed_layers"](nodes)).graph({"x": (8, 64)})
        return max(len(each.origins) for each in passes.fused(graph, named_chip("sm_90")).groups)

    assert most_nodes_in_a_kernel(4500) <= 1.1 * most_nodes_in_a_kernel(1500)
