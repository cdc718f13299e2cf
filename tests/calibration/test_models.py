"""Models as people save them: old opsets, external data, functions, branches and loops."""

import numpy as np
import onnx
import pytest
from onnx import parser

import fusewright as fw
from fusewright.calibration.opsets import with_opset
from fusewright.calibration.reading import read_model
from fusewright.errors import UnsupportedError
from tests.calibration import qdq
from tests.calibration.qdq import normal, quantized
from tests.models.building import parsed

ROWS = {"x": normal(32, 8)}


def test_the_callers_model_is_left_alone_and_its_descriptions_are_kept():
    model = qdq.dense(opset=11, ir_version=6)
    model.metadata_props.add(key="names", value="cat, dog")
    model.doc_string = "A classifier."
    before = model.SerializeToString()
    made = quantized(model, [ROWS])
    assert model.SerializeToString() == before
    assert (made.metadata_props, made.doc_string) == (model.metadata_props, model.doc_string)


def test_a_path_with_external_data_gives_the_same_model(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(qdq.dense(), path, save_as_external_data=True, size_threshold=0)
    given = path, qdq.dense(), qdq.dense().SerializeToString()
    first, *others = (qdq.constants(quantized(each, [ROWS])) for each in given)
    np.testing.assert_equal(others, [first, first])


@pytest.mark.parametrize(("dtype", "opset"), [("int8", 13), ("fp8", 21)])
def test_an_old_opset_is_raised_and_keeps_its_meaning(dtype, opset):
    model = parsed(
        """(float[n,4,2,2] x) => (float[n,4,4,4] y) {
            a = Conv(x, w)
            b = Upsample<mode="linear">(a, twice)
            c = Clip<min=-1.0, max=2.0>(b)
            size = Shape(c)  d = Reshape(c, size)
            rows = Softmax<axis=3>(d)  planes = Softmax<axis=2>(d)
            y = Add(rows, planes)
        }""",
        opset=9,
        ir_version=4,
        w=normal(4, 4, 1, 1),
        twice=np.float32([1, 1, 2, 2]),
    )
    made = quantized(model, [feeds := {"x": normal(2, 4, 2, 2)}], dtype)
    assert [each.version for each in made.opset_import] == [opset]
    assert qdq.operators(made)["Flatten"] == 1  # only that of the planes
    assert qdq.loss(made, model, feeds) < 0.05


@pytest.mark.parametrize(
    "node", ["Resize(x, $[1.0,1.0,0.6,0.5])", "Resize(x, $[1.0,1.0,1.4,3.0])", "Hardmax<axis=2>(x)"]
)
def test_what_onnxs_converter_would_change_is_mended(node):
    model = parsed(f"(float[2,3,6,6] x) => (float[2,3,h,w] y) {{ y = {node} }}", opset=10)
    converted, feeds = with_opset(read_model(model), 13).whole(), {"x": normal(2, 3, 6, 6)}
    assert qdq.loss(converted, model, feeds) == 0


@pytest.mark.parametrize(
    ("opset", "node"),
    [(10, "Resize(x, $[1.0,1.0,0.5,2.0])"), (18, "GroupNormalization<num_groups=1>(x, g, g)")],
)
def test_what_cannot_be_converted_is_refused(opset, node):
    text = f"(float[2,3,6,6] x) => (float[2,3,h,w] y) {{ [old] y = {node} }}"
    with pytest.raises(UnsupportedError, match=r"export it with opset 21 or later \('old'"):
        fw.quantize(parsed(text, opset=opset, g=normal(1)), [], "fp8", target="cpu")


def test_an_operator_that_onnxruntime_writes_in_an_old_opset_is_kept():
    text = "(float[n,8] x) => (float[n,4] y) { h = LayerNormalization(x, g) y = MatMul(h, w) }"
    model = parsed(text, opset=11, g=normal(8), w=normal(8, 4))
    assert qdq.loss(fw.quantize(model, [ROWS], target="cpu"), model, ROWS) < 0.02


def test_each_call_of_a_function_has_its_own_range():
    text = "(float[n,8] x) => (float[n,8] y) { h = own.Layer(x, w) y = own.Layer(h, w) }"
    model = parsed(text, w=normal(8, 8))
    body = '<domain: "own", opset_import: ["": 21]> Layer (a, b) => (c) { c = MatMul(a, b) }'
    model.functions.append(parser.parse_function(body))
    model.opset_import.add(domain="own", version=1)
    made = quantized(model, [ROWS])
    assert len(set(qdq.scalings(made).values())) == 2
    assert qdq.loss(made, model, ROWS) < 0.02


BRANCHES = """(float[n,8] x, bool up) => (float[n,4] y) {
    y = If(up) <
        then_branch = one () => (float[n,4] r) { h = Mul(x, $100.0) [large] r = MatMul(h, w) },
        else_branch = other () => (float[n,4] r) { h = Mul(x, $0.01) [small] r = MatMul(h, w) }
    > }"""


def test_each_branch_has_its_own_range_though_their_names_are_alike():
    model = parsed(BRANCHES, w=normal(8, 4))
    samples = [{**ROWS, "up": np.array(each)} for each in (True, False)]
    made = quantized(model, samples)
    assert all(0 < qdq.loss(made, model, feeds) < 0.02 for feeds in samples)


def test_a_branch_that_no_sample_takes_stays_in_float():
    model = parsed(BRANCHES, w=normal(8, 4))
    with pytest.warns(UserWarning, match="no sample gets there: 'small'"):
        made = quantized(model, [{**ROWS, "up": np.array(True)}])
    assert qdq.loss(made, model, {**ROWS, "up": np.array(False)}) == 0


@pytest.mark.parametrize(
    "loop",
    [
        """y = Loop(trips, , x) <body = step (int64 i, bool go, float[4,8] h)
            => (bool on, float[4,8] next) { on = Identity(go) next = MatMul(h, w) }>""",
        """y, all = Scan(x, $[0.0,0.0,0.0]) <num_scan_inputs=1, scan_output_axes=[0],
            body = step (float[4,8] h, float e) => (float[4,8] next, float same)
            { next = MatMul(h, w) same = Identity(e) }>""",
    ],
    ids=["loop", "scan"],
)
def test_a_range_holds_every_trip_of_a_loop(loop):
    model = parsed(f"(float[4,8] x, int64 trips) => (float[4,8] y) {{ {loop} }}", w=normal(8, 8))
    feeds = {"x": normal(4, 8), "trips": np.array(3)}
    assert 0 < qdq.loss(quantized(model, [feeds]), model, feeds) < 0.08
