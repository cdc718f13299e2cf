"""What commands write, and what they refuse to write over."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.core.system import reading
from fusewright.errors import InputError
from tests.models.building import parsed
from tests.runtime import models

X = np.arange(6, dtype=np.float32).reshape(2, 3)
WRITERS = ["run {} -o", "compile {} -o", "inspect {} --html"]
NESTED = """<ir_version: 9, opset_import: ["": 17, "own": 1]>
g (float[2] x, bool go) => (float[2] y) <float[2] top = {1, 2}> {
    a = Add(x, top)
    b = own.Shift(a)
    y = If(go) <
        then_branch = yes () => (float[2] c) <float[2] inner = {3, 4}> { c = Add(b, inner) },
        else_branch = no () => (float[2] d) { d = Constant<value = float[2] held {5, 6}>() }>
}
<domain: "own", opset_import: ["": 17]>
Shift (x) => (y) { by = Constant<value = float[2] called {7, 8}>()  y = Add(x, by) }
"""


@pytest.fixture
def refused(fusewright, monkeypatch):
    """Beside a model with a file for each of its tensors, which are at every depth."""
    model = onnx.parser.parse_model(NESTED)
    yes, no = (each.g for each in model.graph.node[2].attribute)
    constants = (each.node[0].attribute[0].t for each in (no, model.functions[0]))
    for tensor in (*model.graph.initializer, *yes.initializer, *constants):
        Path(tensor.name).write_bytes(np.float32(tensor.float_data).tobytes())
        tensor.ClearField("float_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=tensor.name)
    Path("m.onnx").write_bytes(model.SerializeToString())

    def check(line):
        before = {each: each.read_bytes() for each in Path().iterdir() if each.is_file()}
        with monkeypatch.context() as patch:
            patch.setattr(reading, "opened", lambda _: pytest.fail("the work was begun"))
            status, printed, error = fusewright(line)
        assert (status, printed) == (1, "") and "which is read; name another file" in error
        assert before == {each: each.read_bytes() for each in Path().iterdir() if each.is_file()}

    return check


@pytest.mark.parametrize("name", ["m.onnx", "top", "inner", "held", "called"])
def test_no_file_of_a_model_is_written_over(name, refused, tmp_path):
    os.symlink(name, "soft")
    os.link(name, "hard")
    os.symlink(".", "here")
    program = fw.compile("m.onnx", "cpu")
    for spelling in (name, "soft", "hard", f"here/{name}", f"absent/../{name}", tmp_path / name):
        for writer in WRITERS:
            refused(f"{writer.format('here/m.onnx')} {spelling}")
        with pytest.raises(InputError, match="which is read"):
            program.save(spelling)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_saved_program_is_not_written_over(writer, refused):
    fw.compile("m.onnx", "cpu").save("m.fw")
    refused(f"{writer.format('m.fw')} ./m.fw")


def test_an_input_is_not_written_over(refused):
    np.savez("outputs.npz", left=X)
    np.save("a=b.npy", X)
    refused("run difference.onnx -i outputs.npz")
    refused("run difference.onnx -i left=x.npy -o x.npy")
    refused("inspect difference.onnx -i left=a=b.npy --html a=b.npy")


@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
def test_the_only_output_can_be_an_npy_file(dtype, fusewright):
    onnx.save(models.difference(dtype=dtype), "typed.onnx")
    x = X.astype("float32" if dtype == "float" else dtype)
    np.save("x.npy", x)
    np.save("twice.npy", x + x)
    assert fusewright("run typed.onnx -i left=twice.npy -i right=x.npy -o y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), x, strict=True)


@pytest.mark.parametrize(
    ("name", "message"), [("y.npy", "has 2 outputs; name an .npz"), ("y.npz", "'y' from 'y.npy'")]
)
def test_outputs_that_a_file_cannot_hold_are_refused(name, message, fusewright):
    model = parsed("(float[2] x) => (float[2] y, float[2] z) { y = Neg(x)  z = Abs(x) }")
    model.graph.node[1].output[0] = model.graph.output[1].name = "y.npy"
    onnx.save(model, "two.onnx")
    status, printed, error = fusewright(f"run two.onnx -o {name}")
    assert (status, printed) == (1, "") and message in error and not Path(name).exists()


def test_compile_takes_one_shape_for_an_input(fusewright):
    status, _, error = fusewright("compile embedding.onnx --shape ids=1x2 --shape ids=1x4 -o m.fw")
    assert status == 1 and "given twice for input 'ids'" in error and not Path("m.fw").exists()
