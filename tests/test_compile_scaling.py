"""Compiling does work in proportion to a model's nodes. benchmarks/compile_scaling.py times it."""

import cProfile
from collections import Counter

import pytest
from large_graphs import GRAPHS, feeds_for

from fusewright import pipeline
from fusewright.capacities import History
from fusewright.frontend.onnx_model import OnnxModel
from fusewright.runtime.device import CompiledPlan
from fusewright.signature import Signature
from fusewright.target.chips import named_chip

GROWTH = 3
NODES = {"transformer": 54, "quantized_layers": 40, "long_skips": 60}


def calls_to_plan(model):
    """By function, as one that is quadratic would be lost in the total of a small model."""
    with cProfile.Profile() as profile:
        source, chip = OnnxModel(model), named_chip("sm_90")
        history = History(Signature(source.inputs).inputs)
        for feeds in feeds_for(model):
            general = history.generalise(shapes := {"x": feeds["x"].shape}, source.graph)
        CompiledPlan(pipeline.plan(general[0] if general else source.graph(shapes), chip), chip)
    return Counter({entry.code: entry.callcount for entry in profile.getstats()})


@pytest.mark.parametrize("name", GRAPHS)
def test_no_function_is_called_ever_more_for_each_node(name):
    nodes = NODES.get(name, 150)
    few, many = (calls_to_plan(GRAPHS[name](count)) for count in (nodes, GROWTH * nodes))
    allowance = 30 * GROWTH * nodes  # for what a small model never needs, such as cutting a kernel
    excess = {f: (few[f], n) for f, n in many.items() if n > 1.6 * GROWTH * few[f] + allowance}
    assert excess == {}
