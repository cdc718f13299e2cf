"""`fusewright inspect`, in a terminal and as a page."""

import base64
import hashlib
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.errors import DeviceError
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.plan import planner, second_opinion
from fusewright.runtime.cuda.driver import CudaGpu
from fusewright.schedule.generic.pointwise import Pointwise
from fusewright.target.chips import named_chip
from fusewright.tools.analysis import registers
from fusewright.tools.analysis.kernels import flops
from fusewright.tools.cli.page.layout import lay_out
from tests.models.building import parsed
from tests.support.amd_code import resources
from tests.support.ptxas import assemble
from tests.tools import samples

HOSTILE = '</template></script><img src=x onerror="alert(1)">\x1b[31m[bold]\u202e../\'&amp;'
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


class Page(HTMLParser):
    def __init__(self, path="page.html"):
        super().__init__()
        self.source, self.tags, self.text = Path(path).read_text("utf-8"), [], ""
        self.feed(self.source)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def having(self, style):
        return [each for _, each in self.tags if style in each.get("class", "").split()]


def register_counts(printed):
    return re.findall(r"^  \d .* x \d+ +\S+ k?B +\S+ k +(\S+)", printed, re.M)


@pytest.fixture
def no_gpu(monkeypatch):
    def absent(*_):
        raise DeviceError("none")

    monkeypatch.setattr(registers, "find_gpu", absent)


def test_it_lists_the_model_and_each_kernel_with_its_nodes_work_and_reason(fusewright):
    status, printed, _ = fusewright("inspect layers.onnx --target cpu")
    assert status == 0 and "  x  float32[4, 32]" in printed and "MatMul x3, Tanh x3" in printed
    assert re.findall(r"nodes: +(.*)", printed)[1] == "c_node (MatMul), d_node (Tanh)"
    reasons = re.findall(r"stores: \w+ f32\[4, 32\], because (.*)", printed)
    assert reasons == ["its loop would run inside another"] * 2 + ["it is an output"]
    # (2 * 4 * 32 + 32 * 32) * 4 bytes, and 2 * 4 * 32 * 32 + 4 * 32 operations.
    assert len(re.findall(r"5.12 kB +8.32 k +unknown", printed)) == 3
    assert "3 launches of 1 kernel" in printed and "Registers are unknown" in printed


@pytest.fixture
def product():
    text = "(float16[512, 512] a, float16[512, 512] b) => (float16[] y) { y = MatMul(a, b) }"
    onnx.save(parsed(text), "product.onnx")
    return "inspect product.onnx --target sm_90 --html page.html"


def test_a_good_schedule_has_an_estimate_and_no_mark(fusewright, product):
    printed = fusewright(product)[1]
    assert "estimate, us  roofline, us" in printed and "No kernel is far" in printed
    assert not Page().having("cliff")


def test_a_bad_schedule_is_marked_in_text_json_and_page(fusewright, product, monkeypatch):
    monkeypatch.setattr(planner, "candidates", lambda *_: [Pointwise(512, 1, 32, 64)])
    monkeypatch.setattr(second_opinion, "rivals", lambda *_: [])
    printed = fusewright(product)[1]
    assert re.search(r"! [\d,.]+ +4.0\n", printed) and "1 launch, 100% of that" in printed
    assert re.search(r"cliff: +about [\d,]+ us for a roofline of 4.0, mostly for latency", printed)
    assert len(Page().having("cliff")) == 3  # its box, its dot and its row
    report = json.loads(fusewright(f"{product} --json")[1])
    (kernel,) = report["kernels"]
    assert kernel["estimate"]["is_cliff"] and kernel["flops"] == 2 * 512**3
    assert kernel["estimate"]["seconds"] == report["estimated_seconds"] > 1e-4


def test_a_cpu_s_kernels_have_no_estimate(fusewright):
    report = json.loads(fusewright("inspect layers.onnx --target cpu --json")[1])
    assert [each["estimate"] for each in report["kernels"]] == [None] * 3
    assert report["operators"]["MatMul"] == 3 and report["estimated_seconds"] is None


def test_a_wide_graph_shrinks_to_fit_its_pane(fusewright):
    inputs, outputs = (", ".join(f"float[{n + 1}] {v}{n}" for n in range(8)) for v in "xy")
    body = " ".join(f"y{n} = Relu(x{n})" for n in range(8))
    onnx.save(parsed(f"({inputs}) => ({outputs}) {{ {body} }}"), "wide.onnx")
    assert fusewright("inspect wide.onnx --target gfx942 --html page.html")[0] == 0
    page = Page()
    (graph,) = (each for _, each in page.tags if each.get("aria-label") == "The fused graph")
    assert int(graph["width"]) > 1500 and graph["viewbox"] == "0 0 {width} {height}".format(**graph)
    assert re.search(r"#graph svg {[^}]*max-width: 100%; height: auto", page.source)


