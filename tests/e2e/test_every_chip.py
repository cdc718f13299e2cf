"""Real workloads compile for each GPU with no spills, and small ones like them are right.

One chip takes about a minute: `pytest -m slow tests/e2e/test_every_chip.py -k gfx1030`.
"""

import functools

import pytest

from fusewright import passes
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.llm.graphs import StepJob
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.e2e.test_example_code import EXAMPLES, assembly  # noqa: F401
from tests.llm.test_gpu_steps import at_real_widths
from tests.models import quantized_models, real_models, workloads
from tests.support import amd_code, ptxas
from tests.support.planning_only import weightless

CHIPS = [
    *("sm_75", "sm_120"),
    *("gfx90a", "gfx1030", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200"),
]
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", CHIPS)]


def spilled(text, name):
    """Bytes for each thread."""
    if name.startswith("sm_"):
        return ptxas.assemble(text, name).spills
    return amd_code.resources(text).scratch


def assert_no_spills(codes, name):
    texts = {code.assembly: code.name for code in codes}
    assert not [(kernel, n) for text, kernel in texts.items() if (n := spilled(text, name))]


def codes_of(graph, name):
    chip = named_chip(name)
    return generate([launch.kernel for launch in passes.plan(graph, chip).launches], chip)


@pytest.mark.parametrize("tokens", [1, 64])
def test_the_expert_layer(name, tokens):
    assert_no_spills(codes_of(weightless(workloads.moe, "qmoe", tokens=tokens), name), name)


@functools.cache
def gpt_oss_20b():
    return at_real_widths("GPT_OSS", num_hidden_layers=2)


@pytest.mark.parametrize("sequences", [1, 8])
def test_the_decode_step(name, sequences):
    assert_no_spills(gpt_oss_20b()(name, StepJob("decode", sequences)).code.values(), name)


@functools.cache
def resnet50(kind):
    path = real_models.resnet50_random()
    if kind == "f16":
        return passes.narrower("f16")(OnnxModel(path).graph({}))
    return OnnxModel(quantized_models.quantized("resnet50")[0]).graph({})


@pytest.mark.parametrize("kind", ["f16", "int8"])
def test_resnet50(name, kind):
    assert_no_spills(codes_of(resnet50(kind), name), name)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example(assembly, name, example):  # noqa: F811
    assert not spilled(assembly(example, name), name)
