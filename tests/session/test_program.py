"""`fw.compile` and `Program`."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.errors import DeviceError, InputError
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.runtime import targets
from fusewright.runtime.gpu.driver import NoDeviceError
from fusewright.session import executable, plans
from fusewright.session.program import executable_of
from tests.models.building import parsed
from tests.runtime import models

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Exported:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(target, ordinal):
        raise NoDeviceError("no NVIDIA GPU can be used")

    monkeypatch.setattr(targets, "find_gpu", refuse)


def test_the_public_names_are_few():
    assert fw.__all__ == ["FusewrightError", "Generator", "Program", "compile", "load", "quantize"]
    assert [name for name in dir(fw.Program) if name[0] != "_"] == [
        "inputs",
        "kernels",
        "outputs",
        "run",
        "save",
    ]


def test_a_file_compiles_and_runs(target, tmp_path):
    onnx.save(models.difference(), tmp_path / "model.onnx")
    program = fw.compile(tmp_path / "model.onnx", **target)
    (kernel,) = program.kernels
    assert kernel.name in kernel.assembly and kernel.name.encode() in kernel.binary
    np.testing.assert_array_equal(program.run({"left": 3 * X, "right": X})["y"], 2 * X, strict=True)


def test_arrays_of_any_layout_are_right(target):
    program, unaligned = fw.compile(models.difference(), **target), bytes(1) + X.tobytes()
    for array in (
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        X.astype(">f4"),
        np.frombuffer(unaligned, np.float32, offset=1).reshape(2, 3),
        Exported(X),
        Exported(np.asfortranarray(X)),
    ):
        y = program.run({"left": array, "right": np.broadcast_to(np.float32(1), (2, 3))})["y"]
        np.testing.assert_array_equal(y, X - 1, strict=True)


def test_scalars_and_empty_tensors_work(target):
    scalar = fw.compile(models.difference(""), **target)
    y = scalar.run({"left": np.float32(5), "right": np.array(2, np.float32)})["y"]
    assert (type(y), y.shape, y) == (np.ndarray, (), 3)
    empty = fw.compile(models.difference("[n, 3]"), **target)
    assert empty.run({"left": X[:0], "right": X[:0]})["y"].shape == (0, 3)


def test_bfloat16_goes_in_and_comes_out(target):
    program, x = fw.compile(models.difference(dtype="bfloat16"), **target), X.astype("bfloat16")
    y = program.run({"left": x + x, "right": x})["y"]
    assert y.dtype == ml_dtypes.bfloat16 and (y == x).all()


def test_an_index_out_of_range_is_an_error_that_passes(target):
    program = fw.compile(models.embedding(), **target)
    with pytest.raises(InputError, match=r"an index is out of range in .*embed"):
        program.run({"ids": np.array([[0, 3]])})
    y = program.run({"ids": np.array([[2, -2]])})["y"]
    np.testing.assert_array_equal(y, models.TABLE[[[2, -2]]])


def test_dynamic_dimensions_are_specialised_from_several_threads(target):
    program = fw.compile(models.embedding(), **target)
    with pytest.raises(fw.FusewrightError, match="no kernels yet"):
        _ = program.kernels
    batches = [np.full((1, 1 + i % 3), i % 2) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for ids, outputs in zip(
            batches, pool.map(program.run, ({"ids": b} for b in batches)), strict=True
        ):
            np.testing.assert_array_equal(outputs["y"], models.TABLE[ids])
    assert len(program.kernels) == 1


def test_the_least_recently_used_specialisation_is_dropped(monkeypatch):
    monkeypatch.setattr(plans, "MOST_SPECIALISATIONS", 2)
    text = '(float[6] x, float[1] scale) => (float[?] y) { y = Resize(x, "", scale) }'
    program = fw.compile(parsed(text), "cpu")

    def plan_for(times):
        program.run({"x": X.ravel(), "scale": np.array([times + 0.5], np.float32)})
        return executable_of(program).plan

    one, two = plan_for(1), plan_for(2)
    assert plan_for(1) is one
    plan_for(3)
    assert plan_for(1) is one and plan_for(2) is not two
    loaded = weakref.ref(executable_of(program).loaded)
    plan_for(3), plan_for(6)
    assert loaded() is None  # nothing else holds a dropped plan's memory


def test_an_input_that_is_used_as_a_shape_is_specialised_on(target):
    program, shape = fw.compile(models.reshaping(), **target), np.zeros(2, np.int64)
    for shape[:] in ((2, 3), (3, 2), (2, 3)):
        y = program.run({"x": X.ravel(), "shape": shape})["y"]
        np.testing.assert_array_equal(y, X.reshape(shape), strict=True)


def test_pinning_a_named_dimension_pins_it_everywhere():
    program = fw.compile(models.difference("[n, 3]"), "cpu", shapes={"left": (2, 3)})
    assert len(program.kernels) == 1
    with pytest.raises(InputError, match="'n' is 2 in input 'left', but 4 in input 'right'"):
        program.run({"left": X, "right": X.repeat(2, 0)})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"lefty": (2, 3)}, "no input 'lefty'; did you mean 'left'"),
        ({"left": (3,)}, "its rank is 2, not 1"),
        ({"left": (2, 4)}, r"shape \[n, 3\], not \[2, 4\]"),
        ({"left": (-1, 3)}, "must be a sequence of sizes"),
        ({"left": "2x3"}, "must be a sequence of sizes"),
        ({"left": (2, 3), "right": (4, 3)}, "'n' is 2 in input 'left', but 4 in input 'right'"),
        ([(2, 3)], "a dict by input name"),
    ],
)
def test_wrong_shapes_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        fw.compile(models.difference("[n, 3]"), "cpu", shapes=shapes)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"left": X, "rihgt": X}, "no input 'rihgt'; did you mean 'right'"),
        ({"left": X}, "missing input: 'right'"),
        ({"left": X, "right": X.astype(float)}, "'right' must be float32, not float64"),
        ({"left": X, "right": X.astype(str)}, "'right' must be float32, not str"),
        ({"left": X, "right": X[0]}, "its rank is 2, not 1"),
        ({"left": X, "right": X[:, :2]}, r"shape \[n, 3\], not \[2, 2\]"),
        ({"left": X, "right": X.repeat(2, 0)}, "'n' is 2 in input 'left', but 4 in input 'right'"),
        ({"left": X, "right": X.tolist()}, "'right' cannot be used: it is a list"),
        ([X, X], "a dict by input name"),
    ],
)
def test_wrong_feeds_are_refused_and_the_program_still_works(feeds, message):
    program = fw.compile(models.difference("[n, 3]"), "cpu")
    with pytest.raises(InputError, match=message):
        program.run(feeds)
    np.testing.assert_array_equal(program.run({"right": X, "left": 2 * X})["y"], X)


def test_an_input_with_an_initializer_cannot_be_fed():
    text = "(float[2, 3] x, float[2, 3] w) => (float[2, 3] y) { y = Add(x, w) }"
    program = fw.compile(parsed(text, w=X), "cpu")
    np.testing.assert_array_equal(program.run({"x": X})["y"], 2 * X)
    with pytest.raises(InputError, match="'w' has an initializer"):
        program.run({"x": X, "w": X})


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(InputError, match=r"no chip named 'gpu'.*sm_90.*\"cuda\""):
        fw.compile(models.difference(), "gpu")


@pytest.mark.usefixtures("no_gpu")
def test_targets_without_a_gpu():
    model, feeds = models.difference(), {"left": X, "right": X}
    assert executable_of(fw.compile(model)).compiler.device.name == "the CPU"
    with pytest.raises(DeviceError, match="no NVIDIA GPU"):
        fw.compile(model, "cuda")
    named = fw.compile(model, "sm_80")
    assert ".target sm_80" in named.kernels[0].assembly
    with pytest.raises(DeviceError, match="no NVIDIA GPU"):
        named.run(feeds)
    for name in ("auto", "cuda"):
        simulated = fw.compile(model, name, simulate=True)
        assert ".target sm_90" in simulated.kernels[0].assembly
        assert not simulated.run(feeds)["y"].any()


def test_a_graph_makes_a_program_too():
    graph = OnnxModel(models.difference()).graph({})
    program = fw.Program(executable.Executable.from_graph(graph, targets.find_target("cpu")))
    np.testing.assert_array_equal(program.run({"left": 2 * X, "right": X})["y"], X)
