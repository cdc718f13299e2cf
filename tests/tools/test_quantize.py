"""The `quantize` command."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.calibration import saving
from tests.calibration import qdq
from tests.calibration.qdq import normal
from tests.models.building import parsed

LINE = "quantize model.onnx --target cpu --samples samples -o out.onnx"
FEEDS = [{"x": normal(32, 16, seed=seed)} for seed in range(3)]


@pytest.fixture
def model(fusewright):
    """Its second layer reads one large channel, which its weight ignores."""
    text = "(float[n,16] x) => (float[n,16] y) { [good] h = MatMul(x, w) [bad] y = MatMul(h, v) }"
    gains = np.float32([20] + [1] * 15)
    made = parsed(text, w=normal(16, 16) * gains, v=normal(16, 16, seed=1) / gains[:, None])
    onnx.save(made, "model.onnx")
    Path("samples").mkdir()
    np.save("samples/a.npy", FEEDS[0]["x"])
    np.savez("samples/b.npz", **FEEDS[1])
    np.savez_compressed("samples/c.npz", **FEEDS[2])
    Path("samples/._a.npy").write_text("as macOS leaves them")
    return made


def errors_in(printed):
    return {name: float(x) / 100 for name, x in re.findall(r"  (\w+) .* ([\d.]+)%", printed)}


def test_it_writes_the_model_and_reports_what_it_loses(fusewright, model):
    status, out, err = fusewright(LINE)
    made, errors = onnx.load("out.onnx"), errors_in(out)
    assert status == 0 and "3/3" in err and "2 layers in int8, from 3 samples" in out
    assert made == fw.quantize(model, FEEDS, target="cpu")
    whole = {"x": np.concatenate([each["x"] for each in FEEDS])}
    assert errors["y"] == pytest.approx(qdq.loss(made, model, whole), abs=2e-4)
    alone = fw.quantize(model, FEEDS, skip="good", target="cpu")
    assert errors["bad"] == pytest.approx(qdq.loss(alone, model, whole), abs=2e-4)
    assert list(errors) == ["good", "bad", "y"] and "add --skip bad" in out
    after = errors_in(fusewright(f"{LINE} --skip bad")[1])
    assert list(after) == ["good", "y"] and after["y"] < errors["y"] / 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": normal(2, 3)}, "samples/z.npz: input 'x' must have shape"),
        ({"x": np.zeros((2, 16))}, "samples/z.npz: input 'x' must be float32"),
        ({"arr_0": normal(2, 16)}, "samples/z.npz: the model has no input 'arr_0'"),
        ({"x": normal(2, 16) * np.nan}, "samples/z.npz: input 'x' has NaN"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused_before_any_runs(fusewright, model, arrays, message):
    np.savez("samples/z.npz", **arrays)
    Path("out.onnx").write_text("earlier")
    status, _, err = fusewright(LINE)
    assert status == 1 and message in err and "Calibrating" not in err
    assert Path("out.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--skip bod", "no node 'bod' to skip; did you mean 'bad'"),
        ("-o model.onnx", "it would replace model.onnx"),
        ("-o samples/b.npz", "it would replace samples/b.npz"),
        ("--samples model.onnx", "model.onnx is not a folder"),
        ("--samples empty", "empty has no .npz or .npy files"),
    ],
)
def test_bad_options_are_refused(fusewright, model, more, message):
    Path("empty").mkdir()
    status, _, err = fusewright(f"{LINE} {more}")
    assert status == 1 and message in err
    assert onnx.load("model.onnx") == model and not Path("out.onnx").exists()


def test_a_model_too_large_for_one_file_gets_external_data(fusewright, model, monkeypatch):
    monkeypatch.setattr(saving, "_MOST_BYTES", 100)
    assert "Wrote out.onnx and out.onnx.data" in fusewright(LINE)[1]
    onnx.checker.check_model("out.onnx", full_check=True)
    expected = qdq.constants(fw.quantize(model, FEEDS, target="cpu"))
    np.testing.assert_equal(qdq.constants(onnx.load("out.onnx")), expected)
