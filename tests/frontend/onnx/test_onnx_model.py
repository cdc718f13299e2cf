"""Reading, specialising and folding; and what a user is told about a bad model."""

import copy

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from fusewright.core.dtypes import DType
from fusewright.errors import FusewrightError, InputError, ModelError, UnsupportedError
from fusewright.frontend.inputs import InputSpec, NeedsValues
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.frontend.onnx.operators import OPERATORS
from fusewright.graph.nodes import Constant, Input, Read, in_order
from fusewright.graph.reference import evaluate
from tests.models import workloads
from tests.support import oracle
from tests.support.onnx_runner import import_graph, one_node, run

X = np.ones((2, 3), np.float32)


def parse(text, opset=21, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in weights.items())
    return model


def constants(graph):
    return [node.value for node in in_order(graph.outputs.values()) if isinstance(node, Constant)]


SCALED = "g (float[n,?,3] x, float[3] w) => (float[] y) { y = Mul(x, w) }"


def test_inputs_with_initializers_are_constants_unless_they_are_given():
    model = OnnxModel(parse(SCALED, w=X[0]))
    assert model.inputs == (
        InputSpec("x", DType.F32, ("n", None, 3)),
        InputSpec("w", DType.F32, (3,), optional=True),
    )
    assert model.output_names == ("y",)
    assert [each.name for each in model.graph({"x": (1, 2, 3)}).inputs] == ["x"]
    assert [each.name for each in model.graph({"x": (1, 2, 3), "w": (3,)}).inputs] == ["x", "w"]


def test_graphs_share_weights_and_leave_the_proto_alone():
    proto = parse(SCALED, w=X[0])
    before = copy.deepcopy(proto)
    model = OnnxModel(proto)
    (first,), (second,) = (constants(model.graph({"x": (n, 2, 3)})) for n in (1, 5))
    assert first is second
    assert proto == before


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, "'x' is .* so its shape must be given"),
        ({"xx": (1, 2, 3)}, "no input 'xx'; the nearest is 'x'"),
        ({"x": (2, 3)}, r"must have shape \[n, \?, 3\], not \[2, 3\]"),
        ({"x": (1, 2, 4)}, r"not \[1, 2, 4\]"),
        ({"x": (-1, 2, 3)}, "is not a shape"),
    ],
)
def test_wrong_input_shapes(shapes, message):
    with pytest.raises(InputError, match=message):
        OnnxModel(parse(SCALED, w=X[0])).graph(shapes)


def test_shape_arithmetic_folds_away():
    text = """g (float[a,b,c] x) => (float[] y) {
        shape = Shape(x)
        head = Slice(shape, zero, one)
        rest = Neg(one)
        target = Concat<axis=0>(head, rest)
        ["flatten"] y = Reshape(x, target)
    }"""
    model = OnnxModel(parse(text, zero=np.array([0]), one=np.array([1])))
    source, result = in_order(model.graph({"x": (2, 3, 4)}).outputs.values())
    assert (type(source), type(result)) == (Input, Read)
    assert (result.shape, result.origin) == ((2, 12), "flatten")


def test_folding_rounds_each_step_to_its_type():
    text = "g () => (float16 y) { sum = Add(big, one)  y = Sub(sum, big) }"
    graph = OnnxModel(parse(text, big=np.float16(2048), one=np.float16(1))).graph({})
    assert graph.outputs["y"].value == 0


@pytest.mark.parametrize(
    "case",
    [
        one_node("DequantizeLinear", np.ones((4, 32), ml_dtypes.int4), np.float32(2), fed=0),
        one_node("DequantizeLinear", np.ones((4, 32), np.int8), np.float32(2), fed=0),
        one_node("Transpose", np.ones((64, 32), np.float32), fed=0),
        one_node("Expand", X, [20, 2, 3], fed=0),
    ],
)
def test_weights_are_never_expanded_or_copied(case):
    graph = import_graph(*case)
    assert not isinstance(graph.outputs["y0"], Constant)
    assert max(v.nbytes for v in constants(graph)) == len(case[0].graph.initializer[0].raw_data)


def test_an_input_that_is_a_shape_is_asked_for():
    model = OnnxModel(one_node("Reshape", X, [3, 2], fed=2)[0])
    with pytest.raises(NeedsValues, match="'x1'") as need:
        model.graph({})
    assert need.value.names == ("x1",)
    graph = model.graph({}, {"x1": np.array([6, 1])})
    assert (graph.outputs["y0"].shape, len(graph.inputs)) == ((6, 1), 1)


def test_a_deep_graph_out_of_order():
    steps = [f"t{n + 1} = Neg(t{n})" for n in reversed(range(3001))]
    model = parse(f"g (float[2,3] t0) => (float[] t3001) {{ {' '.join(steps)} }}")
    np.testing.assert_array_equal(run(model, {"t0": X})["t3001"], -X)


