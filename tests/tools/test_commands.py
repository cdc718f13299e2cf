"""The `fusewright` command."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import typer

from fusewright import passes
from fusewright.errors import InputError
from fusewright.tools.cli import commands, demo, files
from tests.models.building import parsed
from tests.runtime import models
from tests.support.onnx_runner import one_node

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def output(name="y", path="outputs.npz"):
    with np.load(path) as archive:
        return archive[name]


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_demo_checks_and_times_the_layer(name, child_environment):
    command = [sys.executable, "-m", "fusewright", "demo", "--small", "--target", name]
    ran = subprocess.run(command, env=child_environment, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    for words in ("Matched the float64 reference", "GB/s", "whole run"):
        assert words in ran.stdout


def test_precision_rounds_the_weights_and_keeps_the_types(fusewright):
    model, feeds = one_node("MatMul", np.eye(3, dtype="f4"), np.full((3, 2), 1 / 3, "f4"))
    onnx.save(model, "third.onnx")
    np.savez("eye.npz", **feeds)
    assert fusewright("run third.onnx -i eye.npz --target cpu --precision f16")[0] == 0
    rounded = np.full((3, 2), 1 / 3, "f2").astype("f4")
    np.testing.assert_array_equal(output("y0"), rounded, strict=True)
    status, _, error = fusewright("bench third.onnx --target cpu --precision f8")
    assert status == 1 and 'must be "f16" or "bf16"' in error


def test_tf32_rounds_a_product_and_verifies(fusewright):
    thirds = np.arange(64 * 64, dtype="f4").reshape(64, 64) + np.float32(1 / 3)
    model, feeds = one_node("MatMul", np.eye(64, dtype="f4"), thirds)
    onnx.save(model, "third.onnx")
    np.savez("eye.npz", **feeds)
    given = "third.onnx -i eye.npz --target sm_90 --simulate --precision tf32"
    assert fusewright(f"run {given}")[0] == 0
    np.testing.assert_array_equal(output("y0"), thirds.astype("f2").astype("f4"))
    assert fusewright(f"verify {given}")[0] == 0


@pytest.mark.parametrize("kind", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_keeps_its_type_in_an_archive(kind, tmp_path):
    files.write_arrays(tmp_path / "y.npz", {"y": X.astype(kind)})
    read = files.read_arrays(tmp_path / "y.npz")["y"]
    np.testing.assert_array_equal(read, X.astype(kind), strict=True)


def test_the_demo_fails_on_a_mismatch(fusewright, monkeypatch):
    exact = demo.evaluate
    monkeypatch.setattr(demo, "evaluate", lambda *given: {"y": exact(*given)["y"] * 1.01})
    status, _, error = fusewright("demo --small --target cpu")
    assert status == 1 and "differs from the float64 reference in y: relative error" in error


@pytest.mark.parametrize("where", ["--target cpu", "--target sm_90 --simulate"])
def test_inputs_come_from_npy_and_npz_files(fusewright, where):
    np.savez("more.npz", left=3 * X)
    status, printed, _ = fusewright(f"run difference.onnx -i right=x.npy -i more.npz -o y {where}")
    assert status == 0 and "Filled in" not in printed
    np.testing.assert_array_equal(output(path="y"), 2 * X, strict=True)


def test_a_bare_file_feeds_the_only_input(fusewright):
    np.save("a=b.npy", np.array([[2, 0]]))
    assert fusewright("run embedding.onnx -i a=b.npy")[0] == 0
    np.testing.assert_array_equal(output(), models.TABLE[[[2, 0]]])


def test_random_indices_are_seeded_and_cover_their_range(fusewright):
    results = []
    for seed in (0, 0, 1):
        _, printed, _ = fusewright(f"run embedding.onnx --shape ids=2x16 --seed {seed}")
        assert f"Filled in input ids: int64[2, 16], random, seed {seed}" in printed
        results.append(output().tolist())
    assert results[0] == results[1] != results[2]
    assert set(output()[..., 0].flat) == set(models.TABLE[:, 0])


def test_masks_are_ones_and_dynamic_dimensions_follow_or_are_one(fusewright):
    text = "(float[n] x, int64[m, n] attention_mask) => (int64[m, n] y) { y = Neg(attention_mask) }"
    onnx.save(parsed(text), "masked.onnx")
    assert fusewright("run masked.onnx --shape x=9")[0] == 0
    assert output().tolist() == [[-1] * 9]


def test_one_name_may_stand_for_unequal_dimensions(fusewright):
    text = '(float["?", "?"] x, float["?", "?"] mask) => (float["?", "?"] y) { y = Mul(x, mask) }'
    onnx.save(parsed(text), "open.onnx")
    assert fusewright("compile open.onnx --shape x=2x3 --target cpu -o open.fw")[0] == 0
    for model in ("open.onnx", "open.fw"):
        status, printed, _ = fusewright(f"run {model} -i x=x.npy")
        assert status == 0 and "mask: float32[2, 3]" in printed
        np.testing.assert_array_equal(output(), X)


@pytest.mark.parametrize("name", ["file", "allow_pickle", "a/b:0", "[bold]x[/red] :smile:"])
def test_any_name_and_bfloat16_survive(fusewright, name):
    model, x = models.difference(dtype="bfloat16"), X.astype("bfloat16")
    model.graph.node[0].output[0] = model.graph.output[0].name = name
    onnx.save(model, "named.onnx")
    np.save("x.npy", x)
    files.write_arrays(Path("twice.npz"), {"left": x + x})
    status, printed, _ = fusewright("run named.onnx -i twice.npz -i right=x.npy")
    assert status == 0 and f"{name}: bfloat16[2, 3]" in printed
    np.testing.assert_array_equal(output(name), x, strict=True)


def test_an_archive_is_written_whole_or_not_at_all(tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    path, arrays = tmp_path / "out.npz", {"scalar": np.array(True), "empty": X[:0]}
    files.write_arrays(path, arrays)
    monkeypatch.setattr(files.npy, "write_array_header_1_0", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        files.write_arrays(path, {"y": X})
    assert list(tmp_path.iterdir()) == [path]
    for name, array in arrays.items():
        np.testing.assert_array_equal(output(name, path), array, strict=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.onnx", "absent.onnx"),
        ("difference.onnx -i left=absent.npy", "No such file or directory: 'absent.npy'"),
        ("difference.onnx -i x.npy", "say which input x.npy is"),
        ("difference.onnx -i lefty=x.npy", "did you mean 'left'"),
        ("difference.onnx -i left=x.npy -i left=x.npy", "'left' is given twice"),
        ("difference.onnx -i left=difference.onnx", "is not an .npy or .npz file"),
        ("difference.onnx -i left=objects.npy", "is not an .npy or .npz file of numbers"),
        ("difference.onnx --shape left=2,3", "such as x=1x128"),
        ("difference.onnx --shape left=2x4", "must have shape [2, 3], not [2, 4]"),
        ("difference.onnx --shape left=2x3 --shape left=2x3", "given twice for input 'left'"),
        ("difference.onnx -i left=x.npy --shape left=1x3", "has shape [2, 3], not [1, 3]"),
        ("difference.onnx -i left=x.npy -i left.npz", "'left' is given twice"),
        ("difference.onnx -i twice.npz", "two arrays named 'left'"),
        ("difference.onnx --target gpu", "no chip named 'gpu'"),
        ("difference.onnx -o absent/y.npz", "cannot write absent/y.npz"),
        ("difference.onnx -o difference.onnx", "which is read; name another file"),
        ("difference.onnx --tune --simulate", "cannot go with --simulate"),
        ("embedding.onnx -i x.npy", "must be int64, not float32"),
        ("reshaping.onnx", "'shape' is used as a shape, so it cannot be random"),
    ],
)
def test_a_mistake_is_one_plain_line(fusewright, line, message):
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    np.savez("left.npz", left=X)
    with zipfile.ZipFile("twice.npz", "w") as archive:
        archive.write("x.npy", "left.npy")
        archive.write("x.npy", "left")
    status, _, error = fusewright(f"run {line}")
    assert status == 1 and error.startswith("error: ") and error.count("\n") == 1
    assert message in error and not Path("outputs.npz").exists()


def test_a_saved_program_runs_with_its_own_shapes_and_options(fusewright):
    assert fusewright("compile embedding.onnx --shape ids=2x5 --target cpu -o e.fw")[0] == 0
    Path("embedding.onnx").unlink()
    for where in ("", "--target sm_90 --simulate"):
        status, printed, _ = fusewright(f"run e.fw {where}")
        assert status == 0 and "Filled in input ids: int64[2, 5]" in printed
        assert set(output()[..., 0].flat) == set(models.TABLE[:, 0])
    status, _, error = fusewright("run e.fw --precision f16")
    assert status == 1 and "give --precision to `fusewright compile`" in error


@pytest.mark.parametrize("command", ["run", "verify", "inspect", "bench", "bench --json"])
@pytest.mark.parametrize("contents", [None, b"", b"\x08\x07\x3a\xff\x01cut"])
def test_every_command_refuses_a_bad_model_in_one_line(fusewright, command, contents):
    if contents is not None:
        Path("bad.onnx").write_bytes(contents)
    status, printed, error = fusewright(f"{command} bad.onnx")
    assert (status, printed, error.count("\n")) == (1, "", 1)
    assert error.startswith("error: ") and "bad.onnx" in error


@pytest.mark.parametrize(
    ("raised", "status", "message"),
    [
        (KeyboardInterrupt(), 130, ""),
        (MemoryError(), 1, "ran out of memory"),
        (ZeroDivisionError("oops"), 1, "has a bug (ZeroDivisionError: oops)"),
    ],
)
def test_nothing_ends_in_a_traceback(fusewright, monkeypatch, raised, status, message):
    def fail(*_):
        raise raised

    monkeypatch.setattr(passes, "plan", fail)
    ended, _, error = fusewright("verify difference.onnx")
    assert ended == status and message in error and len(error.strip().splitlines()) == bool(message)


def test_ctrl_c_while_the_package_is_imported_is_quiet(child_environment):
    script = """
