"""Kernels as ONNX operators, inside compiled programs."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import fusewright as fw
from fusewright import lang as fl
from fusewright.errors import InputError, KernelError, ModelError
from fusewright.frontend.onnx.call import OPERATORS

DOMAIN = "com.example"
RANDOM = np.random.default_rng(0)
X, BIAS = RANDOM.standard_normal((6, 64), np.float32), RANDOM.standard_normal(64, np.float32)


@fl.kernel
def mirror(
    out: fl.Tensor, x: fl.DynamicTensor, alpha: fl.Float32, bias: fl.Tensor, counts: fl.Tensor
):
    """Reverses each row through shared memory, and counts its positive elements."""
    row, t = fl.block(), fl.thread()
    staged, count = fl.shared_tensor(x.dtype, 64), fl.shared_tensor(fl.int32, 1)
    staged[t] = x[row, t]
    if t == 0:
        count[0] = 0
    out[row, t] = staged[63 - t] * alpha + bias[t]
    if x[row, t] > 0:
        fl.atomic_add(count, 0, 1)
    if t == 0:
        counts[row] = count[0] + x.shape[0]


def mirrored(x, bias, *, alpha=1.0):
    out, counts = fl.Placeholder(x.shape, x.dtype), fl.Placeholder(x.shape[:1], fl.int32)
    mirror[x.shape[0], 64](out, x, alpha, bias, counts)
    return out, counts


@pytest.fixture(autouse=True)
def registered():
    fl.onnx_operator(DOMAIN, "Mirror")(mirrored)
    yield
    del OPERATORS[DOMAIN, "Mirror"]


def node(kind, inputs, outputs, **attributes):
    domain = DOMAIN if kind == "Mirror" else ""
    return helper.make_node(kind, inputs.split(), outputs.split(), domain=domain, **attributes)


def model(nodes, outputs="y", **weights):
    graph = helper.make_graph(
        nodes,
        "custom",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 64])],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(array, name) for name, array in {"bias": BIAS, **weights}.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets)


SANDWICH = [
    node("Neg", "x", "a"),
    node("Tanh", "a", "b"),
    node("Mirror", "b bias", "c counts", alpha=0.5),
    node("Relu", "c", "d"),
    node("Add", "d x", "y"),
]


@pytest.mark.parametrize("precision", [None, "f16"])
def test_it_is_one_launch_between_fused_neighbours(precision, target):
    sandwich = model(SANDWICH, "y counts")
    program = fw.compile(sandwich, shapes={"x": X.shape}, precision=precision, **target)
    outputs = program.run({"x": X})
    want = np.maximum(np.tanh(-X)[:, ::-1] * 0.5 + BIAS, 0) + X
    np.testing.assert_allclose(outputs["y"], want, atol=1e-2 if precision else 1e-5)
    assert outputs["counts"].tolist() == ((X < 0).sum(1) + 6).tolist()
    assert [kernel.name == "mirror" for kernel in program.kernels] == [False, True, False]


def test_it_follows_the_shapes_and_may_leave_outputs_unused(target):
    twice = [node("Mirror", "x bias", "a"), node("Mirror", "a bias", "y unused")]
    program = fw.compile(model(twice), **target)
    for x in (X, X[:2]):
        np.testing.assert_allclose(program.run({"x": x})["y"], x + BIAS[::-1] + BIAS, atol=1e-5)


def test_it_is_safe_between_products_that_start_early(target):
    weights = RANDOM.standard_normal((64, 64), np.float32) / 8
    nodes = [node("MatMul", "x w", "a"), node("Mirror", "a bias", "b"), node("MatMul", "b w", "y")]
    program = fw.compile(model(nodes, w=weights), shapes={"x": (1, 64)}, **target)
    want = ((X[:1] @ weights)[:, ::-1] + BIAS) @ weights
    np.testing.assert_allclose(program.run({"x": X[:1]})["y"], want, atol=1e-4)


def test_it_waits_for_the_launch_before_it_touches_memory():
    program = fw.compile(model(SANDWICH), target="sm_90", shapes={"x": X.shape})
    text = program.kernels[1].assembly
    assert text.index("griddepcontrol.wait") < text.index("ld.global")


def test_constants_alone_are_not_folded_through_it():
    nodes = [node("Mirror", "w bias", "a"), node("Add", "a x", "y")]
    program = fw.compile(model(nodes, w=X[:1]), target="cpu")
    np.testing.assert_allclose(program.run({"x": X})["y"], X[:1, ::-1] + BIAS + X, atol=1e-6)


def launches_nothing(x, bias):
    return fl.Placeholder(x.shape, x.dtype)


def writes_its_input(x, bias):
    counts = fl.Placeholder(x.shape[:1], fl.int32)
    mirror[6, 64](x, x, 1, bias, counts)
    return counts


def returns_a_stranger(x, bias):
    mirrored(x, bias)
    return fl.Placeholder(x.shape, x.dtype)


def strays(x, bias):
    out, counts = fl.Placeholder(x.shape, x.dtype), fl.Placeholder((1,), fl.int32)
    mirror[6, 64](out, x, 1, bias, counts)
    return out


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (launches_nothing, KernelError, "exactly one kernel"),
        (writes_its_input, KernelError, "writes to `out`, which is an input"),
        (returns_a_stranger, KernelError, "new placeholders"),
        (lambda x: x, ModelError, "do not fit: too many"),
        (strays, InputError, "out of range"),
    ],
)
def test_a_bad_operator_is_explained(function, error, message):
    fl.onnx_operator(DOMAIN, "Mirror")(function)
    with pytest.raises(error, match=message):
        fw.compile(model([node("Mirror", "x bias", "y")]), target="cpu").run({"x": X})


def test_an_unknown_attribute_is_not_ignored():
    with pytest.raises(ModelError, match="beta"):
        fw.compile(model([node("Mirror", "x bias", "y", beta=1)]), target="cpu").run({"x": X})


def test_a_built_in_operator_is_not_replaced():
    with pytest.raises(InputError, match="built in"):
        fl.onnx_operator("ai.onnx", "Add")
