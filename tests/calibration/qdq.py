"""Small float models, and ways to look into what `quantize` makes of them."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import fusewright as fw
from tests.models.building import parsed

LEVELS = onnxruntime.GraphOptimizationLevel


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def dense(weight=None, **options):
    """One layer, of 8 inputs and 4 outputs."""
    text = "(float[n,8] x) => (float[n,4] y) { [fc] y = Gemm(x, w, b) }"
    return parsed(text, w=normal(8, 4) if weight is None else weight, b=normal(4), **options)


def residual_network(kind="float", dtype=np.float32, **options):
    text = f"""({kind}[n,3,8,8] x) => ({kind}[n,5] y) {{
        [stem] a = Conv<pads=[1,1,1,1]>(x, first)
        normed = BatchNormalization(a, gain, b, b, gain)
        active = Relu(normed)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(active)
        [narrow] c = Conv(pooled, u, b)
        inner = Relu(c)
        [wide] d = Conv(inner, v, b)
        [short] shortcut = Conv(pooled, v)
        [join] e = Add(shortcut, d)
        block = Relu(e)
        [last] f = Conv(block, u)
        [rejoin] g = Add(f, block)
        h = GlobalAveragePool(g)
        flat = Flatten(h)
        [head] y = Gemm<transB=1>(flat, w)
    }}"""
    shapes = {"first": (8, 3, 3, 3), "u": (8, 8, 1, 1), "v": (8, 8, 1, 1), "b": (8,), "w": (5, 8)}
    weights = {n: normal(*shape, seed=len(n) + ord(n[0])) / 3 for n, shape in shapes.items()}
    weights["gain"] = abs(normal(8)) + 0.5
    return parsed(text, **{n: x.astype(dtype) for n, x in weights.items()}, **options)


def quantized(model, samples, *arguments, **options):
    made = fw.quantize(model, samples, *arguments, target="cpu", **options)
    onnx.checker.check_model(made, full_check=True)
    return made


def in_onnxruntime(model, feeds, *, fused=False, saved=""):
    """Its integer kernels saturate on some processors, so it takes them only if `fused`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, LEVELS.ORT_ENABLE_EXTENDED
    if not fused:
        options.graph_optimization_level = LEVELS.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(saved)
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def relative(found, expected):
    found, expected = np.float64(found), np.float64(expected)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def loss(made, model, feeds, *, fused=False):
    if any(each.dtype == np.int8 for each in constants(made).values()):
        in_onnxruntime(made, feeds, fused=True)  # its integer kernels must take the model
    return relative(in_onnxruntime(made, feeds, fused=fused), in_onnxruntime(model, feeds))


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def constants(model):
    return {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}


def scalings(model):
    """The scale and any zero point of each tensor that is quantised."""
    values, nodes = constants(model), model.graph.node
    found = (node.input for node in nodes if node.op_type == "QuantizeLinear")
    return {name: tuple(values[each].item() for each in rest) for name, *rest in found}


def reads_codes(model, name):
    """For each input of the node of that name or result, whether it is dequantised."""
    decoded = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    (node,) = (each for each in model.graph.node if name in (each.name, each.output[0]))
    return [each in decoded for each in node.input]
