"""Large weights are read from a model's file without passing through protobuf."""

import numpy as np
import onnx
import pytest

from fusewright.errors import ModelError
from fusewright.frontend.onnx.file import load_apart
from fusewright.frontend.onnx.model import OnnxModel
from tests.models.building import model_of

RNG = np.random.default_rng(0)


@pytest.fixture
def model():
    sizes = {"a": 3, "b": 20_001, "c": 100, "d": 30_000}
    weights = {name: RNG.standard_normal(size, np.float32) for name, size in sizes.items()}
    made = model_of(
        "(float[1] x) => (float[n] y)", "y = Concat<axis = 0>(x, a, b, c, d, e)", **weights
    )
    made.graph.initializer.insert(2, onnx.helper.make_tensor("e", 1, [20_000], range(20_000)))
    made.doc_string = "longer than a window " * 2000
    return made


def same_contents(first, second):
    stored = ({k: v.tobytes() for k, v in each.stored.items()} for each in (first, second))
    return first.skeleton == second.skeleton and next(stored) == next(stored)


def test_only_large_raw_data_is_taken_out(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx")
    proto, bodies = load_apart(path)
    assert list(bodies) == [1, 4] and all(x.ctypes.data % 64 == 0 for x in bodies.values())
    for place, body in bodies.items():
        assert not proto.graph.initializer[place].HasField("raw_data")
        proto.graph.initializer[place].raw_data = body.tobytes()
    assert proto == model
    assert same_contents(OnnxModel(path), OnnxModel(model))


@pytest.mark.parametrize("unknown", [b"\xfd\x07abcd", b"\xfb\x07\xfc\x07"], ids=["fixed", "group"])
def test_a_file_means_what_it_does_to_protobuf(model, tmp_path, unknown):
    """Messages that follow each other are merged."""
    later = onnx.ModelProto(graph=onnx.GraphProto(initializer=[model.graph.initializer.pop()]))
    data = model.SerializeToString() + unknown + later.SerializeToString()
    (path := tmp_path / "model.onnx").write_bytes(data)
    assert same_contents(OnnxModel(path), OnnxModel(onnx.load_from_string(data)))


def test_a_file_that_is_cut_short_or_a_weight_of_the_wrong_size_is_refused(model, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString()[:200_000])
    with pytest.raises(ModelError, match=r"\(200000 bytes\) is not an ONNX model, or is cut short"):
        OnnxModel(path)
    model.graph.initializer[1].dims[0] = 2
    onnx.save(model, path)
    with pytest.raises(ModelError, match=r"'b'.*80004 bytes, but its type and shape need 8"):
        OnnxModel(path)
