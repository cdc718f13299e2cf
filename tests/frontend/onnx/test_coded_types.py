"""Types that chips lack, as inputs, outputs and weights; and GGUF's blocks."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph.nodes import in_order
from fusewright.ops import gguf
from tests.support.onnx_runner import import_graph, one_node, run

CODES = {helper.tensor_dtype_to_np_dtype(code): code for code in helper.get_all_tensor_dtypes()}
NARROW = [each for each in DType if (each.is_coded or each.is_fnuz) and each.numpy in CODES]
SMALL_FLOATS = [each for each in NARROW if each.code_bits < 8 and "float" in each.value]
E8M0 = ml_dtypes.float8_e8m0fnu


def every(dtype):
    return np.arange(2**dtype.code_bits, dtype=np.uint8).view(dtype.numpy)


def together(cases):
    """One model of many, which compiles faster. Its outputs are numbered as the cases are."""
    graph, feeds = helper.make_graph([], "all", [], []), {}
    for number, (model, given) in enumerate(cases):
        graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"{number}"))
        feeds |= {f"{number}{name}": value for name, value in given.items()}
    return helper.make_model(graph, opset_imports=model.opset_import), feeds


def check(pairs, target):
    """Pairs of a case and its result, which must have the same bits, NaN aside."""
    model, feeds = together([case for case, _ in pairs])
    got = fw.compile(model, **target).run(feeds)
    for number, (_, want) in enumerate(pairs):
        value = got[f"{number}y0"]
        np.testing.assert_array_equal(value.astype("f8"), want.astype("f8"), strict=True)
        known = ~np.isnan(want.astype("f8"))
        assert (value.dtype, value[known].tobytes()) == (want.dtype, want[known].tobytes())


def cast(x, dtype, **attributes):
    return one_node("Cast", x, to=CODES[np.dtype(dtype)], opset=25, **attributes)


def test_every_code_is_read_from_an_input_and_from_a_weight(target):
    pairs = [(cast(every(each), "f4"), every(each).astype("f4")) for each in NARROW]
    for each in NARROW:  # too many to fold, in rows that do not begin on bytes
        x = np.resize(every(each), (37, 7))
        pairs.append((cast(x, "f4", fed=0), x.astype("f4")))
    check(pairs, target)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_weight_may_list_its_values(dtype):
    x = np.resize(every(dtype), (3, 35))
    model, _ = one_node("Identity", x, fed=0, opset=25)
    listed = model.graph.initializer[0]
    stored = x.tobytes() if dtype.code_bits == 6 else listed.raw_data
    listed.ClearField("raw_data")
    listed.int32_data.extend(stored)
    assert run(model, {})["y0"].tobytes() == numpy_helper.to_array(listed).tobytes() == x.tobytes()


def test_small_floats_round_ties_to_even_and_saturate(target):
    pairs = []
    for dtype in SMALL_FLOATS:
        values = np.unique(every(dtype).astype("f4"))
        ties = (values[1:] + values[:-1]) / 2
        near = [np.nextafter(ties, np.float32(side)) for side in (-99, 99)]
        x = np.concatenate([values, ties, *near, np.float32([-0.0, 1e-40, 1e9, -np.inf])])
        pairs.append((cast(x, dtype.numpy), x.astype(dtype.numpy)))
    just_over = np.float64([0.25 + 1e-12, 2.5 + 1e-12, np.nan])  # ties, if taken through float32
    check(
        [
            *pairs,
            (
                cast(just_over, values_type := DType.F4E2M1.numpy),
                np.array([0.5, 3, 0], values_type),
            ),
        ],
        target,
    )


def test_narrow_integers_wrap_in_a_cast_and_saturate_when_quantized(target):
    x, pairs = np.float32([-9, -2.5, -1.4, 0.5, 1.5, 7, 17]), []
    for dtype in (each.numpy for each in NARROW if "int" in each.value):
        whole, info = np.rint(x).astype("i4"), ml_dtypes.iinfo(dtype)
        quantized = one_node("QuantizeLinear", x * 2, np.float32(2), np.ones((), dtype), opset=25)
        pairs += [(cast(each, dtype), whole.astype(dtype)) for each in (x, whole)]
        pairs.append((quantized, np.clip(whole + 1, info.min, info.max).astype(dtype)))
    check(pairs, target)


def test_powers_of_two_round_as_they_are_told(target):
    x = np.float32([1, 1.25, 1.5, 2.0**-127, 0, 2.0**-140, 3e38, np.inf, np.nan])
    middles = {"up": [127, 128, 128], "nearest": [127, 127, 128], "down": [127, 127, 127]}
    ends = {1: [0, 0, 0, 254, 254, 255], 0: [0, 255, 255, 255, 255, 255]}
    pairs = [
        (cast(x, E8M0, round_mode=mode, saturate=saturate), np.uint8(middle + end).view(E8M0))
        for mode, middle in middles.items()
        for saturate, end in ends.items()
    ]
    check(pairs, target)


def test_they_are_moved_relabelled_and_scaled(target):
    x = np.resize(every(DType.I4), (5, 7))
    scales = np.float32([[0.5], [1], [2], [4], [8]]).astype(E8M0)
    blocks = {"axis": 1, "block_size": 7, "output_dtype": TensorProto.FLOAT, "opset": 25}
    fp4, fill = x.view(DType.F4E2M1.numpy), np.array(-3, x.dtype)
    pairs = [
        (one_node("Transpose", x, opset=25), x.T),
        (one_node("Identity", x[0], opset=25, fed=0), x[0]),
        (one_node("Identity", fill, opset=25, fed=0), fill),
        (
            one_node("Pad", x, np.int64([0, 1, 0, 0]), fill, opset=25),
            np.hstack([np.full((5, 1), fill), x]),
        ),
        (one_node("BitCast", x, to=TensorProto.FLOAT4E2M1, opset=26), fp4),
        (one_node("BitCast", fp4, to=TensorProto.INT4, opset=26), x),
        (one_node("BitCast", scales, to=TensorProto.INT8, opset=26), scales.view("i1")),
        (
            one_node("DequantizeLinear", fp4, scales, **blocks),
            fp4.astype("f4") * scales.astype("f4"),
        ),
    ]
    check(pairs, target)


@pytest.mark.parametrize("chip", ["sm_75", "sm_90", "gfx942"])
def test_they_compile_for_gpus(chip):
    x = every(DType.I4)
    cases = [
        cast(x, E8M0),
        cast(x.view(E8M0), DType.F4E2M1.numpy),
        one_node("Transpose", x.reshape(4, 4)),
    ]
    assert len(fw.compile(together(cases)[0], chip).kernels) == 3


def test_a_weight_that_is_moved_keeps_no_label():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g (int64[2] at) => (y) <float scale = {2}> {
            rows = Gather(table, at)
            y = DequantizeLinear(rows, scale)
        }""")
    model.graph.initializer.append(
        numpy_helper.from_array(np.resize(every(DType.I4), (99, 8)), "table")
    )
    graph = import_graph(model, {"at": np.int64([3, 5])})
    assert not any(node.dtype.is_coded for node in in_order(graph.outputs.values()))


