"""A program depends on nothing that it was made from."""

import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import fusewright as fw
from fusewright.core.system import host_memory, reading
from fusewright.errors import DeviceError, ModelError
from fusewright.frontend.onnx.model import OnnxModel
from tests.models.building import parsed
from tests.runtime import models

TABLE = np.arange(4096, dtype=np.float32).reshape(1024, 4)
DAMAGES = {
    "copy": lambda path: shutil.copyfile(path.parent.parent / "other" / path.name, path),
    "truncate": lambda path: os.truncate(path, 0),
    "delete": os.unlink,
}


def staged(table):
    """Open shapes, and a second stage, so that every run has something to compile."""
    text = """(int64[n] ids) => (float[1, m, 4] y)
        { found = NonZero(ids)  y = Gather(table, found) }"""
    return parsed(text, table=table)


def assert_right(program, count):
    y = program.run({"ids": np.ones(count, np.int64)})["y"]
    np.testing.assert_array_equal(y[0], TABLE[:count])


@pytest.mark.parametrize("damage", DAMAGES)
def test_files_may_change_under_a_program(damage, tmp_path):
    for name, table in {"own": TABLE, "other": -TABLE}.items():
        (folder := tmp_path / name).mkdir()
        onnx.save(staged(table), folder / "m.onnx", save_as_external_data=True, location="data")
        fw.compile(folder / "m.onnx", "cpu").save(folder / "m.fw")
    programs = fw.compile(tmp_path / "own/m.onnx", "cpu"), fw.load(tmp_path / "own/m.fw")
    for path in list((tmp_path / "own").iterdir()):
        DAMAGES[damage](path)
    for program in programs:
        assert_right(program, 1000)
        program.save(tmp_path / "again.fw")
        assert_right(fw.load(tmp_path / "again.fw"), 1000)


@pytest.mark.parametrize("raw", [False, True])
def test_a_model_proto_may_change_under_a_program(raw):
    model = staged(TABLE)
    (table,) = model.graph.initializer
    if not raw:
        table.CopyFrom(helper.make_tensor("table", TensorProto.FLOAT, TABLE.shape, TABLE.ravel()))
    program = fw.compile(model, "cpu")
    for place in range(len(table.float_data)):
        table.float_data[place] = -1
    table.raw_data = bytes(TABLE.nbytes)
    model.Clear()
    assert_right(program, 1000)


def test_an_output_does_not_depend_on_a_mapped_input(tmp_path):
    np.save(tmp_path / "x.npy", TABLE)
    x = np.load(tmp_path / "x.npy", mmap_mode="r+")
    model = parsed("(float[n, 4] x) => (float[n, 4] y, float[n, 4] x) { y = Identity(x) }")
    outputs = fw.compile(model, "cpu").run({"x": x})
    x[:] = 0
    assert all(np.array_equal(each, TABLE) for each in outputs.values())


def external(name, offset, count):
    tensor = TensorProto(name=name, dims=[count], data_type=TensorProto.FLOAT)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="data")
    tensor.external_data.add(key="offset", value=str(offset))
    return tensor


def with_weights(folder, *tensors):
    model = models.difference()
    model.graph.initializer.extend(tensors)
    (path := folder / "m.onnx").write_bytes(model.SerializeToString())
    return path


def test_only_the_bytes_in_use_are_read_once_and_aligned(tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(b"odd" + TABLE.tobytes())
    spans = [(3, 100), (3, 100), (3 + 256, 100), (3 + 4000, 1000)]
    path = with_weights(tmp_path, *(external(f"w{n}", *each) for n, each in enumerate(spans)))
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 4 * (164 + 1000))
    monkeypatch.setattr(reading, "_PIECE_BYTES", 300)
    stored = list(OnnxModel(path).stored.values())
    for data, (offset, count) in zip(stored, spans, strict=True):
        assert data.tobytes() == TABLE.ravel()[offset // 4 :][:count].tobytes()
        assert data.ctypes.data % 64 == 0
    assert np.shares_memory(stored[0], stored[1]) and np.shares_memory(stored[0], stored[2])


def test_weights_past_memory_are_refused_before_they_are_read(saved, tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(TABLE.tobytes())
    path = with_weights(tmp_path, external("a", 0, 200), external("b", 800, 200))
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 1000)
    monkeypatch.setattr(reading.OpenFile, "read", lambda *_: pytest.fail("it was read"))
    with pytest.raises(DeviceError, match=r"m\.onnx need 1,600 bytes .* has 1,000 free"):
        fw.compile(path, "cpu")
    with pytest.raises(DeviceError, match=r"model\.fw need .* has 1,000 free"):
        fw.load(saved)


@pytest.mark.parametrize("contents", [b"short", bytes(100)])
def test_a_file_that_changes_while_it_is_read_is_refused(contents, path):
    path.write_bytes(b"a" * 100)
    os.utime(path, (0, 0))
    with reading.opened(path) as file, pytest.raises(ModelError, match="changed while it was"):
        path.write_bytes(contents)
        file.read(0, 100)


def test_a_function_s_default_tensor_may_be_external(tmp_path):
    (tmp_path / "data").write_bytes(TABLE.tobytes())
    node = helper.make_node("Constant", [], ["y"])
    node.attribute.append(helper.make_attribute_ref("value", onnx.AttributeProto.TENSOR))
    model = parsed("() => (float[8] y) { y = own.Table() }")
    function = helper.make_function("own", "Table", [], ["y"], [node], model.opset_import)
    function.attribute_proto.append(helper.make_attribute("value", external("", 16, 8)))
    model.functions.append(function)
    model.opset_import.add(domain="own", version=1)
    model.graph.initializer.append(numpy_helper.from_array(-TABLE, "unused"))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert fw.compile(tmp_path / "m.onnx", "cpu").run({})["y"].tolist() == list(range(4, 12))
