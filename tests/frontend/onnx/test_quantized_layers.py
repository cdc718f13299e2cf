"""QAttention, QEmbedLayerNormalization and DynamicQuantizeLSTM, from ONNX Runtime's quantiser."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import fusewright as fw
from fusewright.frontend.onnx.call import MICROSOFT
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.session import stages
from tests.frontend.onnx.test_recurrent import layer
from tests.support import oracle
from tests.support.onnx_runner import one_node

BATCH, TOKENS, HEADS, WIDTH = 2, 5, 2, 32
RNG = np.random.default_rng(0)
WAYS = {
    "int8": {},
    "int8 by channel": {"per_channel": True},
    "uint8": {"weight_type": QuantType.QUInt8},
    "uint8 by channel": {"weight_type": QuantType.QUInt8, "per_channel": True},
}


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


@pytest.fixture
def quantized(tmp_path):
    def write(model, op_type, **options):
        # With seven bits, ONNX Runtime's own sums do not saturate on a CPU without VNNI.
        quantize_dynamic(model, tmp_path / "q.onnx", reduce_range=True, **options)
        written = onnx.load(tmp_path / "q.onnx")
        assert op_type in [node.op_type for node in written.graph.node]
        return written

    return write


def expected(model, feeds):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # each thread would quantise its own rows of an LSTM's state
    session = ort.InferenceSession(model.SerializeToString(), options)
    return dict(zip((y.name for y in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_same(model, feeds):
    got = stages.evaluate(OnnxModel(model).graph, feeds)
    assert oracle.mismatch(got, expected(model, feeds)) is None


def attention(mask=None, past=None, **attributes):
    inputs = normal(BATCH, TOKENS, WIDTH), normal(WIDTH, 3 * WIDTH) / 5 + 0.1, normal(3 * WIDTH)
    attributes |= {"domain": MICROSOFT, "num_heads": HEADS, "outputs": 1 + (past is not None)}
    return one_node("Attention", *inputs, mask, past, **attributes)


def embedding(segments=True, mask=None):
    ids, kinds = (RNG.integers(0, most, (BATCH, TOKENS), np.int32) for most in (50, 2))
    tables = normal(50, WIDTH), normal(9, WIDTH) + 1, normal(2, WIDTH) if segments else None
    inputs = ids, kinds if segments else None, *tables, normal(WIDTH), normal(WIDTH), mask
    return one_node(
        "EmbedLayerNormalization", *inputs, domain=MICROSOFT, outputs=2, fed=2, epsilon=1e-3
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"mask": np.int32([5, 2]), "scale": 0.4},
        {"mask": np.int32([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]]), "mask_filter_value": -3.0},
        {"past": normal(2, BATCH, HEADS, 3, WIDTH // HEADS), "unidirectional": 1},
    ],
    ids=["plain", "lengths", "keys", "past"],
)
def test_attention(quantized, way, given):
    model, feeds = attention(**given)
    assert_same(quantized(model, "QAttention", **WAYS[way]), feeds)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mask", [None, np.int32([[1, 1, 1, 0, 0], [1] * 5])])
def test_embeddings(quantized, way, mask):
    model, feeds = embedding(mask=mask)
    assert_same(quantized(model, "QEmbedLayerNormalization", **WAYS[way]), feeds)


def test_embeddings_without_segments(quantized):
    model, feeds = embedding()
    model = quantized(model, "QEmbedLayerNormalization")
    for place in (1, 4, 10, 15):
        model.graph.node[-1].input[place] = ""
    assert_same(model, feeds)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("steps", [4, 7], ids=["unrolled", "repeated"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"input_forget": 1},
        {"direction": "reverse", "clip": 0.9},
        {"direction": "bidirectional", "lengths": [1, 0, 3]},
        {"direction": "bidirectional", "lengths": [4, 1, 2]},
    ],
)
def test_lstm(quantized, per_channel, steps, attributes):
    model, feeds = layer("LSTM", steps, **attributes)
    assert_same(quantized(model, "DynamicQuantizeLSTM", per_channel=per_channel), feeds)


def unsigned(model):
    """The quantiser always gives an LSTM int8 weights, but the operator takes uint8 too."""
    for each in model.graph.initializer:
        if each.data_type == onnx.TensorProto.INT8:
            codes = onnx.numpy_helper.to_array(each).view(np.uint8) ^ 128
            each.CopyFrom(onnx.numpy_helper.from_array(codes, each.name))
    return model


@pytest.mark.parametrize("per_channel", [False, True])
def test_lstm_with_zero_points(quantized, per_channel):
    model, feeds = layer("LSTM", 6, direction="bidirectional")
    assert_same(unsigned(quantized(model, "DynamicQuantizeLSTM", per_channel=per_channel)), feeds)


MODELS = {
    "QAttention": lambda: attention(mask=np.int32([5, 2])),
    "QEmbedLayerNormalization": embedding,
    "DynamicQuantizeLSTM": lambda: layer("LSTM", 6, lengths=[5, 1, 2]),
}


@pytest.mark.parametrize("op_type", MODELS)
def test_kernels(quantized, op_type, target):
    model, feeds = MODELS[op_type]()
    model = quantized(model, op_type, per_channel=True)
    assert oracle.mismatch(fw.compile(model, **target).run(feeds), expected(model, feeds)) is None


def test_a_scale_of_the_wrong_shape_is_named(quantized):
    model = quantized(layer("LSTM", 2)[0], "DynamicQuantizeLSTM")
    scale = next(x for x in model.graph.initializer if x.name == model.graph.node[-1].input[10])
    scale.CopyFrom(onnx.numpy_helper.from_array(normal(1, 5), scale.name))
    with pytest.raises(fw.FusewrightError, match=r"scale or zero point of R must .* \[1, 24\]"):
        fw.compile(model, "cpu")
