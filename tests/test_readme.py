"""The README's code runs, and its links lead to pages that exist."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def dense_layer(weights):
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])
        for name, width in zip("xy", weights.shape, strict=True)
    )
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Relu", ["p"], ["y"])]
    graph = helper.make_graph(nodes, "dense", [x], [y], [numpy_helper.from_array(weights, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    weights = np.random.default_rng(0).standard_normal((768, 32), np.float32)
    monkeypatch.chdir(tmp_path)
    onnx.save(dense_layer(weights), "model.onnx")
    blocks = re.findall(r"^```python\n(.*?)^```", README, re.M | re.S)
    Path("example.py").write_text(blocks[0], encoding="utf-8")
    outputs = runpy.run_path("example.py")["outputs"]
    np.testing.assert_allclose(outputs["y"][0], np.maximum(weights.sum(0), 0), atol=1e-3)
    assert capsys.readouterr().out == "(1, 32) 1\n"


def test_the_links_lead_somewhere():
    pages = re.findall(r"\]\((docs/[^)#]+)", README)
    assert pages and [page for page in pages if not (ROOT / page).exists()] == []
