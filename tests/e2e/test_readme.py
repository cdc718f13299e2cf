"""The README's code runs, and the manual's links lead to pages and headings that exist."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import fusewright as fw

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = sorted((ROOT / "docs").glob("*.md"))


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
    again = fw.load("model.fw").run({"x": np.ones((1, 768), np.float32)})
    np.testing.assert_array_equal(again["y"], outputs["y"])


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / name if name else page
        assert path.exists() and (not anchor or anchor in anchors_in(path)), (name, anchor)


def test_every_page_is_in_the_readme():
    assert PAGES and [page.name for page in PAGES if f"(docs/{page.name})" not in README] == []


def test_the_architecture_prints_what_it_shows(capsys):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    code, text = (
        re.findall(rf"^```{kind}\n(.*?)^```", page, re.M | re.S) for kind in ("python", "text")
    )
    exec("\n".join(code), {})
    assert len(text) == 4 and capsys.readouterr().out == "".join(text)


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    names = re.findall(r"`(\w+/[\w/]*\.py)`", page)
    folders = ROOT, ROOT / "src" / "fusewright"
    assert [name for name in names if not any((each / name).exists() for each in folders)] == []
