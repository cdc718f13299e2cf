"""What a user is told about a model that is damaged or too large, and what to do about it."""

import random
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import fusewright as fw
from fusewright.core.system import host_memory
from fusewright.errors import DeviceError, InputError, ModelError, UnsupportedError
from fusewright.frontend.onnx import limits
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.runtime.cuda.driver import CudaGpu
from fusewright.tools.cli import main
from tests.models import large_graphs, workloads
from tests.models.building import parsed
from tests.runtime import models
from tests.support import corruptions
from tests.support.onnx_runner import one_node

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture(scope="module")
def bad_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    good, new = models.difference(), models.difference()
    new.opset_import[0].version = 99
    cycle = parsed("(float[2] x) => (float[2] y) { a = Relu(y)  y = Add(a, x) }")
    for name in ("missing", "short", "linked", "outside"):
        model, path = workloads.matvec(64, 64)[0], folder / f"{name}.onnx"
        onnx.save(model, path, save_as_external_data=True, location=f"{name}.bin")
    model.graph.initializer[0].external_data[0].value = "../outside.bin"
    (folder / "missing.bin").unlink()
    contents = {
        "outside.onnx": model.SerializeToString(),
        "good.onnx": good.SerializeToString(),
        "new.onnx": new.SerializeToString(),
        "cycle.onnx": cycle.SerializeToString(),
        "embedding.onnx": models.embedding().SerializeToString(),
        "empty.onnx": b"",
        "cut.onnx": good.SerializeToString()[:40],
        "no_opset.onnx": onnx.ModelProto(graph=good.graph).SerializeToString(),
        "names.onnx": good.SerializeToString().replace(b"Sub", b"S\xffb"),
        "pointer.onnx": LFS_POINTER,
        "linked.bin": LFS_POINTER,
        "short.bin": b"123",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    with open(folder / "weights.bin", "wb") as file:
        file.truncate(3 << 30)
    np.save(folder / "doubles.npy", X.astype(float))
    np.save(folder / "ids.npy", np.array([[7]]))
    yield folder
    (folder / "weights.bin").unlink()


@pytest.mark.parametrize(
    ("line", "cause", "cure"),
    [
        ("empty.onnx", "empty.onnx (0 bytes)", "download or export it again"),
        ("cut.onnx", "cut.onnx (40 bytes)", "download or export it again"),
        ("no_opset.onnx", "bytes) is not an ONNX model, or is cut short", "export it again"),
        ("names.onnx", "is not UTF-8", "export it again"),
        ("pointer.onnx", "Git LFS pointer", "git lfs pull"),
        ("weights.bin", "(3221225472 bytes) is not an ONNX model", "as external data"),
        (".", "Is a directory", "the path of an .onnx file"),
        ("missing.onnx", "missing.bin is missing", "beside the model"),
        ("short.onnx", "'short.bin' is cut short: it has 3 bytes", "download it again"),
        ("linked.onnx", "linked.bin is a Git LFS pointer", "git lfs pull"),
        ("outside.onnx", "'../outside.bin' is outside the model's folder", "copy it there"),
        ("cycle.onnx", "has a cycle: 'Relu a' -> 'Add y'", "export the model again"),
        ("new.onnx", "opset 99 of ONNX is too new", "export the model with opset"),
        ("good.onnx -i left=doubles.npy", "must be float32, not float64", "convert it"),
        ("embedding.onnx -i ids.npy", "out of range in embed", "must be below the size"),
    ],
)
def test_the_command_names_the_cause_and_the_cure(
    line, cause, cure, bad_files, monkeypatch, capsys
):
    monkeypatch.chdir(bad_files)
    monkeypatch.setattr(sys, "argv", ["fusewright", "run", *line.split(), "--target", "cpu"])
    with pytest.raises(SystemExit) as ended:
        main()
    (message,) = capsys.readouterr().err.splitlines()
    assert ended.value.code == 1 and cause in message and cure in message
    assert not Path("outputs.npz").exists()


def test_a_missing_driver_is_named_with_its_cure():
    class Absent:
        def cuInit(self, flags):
            raise RuntimeError("failed to dlopen libcuda.so.1")

    with pytest.raises(DeviceError, match=r"driver is not installed; install .* target \"cpu\""):
        CudaGpu(Absent())


def test_damaged_models_are_run_or_refused(tmp_path):
    seeds = [
        (m, large_graphs.feeds_for(m)[0]) for m in (f(4) for f in large_graphs.GRAPHS.values())
    ]
    seeds += [
        one_node("Conv", np.ones((1, 2, 4, 4), "f4"), np.ones((2, 2, 3, 3), "f4"), pads=[1] * 4),
        one_node("Slice", X, [0], [2], [1], [1]),
        one_node("TopK", X, [2], outputs=2),
        one_node("Pad", X, [1, 0, 0, 1], mode="edge"),
    ]
    rng, path, outcomes = random.Random(0), tmp_path / "model.onnx", []
    for _ in range(600):
        seed, feeds = rng.choice(seeds)
        model, feeds = onnx.ModelProto.FromString(seed.SerializeToString()), dict(feeds)
        if rng.random() < 0.3:
            path.write_bytes(corruptions.damaged_bytes(rng, model.SerializeToString()))
        else:
            rng.choice(corruptions.CHANGES)(rng, model, feeds)
            path.write_bytes(model.SerializeToString())
        try:
            OnnxModel(path).graph({name: value.shape for name, value in feeds.items()})
            outcomes.append("read")
        except (ModelError, UnsupportedError, InputError):
            outcomes.append("refused")
    assert 100 < outcomes.count("refused") < 500


def calling(*bodies):
    """The graph calls f0, and each function is a chain of the operators that its body lists."""
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]

    def chain(ops):
        names = ["x", *(f"t{n}" for n in range(len(ops) - 1)), "y"]
        return [
            helper.make_node(op, [names[n]], [names[n + 1]], domain="own" * (op[0] == "f"))
            for n, op in enumerate(ops)
        ]

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, X.shape) for name in "xy")
    functions = [
        helper.make_function("own", f"f{n}", ["x"], ["y"], chain(ops), opsets)
        for n, ops in enumerate(bodies)
    ]
    graph = helper.make_graph(chain(["f0"]), "calls", [x], [y])
    return helper.make_model(graph, opset_imports=opsets, functions=functions)


