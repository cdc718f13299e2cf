"""Small ONNX models, and running them through the frontend and the reference."""

import numpy as np
from onnx import helper, numpy_helper

from fusewright.frontend.onnx.model import NeedsValues, OnnxModel
from fusewright.graph.reference import evaluate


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
    feeds = dict(zip(names[:fed], map(np.asarray, inputs), strict=False))
    feeds.pop("", None)
    weights = []
    for name, value in list(zip(names, inputs, strict=True))[fed:]:
        if name:
            weights.append(numpy_helper.from_array(np.asarray(value), name))
    results = [f"y{place}" for place in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op, names, results, name="the node", **attributes)],
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        weights,
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds
