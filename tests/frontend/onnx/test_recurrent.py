import numpy as np
import pytest

import fusewright as fw
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.session import stages
from tests.support import oracle
from tests.support.onnx_runner import one_node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, steps, lengths=None, width=6, **attributes):
    rng, rows = np.random.default_rng(steps), GATES[op] * width
    ways = 2 if attributes.get("direction") == "bidirectional" else 1

    def normal(*shape):
        return (rng.standard_normal(shape) * 0.6).astype(np.float32)

    inputs = [normal(steps, 3, 5), normal(ways, rows, 5), normal(ways, rows, width)]
    inputs += [normal(ways, 2 * rows), lengths and np.int32(lengths), normal(ways, 3, width)]
    inputs += [normal(ways, 3, width), normal(ways, 3 * width)] if op == "LSTM" else []
    return one_node(op, *inputs, outputs=2 + (op == "LSTM"), hidden_size=width, **attributes)


@pytest.mark.parametrize("steps", [3, 7], ids=["unrolled", "repeated"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {"direction": "reverse", "activations": ["Relu"]}),
        (
            "RNN",
            {"activations": ["ScaledTanh"], "activation_alpha": [2.0], "activation_beta": [0.3]},
        ),
        ("GRU", {"direction": "bidirectional", "lengths": [3, 1, 2]}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", {"direction": "bidirectional", "lengths": [2, 0, 3], "clip": 0.9}),
        ("LSTM", {"input_forget": 1, "activations": ["Sigmoid", "Softsign", "Tanh"]}),
    ],
)
def test_the_expansion_matches_onnx_runtime(op, steps, attributes):
    model, feeds = layer(op, steps, **attributes)
    got = stages.evaluate(OnnxModel(model).graph, feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


@pytest.mark.parametrize("op", ["GRU", "LSTM"])
def test_kernels_for_lengths_that_vary(op, target):
    model, feeds = layer(op, 9, direction="bidirectional")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    program = fw.compile(model, **target)
    for steps in (5, 6, 1):
        part = {"x0": feeds["x0"][:steps]}
        assert oracle.mismatch(program.run(part), oracle.expected(model, part)) is None


def test_weights_of_the_wrong_shape_are_named():
    model, _ = layer("GRU", 2)
    model.graph.node[0].op_type = "RNN"
    with pytest.raises(
        fw.FusewrightError, match=r"W must have shape \[1, 6, 5\], not \[1, 18, 5\]"
    ):
        fw.compile(model, "cpu")
