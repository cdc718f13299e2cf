"""Small ONNX models, and running them through the frontend and the reference."""

import numpy as np
from onnx import helper, numpy_helper

from fusewright.frontend.inputs import NeedsValues
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.graph.reference import evaluate
from tests.models.building import ModelBuilder


def import_graph(model, feeds):
    """Specialises on whichever inputs the frontend asks for."""
    imported, values = OnnxModel(model), {}
    while True:
        try:
            return imported.graph({name: value.shape for name, value in feeds.items()}, values)
        except NeedsValues as need:
            values |= {name: feeds[name] for name in need.names}


def run(model, feeds):
    return evaluate(import_graph(model, feeds), feeds)


def one_node(op, *inputs, opset=21, outputs=1, fed=1, **attributes):
    """The first `fed` inputs arrive at run time, the rest are weights, and None is omitted."""
    names = ["" if value is None else f"x{place}" for place, value in enumerate(inputs)]
    b = ModelBuilder()
    for place, (name, value) in enumerate(zip(names, inputs, strict=True)):
        if name and place < fed:
            b.feeds[name] = np.asarray(value)
        elif name:
            b.weights.append(numpy_helper.from_array(np.asarray(value), name))
    results = [f"y{place}" for place in range(outputs)] if isinstance(outputs, int) else outputs
    b.nodes.append(helper.make_node(op, names, results, name="the node", **attributes))
    return b.model(filter(None, results), opset=opset), b.feeds