def test_one_error_lists_every_unsupported_operator():
    text = """g (float[2] x) => (float[] y) {
        ["first"] a = Foo(x)  ["second"] b = Foo(a)  c = Relu(b)  y = other.Bar(c)
    }"""
    with pytest.raises(UnsupportedError) as error:
        OnnxModel(parse(text))
    assert str(error.value).splitlines()[1:] == ["  Foo: 'first', 'second'", "  other.Bar: 'Bar y'"]


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (one_node("Relu", X, slope=2.0), UnsupportedError, "attribute 'slope' is not supported"),
        (one_node("Relu", X, X), UnsupportedError, r"input 1 \('x1'\)"),
        (one_node("Relu", X, outputs=2), UnsupportedError, r"output 1 \('y1'\)"),
        (one_node("ReduceSum", X, axes=[0]), UnsupportedError, "attribute 'axes'"),
        (one_node("Gelu", X, approximate="fast"), UnsupportedError, "approximate='fast'"),
        (one_node("Cast", X, to=14), UnsupportedError, "complex64"),
        (one_node("Neg", np.ones(2, ml_dtypes.int4), fed=0), UnsupportedError, "inputs of i4"),
        (one_node("Add", X), ModelError, "input 1 is missing"),
        (one_node("Add", X, X.T), ModelError, r"\[2, 3\] and \[3, 2\] do not broadcast"),
        (one_node("Add", X, 1), ModelError, "one type, not f32 and i64"),
        (one_node("Exp", [1]), ModelError, "exp is not defined for i64"),
        (one_node("MatMul", X, X), ModelError, "cannot multiply"),
        (one_node("Reshape", X, [4, -1]), ModelError, r"cannot reshape \[2, 3\] to \[4, -1\]"),
        (one_node("Gather", X, 2), ModelError, "index 2 is out of range"),
        (one_node("Softmax", X, axis=2), ModelError, "axis 2 is out of range"),
        (one_node("Softmax", X, axis=1.0), ModelError, "'axis' has the wrong type"),
        (one_node("Concat", X), ModelError, "'axis' is missing"),
    ],
)
def test_errors_name_the_node_and_the_cause(case, error, message):
    with pytest.raises(error, match=rf"node 'the node' \(\w+\): .*{message}"):
        import_graph(*case)


def test_no_operator_lets_a_python_exception_out():
    rng = np.random.default_rng(0)
    pool = [X, X > 0, X[:0], X[None, None], np.float32(np.nan), np.array([0, -1]), np.int64(3)]
    pool += [np.ones((2, 3, 4), np.uint8), np.array([2], np.uint64)]
    refused = 0
    for domain, op in sorted(OPERATORS):
        for count in (0, 1, 1, 2, 2, 2, 3, 3, 5):
            inputs = [pool[place] for place in rng.integers(len(pool), size=count)]
            try:
                run(*one_node(op, *inputs, fed=int(rng.integers(2)), domain=domain))
            except FusewrightError:
                refused += 1
    assert refused > len(OPERATORS)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a = Relu(y)  y = Relu(a)", 21, "has a cycle"),
        ("y = Relu(z)", 21, "reads 'z', which nothing defines"),
        ("z = Relu(x)", 21, "nothing defines the output 'y'"),
        ("y = Relu(x)  y = Neg(x)", 21, "defines 'y' a second time"),
        ("y = IsNaN(x)", 21, "declared as f32, but is bool"),
        ("y = Relu(x)", 99, "opset 99 of ONNX is too new"),
        ("y = Add(x, x)", 6, "Add before opset 7"),
    ],
)
def test_broken_graphs(body, opset, message):
    with pytest.raises(FusewrightError, match=message):
        OnnxModel(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}", opset)).graph({})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", r"\(0 bytes\) is not an ONNX model"),
        (one_node("Add", X, X)[0].SerializeToString()[:50], r"\(50 bytes\) .* cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_bad_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        OnnxModel(tmp_path / "model.onnx")


@pytest.fixture
def external(tmp_path):
    """The path of a model with a `weights.bin` beside it, and its feeds."""
    folder = tmp_path / "blobs"
    folder.mkdir()
    model, feeds = workloads.matvec(64, 64)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx", feeds


def test_external_data_is_read_even_through_a_cache_of_links(external, tmp_path):
    path, feeds = external
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(path.with_name(name))
    graph = OnnxModel(snapshot / "model.onnx").graph({})
    (weights,) = constants(graph)
    assert weights.tobytes() == path.with_name("weights.bin").read_bytes()
    assert oracle.mismatch(evaluate(graph, feeds), oracle.expected(path, feeds)) is None


def test_bad_external_data(external, tmp_path):
    path, _ = external
    data, proto = path.with_name("weights.bin"), onnx.load(path, load_external_data=False)
    with pytest.raises(ModelError, match="pass the model's path"):
        OnnxModel(proto)
    data.write_bytes(b"1234")
    with pytest.raises(ModelError, match=r"'weights\.bin' is cut short: it has 4 bytes"):
        OnnxModel(path)
    data.rename(tmp_path / "weights.bin")
    with pytest.raises(ModelError, match=r"weights\.bin is missing"):
        OnnxModel(path)
    proto.graph.initializer[0].external_data[0].value = "../weights.bin"
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        OnnxModel(path)
