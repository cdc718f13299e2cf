"""Small ONNX models for the tests of the public surface and the command line."""

import numpy as np

from tests.models.building import parsed

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)


def difference(shape="[2, 3]", dtype="float"):
    tensor = f"{dtype}{shape}"
    return parsed(f"({tensor} left, {tensor} right) => ({tensor} y) {{ y = Sub(left, right) }}")


def embedding():
    text = "(int64[batch, seq] ids) => (float[batch, seq, 4] y) { y = Gather(table, ids) }"
    model = parsed(text, table=TABLE)
    model.graph.node[0].name = "embed"
    return model


def reshaping():
    return parsed("(float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")


def summing_rows():
    """A loop, so it runs in stages: y[i] is the sum of the rows of x up to i."""
    body = "f (float[8] s, float[8] r) => (float[8] t, float[8] u) { t = Add(s, r) u = Abs(t) }"
    scan = f"last, y = Scan<num_scan_inputs = 1, body = {body}>(zero, x)"
    return parsed(f"(float[4, 8] x) => (float[4, 8] y) {{ {scan} }}", zero=np.zeros(8, np.float32))
