"""Models for the tests of saved programs. Running this writes the newest format's sample file."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import fusewright as fw
from fusewright.session.saved.container import VERSION

_ROWS, _COLUMNS = np.ogrid[:16, :16]
MATRIX = (((_ROWS * 5 + _COLUMNS * 3) % 11 - 5) / 8).astype(np.float32)
NIBBLES = ((_ROWS * 7 + _COLUMNS) % 16 - 8).astype(np.int8)
X = (np.arange(32, dtype=np.float32).reshape(2, 16) % 7 - 3) / 4
Y = np.maximum(X @ MATRIX, 0) + NIBBLES[[3, -1]] * np.float32(0.5)  # exact in 16 bits too
FEEDS = {"x": X, "ids": np.array([3, -1])}
SAMPLE_SHAPES = {1: {"x": (2, 16)}, 2: {"x": ((1, 4), None)}}  # by format version


def layer(batch="2"):
    """Has float weights, packed int4 ones, a small constant, and an index that can be wrong."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        layer (float[{batch}, 16] x, int64[{batch}] ids) => (float[{batch}, 16] y)
        <float scale = {{0.5}}> {{
            product = MatMul(x, matrix)
            positive = Relu(product)
            table = DequantizeLinear(nibbles, scale)
            rows = Gather(table, ids)
            y = Add(positive, rows)
        }}""")
    low, high = (NIBBLES.reshape(-1, 2).astype(np.uint8) & 15).T
    packed = (low | high << 4).tobytes()
    model.graph.initializer.append(numpy_helper.from_array(MATRIX, "matrix"))
    model.graph.initializer.append(
        helper.make_tensor("nibbles", TensorProto.INT4, NIBBLES.shape, packed, raw=True)
    )
    return model


def sample_path(version):
    return Path(__file__).with_name(f"version{version}.fw")


if __name__ == "__main__":
    if sample_path(VERSION).exists():
        raise SystemExit("this version has its sample already, and a sample never changes")
    program = fw.compile(layer("n"), "cpu", shapes=SAMPLE_SHAPES[VERSION], precision="f16")
    program.save(sample_path(VERSION))
