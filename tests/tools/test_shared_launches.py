"""Launches that store several results, or have several loop nests side by side."""

import json
import re

import numpy as np
import onnx
import pytest

from fusewright.plan import planner
from fusewright.session.saved.programs import open_saved
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.kernels import kernels_of
from tests.models.building import parsed
from tests.tools.samples import inject, named

DEPTH, WIDTHS = 128, {"q": 256, "k": 64, "v": 64}


@pytest.fixture(autouse=True)
def models(fusewright):
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.normal(size=(DEPTH, w)).astype("f2") for n, w in WIDTHS.items()}
    outputs = ", ".join(f"float16[1, {width}] {name}" for name, width in WIDTHS.items())
    body = " ".join(f"{name} = MatMul(x, w{name})" for name in WIDTHS)
    text = f"(float16[1, {DEPTH}] x) => ({outputs}) {{ {body} }}"
    onnx.save(named(parsed(text, **weights)), "beside.onnx")
    text = """(float[64, 96] x, float[64, 96] r) => (float[64, 96] h, float[64, 96] y) {
        h = Add(x, r)  s = Softmax(h)  y = MatMul(s, w) }"""
    onnx.save(named(parsed(text, w=random.random((96, 96), "f4"))), "siblings.onnx")


def test_inspect_gives_each_result_its_own_reason(fusewright):
    status, printed, _ = fusewright("inspect siblings.onnx --target cpu --kernel 0 --html p")
    stores = dict(re.findall(r"stores: (\w+) .*, because (.*)", printed))
    assert status == 0 and stores.pop("h") == "it is an output" and stores
    assert "it is an output" not in stores.values()
    with open("p", encoding="utf-8") as page:
        about = re.search(r'id="about-0".*?</template>', page.read())[0]
    assert re.findall(r"Stores <code>(\w+)", about) == re.findall(r"stores: (\w+)", printed)


def test_inspect_counts_all_the_nests_and_their_shared_operand_once(fusewright):
    status, printed, _ = fusewright("inspect beside.onnx --target gfx942")
    assert status == 0 and re.findall(r"stores: (\w+)", printed) == [*WIDTHS]
    assert "1 launch of 1 kernel: 99.3 kB and 98.3 kFLOP" in printed
    name = re.search(r"\w+_and_\w+", printed)[0]
    nests = fusewright(f"inspect beside.onnx --target gfx942 --ir fused --kernel {name}")[1]
    assert nests.count("beside ") == 2


def test_verify_names_the_result_that_is_wrong_and_only_its_nodes(fusewright, monkeypatch):
    line = "verify beside.onnx --target sm_90 --simulate --every-kernel"
    assert fusewright(line)[0] == 0
    inject(monkeypatch, "k_node")
    status, printed, _ = fusewright(line)
    assert status == 1
    assert re.search(
        r"kernel 0 .*\n  in k: relative error .*\n  nodes: k_node \(MatMul\)\n", printed
    )


def test_verify_and_bench_take_siblings(fusewright):
    assert fusewright("verify siblings.onnx --target cpu --every-kernel")[0] == 0
    report = json.loads(fusewright("bench siblings.onnx --target cpu --repeats 1 --json")[1])
    first = report["kernels"][0]
    assert first["nodes"] == ["h_node", "s_node"] and first["bytes"] >= 3 * 64 * 96 * 4


def test_a_saved_plan_may_have_other_nests_side_by_side(fusewright, monkeypatch, tmp_path):
    """As it may once it is tuned."""
    with monkeypatch.context() as patch:
        patch.setattr(planner, "_MOST_BESIDE", 2)
        assert fusewright("compile beside.onnx --target gfx942 -o m.fw")[0] == 0
    recipe, saved, _ = open_saved(tmp_path / "m.fw")
    feeds = {"x": np.ones((1, DEPTH), "f2")}
    kernels = kernels_of(Compilation(recipe, saved.compiler.target, feeds, None, saved))
    assert [[b.name for b in each.results] for each in kernels] == [["q", "k"], ["v"]]
    assert [each.flops for each in kernels] == [2 * DEPTH * 320, 2 * DEPTH * 64]