@pytest.mark.parametrize("op", ["Abs", "ReduceSum", "Softmax"])
def test_they_have_no_arithmetic(op):
    with pytest.raises(fw.FusewrightError, match="i4"):
        run(*one_node(op, every(DType.I4)))


def test_complex_numbers_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="complex64"):
        run(*one_node("Identity", np.ones(2, "c8")))


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="needs ONNX's reference for it")
def test_gguf_blocks(target):
    random, cases = np.random.default_rng(0), []
    for name, form in gguf.FORMATS.items():
        x = random.integers(0, 256, 6 * form.bytes, np.uint8)
        options = {"format": f"gguf:{name}", "shape": [3, 2 * form.elements], "output_dtype": 1}
        cases.append(one_node("DequantizePacked", x, opset=29, **options))
    model, feeds = together(cases)
    got = fw.compile(model, **target).run(feeds)
    with np.errstate(all="ignore"):
        wanted = ReferenceEvaluator(model).run(None, feeds)
    for number, (name, want) in enumerate(zip(gguf.FORMATS, wanted, strict=True)):
        np.testing.assert_allclose(got[f"{number}y0"], want, 1e-6, err_msg=name, strict=True)


def test_bytes_that_do_not_fill_the_blocks_are_refused():
    case = one_node(
        "DequantizePacked", np.zeros(17, "u1"), opset=29, format="gguf:q4_0", shape=[32]
    )
    with pytest.raises(ModelError, match="18 bytes"):
        run(*case)


def test_they_pass_through_a_loop_and_a_saved_program(target, tmp_path):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g (int4[2, 2] x, int64 n) => (int4[2, 2] y, int4[N, 2, 2] all) {
            y, all = Loop <body = step (i, go, a) => (go, b, a) { b = Transpose(a) }> (n, , x)
        }""")
    x = np.array([[1, -2], [3, -8]], ml_dtypes.int4)
    program = fw.compile(model, **target)
    got = program.run({"x": x, "n": np.int64(3)})
    assert got["y"].dtype == got["all"].dtype == x.dtype
    assert (got["y"].tolist(), got["all"].tolist()) == (
        x.T.tolist(),
        [y.tolist() for y in (x, x.T, x)],
    )
    model, feeds = one_node("Transpose", x)
    fw.compile(model, **target).save(tmp_path / "model.fw")
    got = fw.load(tmp_path / "model.fw").run(feeds)["y0"]
    assert (got.dtype, got.tolist()) == (x.dtype, x.T.tolist())