def nested_calls(depth, calls=1):
    return calling(*([f"f{n + 1}"] * calls for n in range(depth - 1)), ["Neg"])


def nested_branches(depth):
    model = parsed("(float[2, 3] x, bool c) => (float[2, 3] y0) { }")
    graph = model.graph
    for n in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{n}"])
        graph, other = (
            node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            for name in ("then_branch", "else_branch")
        )
        other.node.add(op_type="Abs", input=["x"], output=[f"e{n}"])
        other.output.add(name=f"e{n}")
        graph.output.add(name=f"y{n + 1}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return model


def of_rank(rank):
    return one_node("Neg", np.ones([1] * (rank - 2) + [2, 3], np.float32))[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nested_calls(20, calls=10), "nodes, counting .* the limit is 500,000; split it"),
        (lambda: nested_calls(limits.MOST_NESTING + 1), "nested more than 24 deep"),
        (lambda: nested_calls(3000), "nested more than 24 deep"),
        (lambda: nested_branches(limits.MOST_NESTING + 1), "nested more than 24 deep"),
        (lambda: nested_branches(40), "nested more than 24 deep"),
        (lambda: calling(["f1"], ["Neg", "f2"], ["f1"]), "calls itself.*'f1' -> 'f2' -> 'f1'"),
        (lambda: of_rank(limits.MOST_RANK + 1), "'x0' has rank 17, and the limit is 16"),
        (lambda: one_node("Reshape", X, [1] * 99 + [6])[0], "'the node'.* has rank 100"),
        (lambda: one_node("Expand", X, [2**40, 2**40, 1, 1])[0], "no device has the memory"),
    ],
)
def test_a_model_past_a_limit_is_refused(build, message, tmp_path):
    model, path = build(), tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString())
    for source in (model, path):
        with pytest.raises(fw.FusewrightError, match=message):
            fw.compile(source, "cpu")