def test_masked_attention_counts_only_what_the_mask_leaves():
    def counted(causal):
        inputs = ", ".join(f"float[1, 2, 256, 64] {name}" for name in "qkv")
        model = parsed(
            f"({inputs}) => (float[] y) {{ y = Attention<is_causal = {causal}>(q, k, v) }}"
        )
        model.opset_import[0].version = 23
        (group,) = passes.fused(OnnxModel(model).graph({}), named_chip("sm_90")).groups
        return flops(group.algorithm) / (4 * 2 * 256 * 256 * 64)

    assert 1 < counted(0) < 1.05 and 0.5 < counted(1) < 0.53


def test_unsupported_parts_are_listed_and_the_rest_is_still_shown(fusewright):
    body = "a = acme.Warp(x) c = Relu(a) y = acme.Warp(c) z = StringConcat(s, s)"
    model = parsed(f"(float[n] x, string[2] s) => (float[n] y, string[2] z) {{ {body} }}")
    onnx.save(samples.named(model), "odd.onnx")
    status, printed, error = fusewright("inspect odd.onnx --html page.html")
    assert (status, error) == (0, "") and "x  float32[n]" in printed and "Relu x1" in printed
    for words in ("acme.Warp: a_node, y_node", "StringConcat: z_node", "input 's': "):
        assert words in printed and words in Page().text
    assert fusewright("inspect odd.onnx --ir graph")[0] == 1


def test_an_unsupported_attribute_is_listed_too(fusewright):
    onnx.save(parsed("(float[2] x) => (float[2] y) { y = Relu<slope = 2>(x) }"), "odd.onnx")
    status, printed, _ = fusewright("inspect odd.onnx")
    assert status == 0 and re.search(r"Not supported.*\n.*slope", printed)


@pytest.mark.parametrize("chip", ["gfx942", "sm_80"])
def test_registers_of_an_absent_chip_come_from_its_code(fusewright, chip, no_gpu):
    kernel = fw.compile("layers.onnx", chip).kernels[0]
    if chip == "sm_80":
        count = assemble(kernel.assembly, chip).registers
    else:
        count = resources(kernel.binary).vgprs + resources(kernel.binary).agprs
    assert (
        register_counts(fusewright(f"inspect layers.onnx --target {chip}")[1]) == [str(count)] * 3
    )


def test_registers_are_unknown_without_a_driver_or_ptxas(fusewright, monkeypatch, no_gpu):
    monkeypatch.setattr(registers, "find_toolkit_program", lambda name: None)
    status, printed, _ = fusewright("inspect layers.onnx --target sm_80")
    assert status == 0 and register_counts(printed) == ["unknown"] * 3 and "or ptxas" in printed


def test_registers_are_asked_of_the_driver(fusewright, monkeypatch):
    stand_in = pytest.importorskip("tests.runtime.stand_in_driver")

    class Counting(stand_in.StandInDriver):
        @stand_in.entry
        def cuFuncGetAttribute(self, which, function):
            assert int(function) in self.functions
            return ({"NUM_REGS": 77, "LOCAL_SIZE_BYTES": 8}[which.name.split("ATTRIBUTE_")[1]],)

    monkeypatch.setattr(registers, "find_gpu", lambda name: CudaGpu(Counting()))
    assert fusewright("inspect layers.onnx --target sm_90")[1].count("77 + 8 B local") == 3


@pytest.mark.gpu
def test_a_real_gpu_gives_registers_and_times(fusewright):
    status, printed, _ = fusewright("inspect layers.onnx --target cuda --html page.html")
    assert status == 0 and "as the driver allocates them" in printed
    assert [8 <= int(each) <= 255 for each in register_counts(printed)] == [True] * 3
    assert "are measured on" in Page().text


@pytest.mark.parametrize(
    ("level", "start"),
    [
        ("graph", "%0: f32[4, 32] = input 'x'"),
        ("fused", "t"),
        ("schedule", "Reduction("),
        ("plan", "launch reduction_4x32_k32("),
        ("kernel", "kernel reduction_4x32_k32("),
        ("llvm", ""),
        ("assembly", "//"),
    ],
)
def test_the_ir_after_any_stage_is_all_that_is_printed(fusewright, level, start):
    status, printed, error = fusewright(f"inspect layers.onnx --target sm_80 --ir {level}")
    assert status == 0 and printed.startswith(start) and "Compiled" in error
    marks = {"fused": "# it is an output", "llvm": "ptx_kernel", "assembly": ".target sm_80"}
    assert marks.get(level, start) in printed and "Compiled" not in printed