import signal, sys
sys.addaudithook(lambda what, of: what == "import" and of[0] == "numpy" and signal.raise_signal(2))
signal.signal(2, signal.default_int_handler)
from fusewright.tools.cli import main
main()
"""
    ran = subprocess.run([sys.executable, "-c", script], env=child_environment, capture_output=True)
    assert (ran.returncode, ran.stderr) == (130, b"")


def test_a_closed_pipe_is_quiet(fusewright, child_environment):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fusewright", "inspect", "difference.onnx"]
    ran = subprocess.run(command, env=child_environment, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (1, b"")


def test_the_manual_has_every_command_and_option():
    pages = Path(__file__).parents[2] / "docs"
    manual = (pages / "command-line.md").read_text()
    for name, command in typer.main.get_command(commands.application()).commands.items():
        assert f"`fusewright {name}" in manual
        options = [o for each in command.params for o in each.opts if o.startswith("--")]
        own = {
            "generate": "text-generation.md",
            "quantize": "quantization.md",
            "serve": "serving.md",
        }
        page = (pages / own[name]).read_text() if name in own else manual
        assert not [each for each in options if f"`{each}" not in page]


@pytest.mark.parametrize("command", ["run", "verify", "bench", "inspect --html page.html"])
def test_a_divisor_is_filled_in_with_no_zero(command, fusewright):
    onnx.save(one_node("Div", np.arange(64), np.arange(64), fed=2)[0], "divide.onnx")
    assert fusewright(f"{command} divide.onnx --target cpu")[0] == 0