def test_too_many_nodes_are_refused_before_any_is_read():
    model = models.difference()
    model.graph.MergeFromString(b"\x0a\x00" * limits.MOST_NODES)  # each is a node with no operator
    with pytest.raises(UnsupportedError, match="at least 500,001 nodes"):
        fw.compile(model, "cpu")


def test_a_model_at_the_limits_runs():
    deep = X.reshape([1] * (limits.MOST_RANK - 2) + [2, 3])
    for model, feeds, right in (
        (nested_calls(limits.MOST_NESTING), {"x": X}, -X),
        (nested_branches(limits.MOST_NESTING), {"x": X, "c": np.array(True)}, -X),
        (of_rank(limits.MOST_RANK), {"x0": deep}, -deep),
    ):
        (result,) = fw.compile(model, "cpu").run(feeds).values()
        np.testing.assert_array_equal(result, right, strict=True)


def test_a_shape_is_not_folded_from_a_huge_tensor():
    body = "all = Expand(six, huge)  most = ReduceMax(all)  y = Reshape(x, most)"
    text = f"(float[2, 3] x) => (float[] y) {{ {body} }}"
    with pytest.raises(UnsupportedError, match="computed from 1,099,511,627,776 elements"):
        fw.compile(parsed(text, six=np.array([6]), huge=np.array([2**40])), "cpu")


def expanding():
    return parsed("(float[1] x, int64[2] shape) => (float[?, ?] y) { y = Expand(x, shape) }")


def test_an_output_past_memory_is_refused_and_the_program_still_works(target):
    program, x = fw.compile(expanding(), **target), np.ones(1, np.float32)
    for shape, cause in (([2**19, 2**19], r"has [\d,]+ free"), ([2**20, 2**20], "any device")):
        with pytest.raises(DeviceError, match=cause) as refusal:
            program.run({"x": x, "shape": np.array(shape)})
        assert f"the output 'y' is f32{shape}" in str(refusal.value)
        assert "use smaller shapes" in str(refusal.value)
        assert program.run({"x": x, "shape": np.array([2, 3])})["y"].sum() == 6


def test_temporaries_count_together(monkeypatch):
    """Each would be lent, and the process killed once they were all written."""
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 4 * 24 * 32 * 4)
    with pytest.raises(DeviceError, match=r"the host has 12,288 free"):
        fw.compile(large_graphs.long_skips(40), "cpu")


def test_a_view_that_is_too_large_to_copy_is_refused():
    program = fw.compile(parsed("(float[n] x) => (float[1] y) { y = ReduceSum(x) }"), "cpu")
    with pytest.raises(DeviceError, match="no room for 1,099,511,627,776 more bytes"):
        program.run({"x": np.broadcast_to(np.float32(1), 2**38)})
    assert program.run({"x": X.ravel()})["y"] == 15


@pytest.mark.parametrize(
    ("entry", "limit", "held"),
    [
        ("0::/job", "job/memory.max", "file 900\nanon 3000\n"),
        ("4:memory:/job", "memory/job/memory.limit_in_bytes", "cache 900\ntotal_rss 3000\n"),
    ],
)
def test_a_container_has_only_its_ration_of_memory(entry, limit, held, tmp_path):
    limit = Path("sys/fs/cgroup", limit)
    files = {"proc/meminfo": "MemAvailable:   50 kB\nSwapFree:  10 kB\n", "proc/self/cgroup": entry}
    for name, text in (files | {limit: "max\n", limit.with_name("memory.stat"): held}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory.available_bytes(tmp_path) == 60 * 1024
    (tmp_path / limit).write_text("10000\n")
    assert (host_memory.total_bytes(tmp_path), host_memory.available_bytes(tmp_path)) == (
        10000,
        7000,
    )