def test_a_kernel_is_chosen_by_number_name_or_node(fusewright):
    def nests(which):
        return fusewright(f"inspect layers.onnx --target sm_80 --ir fused --kernel {which}")

    assert nests("1")[1] == nests("d_node")[1] != nests("2")[1] and nests("1")[1].count("\n") == 1
    assert nests("reduction_4x32_k32")[1].count("// ---- kernel") == 3
    assert nests("9")[0] == 1 and "no kernel has the number or name '9'" in nests("9")[2]


@pytest.mark.parametrize(("chip", "words"), [("cpu", "are measured on"), ("gfx942", "Nothing is")])
def test_the_page_has_the_graph_the_plot_and_the_code_and_loads_nothing(fusewright, chip, words):
    assert fusewright(f"inspect layers.onnx --target {chip} --html page.html")[0] == 0
    page = Page()
    for style in ("box", "dot"):
        assert sorted(each["data-kernel"] for each in page.having(style)) == ["0", "1", "2"]
    assert [each.get("data-from") for each in page.having("edge")] == [None, "0", "1", "2"]
    assert len(page.having("roof")) == 2 and words in page.text
    assert page.text.count(fw.compile("layers.onnx", chip).kernels[0].assembly.expandtabs()) == 1
    assert [each[k] for _, each in page.tags for k in ("src", "href") if k in each] == ["data:,"]
    (policy,) = (each["content"] for _, each in page.tags if "http-equiv" in each)
    for name in ("style", "script"):
        inline = re.search(f"<{name}>(.*?)</{name}>", page.source, re.S)[1]
        assert base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode() in policy
    assert policy.startswith("default-src 'none'")


def test_names_from_the_model_stay_text(fusewright, monkeypatch):
    model = samples.layers()
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = f"{HOSTILE}in"
    graph.output[0].name = graph.node[-1].output[0] = f"{HOSTILE}out"
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = graph.node[0].name = HOSTILE
    onnx.save(model, "<b>.onnx")
    before = set(Path().iterdir())
    status, printed, _ = fusewright("inspect '<b>.onnx' --target gfx942 --html page.html")
    assert status == 0 and set(Path().iterdir()) - before == {Path("page.html")}
    page = Page()
    assert f"{SHOWN} (MatMul)" in printed and f"{SHOWN}out" in page.text and "<b>.onnx" in page.text
    names = [name for name, _ in page.tags]
    assert "img" not in names and names.count("script") == 1
    for level in ("graph", "fused", "plan"):
        printed += fusewright(f"inspect '<b>.onnx' --target gfx942 --ir {level}")[1]
    for level in ("llvm", "assembly"):
        assert "onerror" not in fusewright(f"inspect '<b>.onnx' --target gfx942 --ir {level}")[1]
    samples.inject(monkeypatch, HOSTILE)
    printed += fusewright("verify '<b>.onnx' --target cpu")[1]
    assert f"nodes: {SHOWN} (MatMul)" in printed
    assert not set(printed + page.source) & {"\x1b", "\u202e"}


def test_every_stage_is_shown_for_an_absent_chip(fusewright):
    status, printed, _ = fusewright("inspect looping.onnx --target gfx942 --html page.html")
    assert status == 0 and re.search(r"run 3 times:\n.*\n +nodes: +g_node \(MatMul\)", printed)
    assert "where_node (NonZero)" in printed and "run 3 times" in Page().text
    assert "// ---- stage 2" in fusewright("inspect looping.onnx --target gfx942 --ir plan")[1]


def test_a_saved_program_is_inspected_for_its_own_chip_and_precision(fusewright):
    assert fusewright("compile layers.onnx --target gfx942 --precision f16 -o m.fw")[0] == 0
    status, printed, _ = fusewright("inspect m.fw")
    assert status == 0 and "for gfx942" in printed and "f16[4, 32]" in printed


def test_boxes_never_overlap_and_edges_span_one_row():
    random = np.random.default_rng(0)
    sources = {n: sorted({*random.integers(0, n, n % 4).tolist()}) if n else [] for n in range(60)}
    spots = lay_out(sources, dict.fromkeys(sources, 100))
    for spot in spots:
        assert all(each.row == spot.row - 1 for each in spot.above)
        assert not spot.width or [each.vertex for each in spot.above] == sources[spot.vertex]
        beside = (each for each in spots if each.row == spot.row and each is not spot)
        assert all(abs(each.x - spot.x) > (each.width + spot.width) / 2 for each in beside)
