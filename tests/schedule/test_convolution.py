import numpy as np
import pytest

import fusewright as fw
from fusewright.fusion.buffer import Role
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.session.program import executable_of
from tests.models.building import ModelBuilder
from tests.support import oracle
from tests.support.graph_runner import configs
from tests.support.onnx_runner import import_graph

CASES = {
    "1-D": ((2, 12, 50), (24, 12, 5), {"pads": [2, 1], "strides": [2]}),
    "2-D": ((2, 8, 9, 11), (24, 8, 3, 3), {"pads": [1, 1, 1, 1]}),
    "pointwise": ((2, 32, 8, 8), (40, 32, 1, 1), {}),
    "dilated": ((1, 8, 14, 14), (20, 8, 3, 2), {"dilations": [2, 3], "strides": [1, 2]}),
    "grouped": ((1, 12, 8, 8), (60, 4, 3, 3), {"group": 3, "auto_pad": "SAME_UPPER"}),
    "3-D": ((1, 4, 5, 6, 7), (18, 4, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
    "depthwise": ((2, 24, 9, 9), (24, 1, 5, 5), {"group": 24, "pads": [2, 2, 2, 2]}),
}


def convolution(name, dtype):
    image, filters, attributes = CASES[name]
    b = ModelBuilder(dtype, 0)
    result = b.op(
        "Conv", b.input("x", *image), b.normal(*filters), b.normal(filters[0]), **attributes
    )
    return b.finish(b.op("Relu", result), *[None] * len(image))


@pytest.mark.each_once
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("name", CASES)
def test_a_convolution_is_one_kernel_with_no_buffer_of_patches(name, dtype, target):
    model, feeds = convolution(name, dtype)
    program = fw.compile(model, **target)
    assert oracle.mismatch(program.run(feeds), oracle.expected(model, feeds)) is None
    *copies, launch = executable_of(program).plan.launches
    stored = [buffer for buffer in launch.arguments if buffer.role is Role.TEMPORARY]
    # For the CPU, these are large enough for a copy of the image with its channels last.
    assert len(copies) == len(stored) == (target["target"] == "cpu" and name == "2-D")
    assert all((each.name, each.size) == ("x.repacked", feeds["x"].size) for each in stored)


@pytest.mark.parametrize("name", CASES)
def test_all_but_depthwise_are_matrix_products(name):
    (config,) = configs(import_graph(*convolution(name, np.float16)))
    assert isinstance(config, TiledMatmul) == (name != "depthwise")


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(128), np.uint8(5)])
def test_padding_and_zero_points_keep_a_quantised_one_on_matrix_instructions(zero, target):
    b = ModelBuilder(np.float32, 0)
    codes = b.op("QuantizeLinear", b.input("x", 1, 8, 7, 7), 0.0625, np.asarray(zero))
    filters = b.rng.integers(-128, 128, (24, 8, 3, 3), np.int8)
    x = b.op("DequantizeLinear", codes, 0.0625, np.asarray(zero))
    w = b.op("DequantizeLinear", filters, b.normal(24), axis=0)
    model, feeds = b.finish(b.op("Conv", x, w, pads=[1, 1, 1, 1]), 1, 24, 7, 7)
    got = fw.compile(model, **target).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None
    (config,) = configs(import_graph(model, feeds))
    assert config.product.atom.warp.operand.bits == 8
