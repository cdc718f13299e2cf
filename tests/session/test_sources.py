"""What `compile` takes besides a path and a ModelProto."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fusewright as fw
from fusewright import passes
from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.tools.cli import main
from tests.saved.saved_models import FEEDS, Y, layer


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 4)

    def forward(self, x, times, *, gate):
        return self.linear(x).mean(1) * gate * times


@pytest.fixture(scope="module")
def exported():
    batch, length = torch.export.Dim("batch", max=4), torch.export.Dim("length", min=3, max=4)
    shapes = {"x": {0: batch, 1: length}, "times": None, "gate": {0: batch}}
    given = (torch.randn(2, 3, 8), 3), {"gate": torch.randn(2, 4)}
    return torch.export.export(Gated().eval(), *given, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def converted(exported):
    return torch.onnx.export(exported, verbose=False)


def check(program, exported, batch, length):
    x, gate = torch.randn(batch, length, 8), torch.randn(batch, 4)
    (y,) = program.run({"x": x.numpy(), "gate": gate.numpy()}).values()
    np.testing.assert_allclose(y, exported.module()(x, 3, gate=gate).detach(), 1e-4, 1e-5)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_are_a_model(kind):
    assert (fw.compile(kind(layer().SerializeToString()), "cpu").run(FEEDS)["y"] == Y).all()


def test_an_exported_program_keeps_its_ranges(exported, tmp_path, monkeypatch, child_environment):
    program = fw.compile(exported, "cpu")
    assert [each.shape for each in program.inputs] == [((1, 4), (3, 4), 8), ((1, 4), 4)]
    program.save(path := tmp_path / "saved.fw")
    monkeypatch.delattr(passes, "plan")
    for each in (program, fw.load(path)):
        for sizes in [(1, 3), (4, 4), (2, 3)]:
            check(each, exported, *sizes)
        with pytest.raises(InputError, match=r"size 5 on axis 0, outside its range 1\.\.4"):
            check(each, exported, 5, 3)
    script = f"""import sys; sys.modules["torch"] = None; import fusewright as fw
print(fw.load({str(path)!r}, "aarch64").outputs[0].shape)"""
    command = [sys.executable, "-c", script]
    ran = subprocess.run(command, env=child_environment, capture_output=True, text=True)
    assert ran.stdout == "((1, 4), 4)\n", ran.stderr


def test_shapes_narrow_the_ranges_of_what_torch_onnx_export_returns(exported, converted):
    program = fw.compile(converted, "cpu", shapes={"x": (2, None, 8)})
    assert [each.shape for each in program.inputs] == [(2, (3, 4), 8), (2, 4)]
    check(program, exported, 2, 4)
    with pytest.raises(InputError, match=r"for sizes 3\.\.4 on axis 1, so it cannot have 2"):
        fw.compile(converted, "cpu", shapes={"x": (2, 2, 8)})


def test_a_pt2_file_is_a_model_for_the_commands_too(exported, converted, tmp_path, monkeypatch):
    torch.export.save(exported, path := tmp_path / "model.pt2")
    for command in (["compile", "-o", tmp_path / "saved.fw"], ["verify"], ["inspect"]):
        monkeypatch.setattr(sys, "argv", ["", *map(str, command), str(path), "--target", "cpu"])
        with pytest.raises(SystemExit, match=r"^0$"):
            main()
        monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: converted)  # which is slow
    check(fw.load(tmp_path / "saved.fw"), exported, 3, 4)
    with pytest.raises(fw.FusewrightError, match=r"model\.pt2"):
        fw.compile(path, "cpu").save(path)
    assert fw.compile(path.read_bytes(), "cpu").inputs == fw.load(tmp_path / "saved.fw").inputs


def test_a_program_with_state_is_refused():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x) * 2

    with pytest.raises(UnsupportedError, match="changes its buffer 'total'"):
        fw.compile(torch.export.export(Counting(), (torch.ones(2),)), "cpu")


def test_what_is_no_model_is_explained(tmp_path):
    (tmp_path / "bad.pt2").write_bytes(b"nothing")
    for model, kind, words in [
        (nn.ReLU(), InputError, "not ReLU; give it to torch.export.export first"),
        (None, InputError, "dynamo=False"),
        (b"", ModelError, r"\(0 bytes\) is not an ONNX model"),
        (tmp_path / "bad.pt2", ModelError, "not a program that torch.export.save wrote"),
        (tmp_path / "absent.pt2", ModelError, "cannot read"),
    ]:
        with pytest.raises(kind, match=words):
            fw.compile(model, "cpu")
