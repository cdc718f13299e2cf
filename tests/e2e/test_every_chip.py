"""Real workloads compile for each GPU with no spills, and small ones like them are right.

One chip takes two minutes: `pytest -m slow tests/e2e/test_every_chip.py -k gfx1030`.
"""

import functools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fusewright as fw
from fusewright import passes
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.llm.graphs import StepJob
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.e2e import test_example_results as examples
from tests.e2e.test_example_code import EXAMPLES, assembly  # noqa: F401
from tests.llm import test_gpu_steps as steps
from tests.llm.conftest import checkpoint  # noqa: F401
from tests.models import real_models, workloads
from tests.models.building import ModelBuilder
from tests.models.quantized_models import quantize
from tests.support import amd_code, oracle, ptxas
from tests.support.planning_only import weightless

# The other chips have tests of their own for each of these.
CHIPS = [
    *("sm_75", "sm_120"),
    *("gfx90a", "gfx1030", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200"),
]
each_chip = pytest.mark.parametrize("name", CHIPS)
pytestmark = pytest.mark.slow


def spilled(text, name):
    """Bytes for each thread."""
    if name.startswith("sm_"):
        return ptxas.assemble(text, name).spills
    return amd_code.resources(text).scratch


def assert_no_spills(codes, name):
    texts = {code.assembly: code.name for code in codes}
    assert [(kernel, n) for text, kernel in texts.items() if (n := spilled(text, name))] == []


def codes_of(graph, name):
    chip = named_chip(name)
    return generate([launch.kernel for launch in passes.plan(graph, chip).launches], chip)


@pytest.mark.parametrize("tokens", [1, 64])
@each_chip
def test_the_expert_layer_does_not_spill(name, tokens):
    assert_no_spills(codes_of(weightless(workloads.moe, "qmoe", tokens=tokens), name), name)


@functools.cache
def gpt_oss_20b():
    return steps.at_real_widths("GPT_OSS", num_hidden_layers=2)


@pytest.mark.parametrize("sequences", [1, 8])
@pytest.mark.parametrize("name", CHIPS[:2])  # `test_gpu_steps` has AMD's
def test_the_decode_step_does_not_spill(name, sequences):
    assert_no_spills(gpt_oss_20b()(name, StepJob("decode", sequences)).code.values(), name)


@pytest.fixture(scope="module", params=["f16", "int8"])
def resnet50(request, tmp_path_factory):
    path = real_models.resnet50_random()
    if request.param == "f16":
        return passes.narrower("f16")(OnnxModel(path).graph({}))
    quantized = tmp_path_factory.mktemp("resnet") / "int8.onnx"
    return OnnxModel(quantize(path, quantized, real_models.image_feeds())).graph({})


@each_chip
def test_resnet50_does_not_spill(resnet50, name):
    assert_no_spills(codes_of(resnet50, name), name)


@pytest.mark.parametrize("example", EXAMPLES)
@each_chip
def test_an_example_does_not_spill(assembly, name, example):  # noqa: F811
    assert spilled(assembly(example, name), name) == 0


def assert_right(model, feeds, name):
    got = fw.compile(model, name, simulate=True).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


@pytest.mark.parametrize("tokens", [1, 40])
@each_chip
def test_the_expert_layer_is_right(name, tokens):
    assert_right(*workloads.moe("qmoe", tokens=tokens, experts=8, hidden=352, inner=96), name)


@pytest.mark.parametrize("name", CHIPS[:2])
def test_the_decode_step_is_right(checkpoint, name):  # noqa: F811
    steps.test_the_steps_are_right_in_the_simulator(checkpoint, name)


def small_resnet(dtype):
    """ResNet-50's stem, a bottleneck and its head."""
    b = ModelBuilder(dtype)

    def conv(x, given, made, size, stride=1):
        filters = b.normal(made, given, size, size, scale=(given * size**2) ** -0.5)
        window = {"pads": [size // 2] * 4, "strides": [stride] * 2}
        return b.op("Conv", x, filters, b.normal(made, scale=0.1), **window)

    x = b.op("Relu", conv(b.input("x", 1, 3, 40, 40), 3, 64, 7, 2))
    x = b.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    y = b.op("Relu", conv(b.op("Relu", conv(x, 64, 32, 1)), 32, 32, 3))
    x = b.op("Relu", b.op("Add", x, conv(y, 32, 64, 1)))
    pooled = b.op("Flatten", b.op("GlobalAveragePool", x))
    return b.finish(b.op("Gemm", pooled, b.normal(40, 64, scale=0.125), transB=1), 1, 40)


@each_chip
def test_a_resnet_is_right_in_f16(name):
    assert_right(*small_resnet(np.float16), name)


@each_chip
def test_a_resnet_is_within_one_step_in_int8(name, tmp_path):
    model, feeds = small_resnet(np.float32)
    model = onnx.load(quantize(model, tmp_path / "int8.onnx", feeds))
    last = [node for node in model.graph.node if node.op_type == "DequantizeLinear"][-1]
    scale = next(x for x in model.graph.initializer if x.name == last.input[1])
    (got,) = fw.compile(model, name, simulate=True).run(feeds).values()
    (wanted,) = oracle.expected(model, feeds).values()
    assert abs(got - wanted).max() < 1.5 * numpy_helper.to_array(scale)


RUNS = {
    "vector_add": lambda where: examples.test_vector_add(where, 2056, np.float16),
    "transpose": lambda where: examples.test_transpose(where, (68, 40)),
    "softmax": lambda where: examples.test_softmax(where, 2200, np.float16),
    "rmsnorm_int8": examples.test_rmsnorm_int8,
    "gemm": examples.test_gemm,
    "persistent_gemm": examples.test_persistent_gemm,
    "gemm_w4a8": examples.test_gemm_w4a8,
    "grouped_gemm": examples.test_grouped_gemm,
    "flash_attention": examples.test_causal_attention_with_grouped_heads,
}


@pytest.mark.parametrize("example", EXAMPLES)
@each_chip
def test_an_example_is_right(name, example):
    RUNS[example]({"target": name, "simulate": True})


@pytest.mark.gpu
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_for_turing_is_right_on_a_gpu(example):
    RUNS[example]({"target": "sm_75"})
