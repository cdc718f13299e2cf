"""`fusewright bench`, and the kernels that measure a roofline."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.system import cache
from fusewright.runtime.targets import find_target
from fusewright.simulator import simulate
from fusewright.target.compile import generate
from fusewright.tools.analysis import probes, roofline
from fusewright.tools.analysis.benchmark import summary
from fusewright.tools.analysis.kernels import Unit

ON_DEVICES = pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
F32, F16_MATRIX = Unit(DType.F32), Unit(DType.F16, is_matrix=True)


def test_the_tables_have_each_kernel_percentiles_and_the_peer(fusewright):
    status, printed, _ = fusewright(
        "bench layers.onnx --target cpu --repeats 3 --against onnxruntime"
    )
    assert status == 0 and "Median of 3 runs on the CPU" in printed
    assert re.findall(r"^  (\d) .*% +(?:memory|compute)$", printed, re.M) == ["0", "1", "2"]
    assert re.search(r"whole run .*%\n", printed) and re.search("min +p50 +p90 +p99 +max", printed)
    for words in ("Measured roofline", "ONNX Runtime's call", "Their outputs agree"):
        assert words in printed


@ON_DEVICES
def test_json_is_all_that_is_printed_and_its_figures_fit_together(fusewright, name):
    line = f"bench layers.onnx --target {name} --repeats 5 --json --against onnxruntime"
    status, printed, error = fusewright(line)
    report = json.loads(printed)
    assert status == 0 and "Filled in" in error and report["inputs"]["x"]["shape"] == [4, 32]
    peer, roofs, least = report["onnxruntime"], report["roofline"], 0
    for times in (report["call_seconds"], report["launch_seconds"], peer["call_seconds"]):
        assert 0 < times["min"] <= times["p50"] <= times["p90"] <= times["p99"] <= times["max"]
    assert peer["speedup"] == peer["call_seconds"]["p50"] / report["call_seconds"]["p50"]
    assert peer["outputs_agree"] and report["kernels"][1]["nodes"] == ["c_node", "d_node"]
    for kernel in report["kernels"]:
        assert (kernel["bytes"], kernel["flops"]) == (5120, 8320)
        peak = roofs["flops_per_second"][kernel["unit"]]
        least += (own := max(5120 / roofs["bytes_per_second"], 8320 / peak))
        assert kernel["roofline_share"] == pytest.approx(own / kernel["seconds"])
    assert report["roofline_share"] == pytest.approx(least / report["launch_seconds"]["p50"])


def test_percentiles_are_those_of_the_samples():
    found = summary([*range(100, -1, -1)])
    assert found == {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100, "mean": 50}


def test_the_roofline_is_measured_once_unless_asked_or_spoilt(fusewright):
    def roofs(options=""):
        line = f"bench difference.onnx --target cpu --repeats 1 --json {options}"
        return json.loads(fusewright(line)[1])["roofline"]

    first = roofs()
    assert roofs() == first and (second := roofs("--remeasure")) != first and roofs() == second
    for spoilt in (b"\xff", b"nan"):
        for entry in cache.folder("roofline").iterdir():
            entry.write_bytes(spoilt)
        assert roofs()["bytes_per_second"] > 0


@ON_DEVICES
def test_a_loop_is_one_row_with_its_count(fusewright, name):
    report = json.loads(fusewright(f"bench looping.onnx --target {name} --repeats 2 --json")[1])
    counts = {node: each["launches"] for each in report["kernels"] for node in each["nodes"]}
    assert (counts["a_node"], counts["g_node"], counts["where_node"]) == (1, 3, 1)
    assert report["flops"] == sum(each["flops"] * each["launches"] for each in report["kernels"])


def test_a_saved_program_is_timed(fusewright):
    assert fusewright("compile layers.onnx --target cpu -o m.fw")[0] == 0
    report = json.loads(fusewright("bench m.fw --repeats 1 --json")[1])
    assert report["flops"] == 3 * 8320 and len(report["kernels"]) == 3


def test_an_absent_chip_cannot_be_timed(fusewright):
    status, printed, error = fusewright("bench layers.onnx --target gfx942 --json")
    assert (status, printed) == (1, "") and error.splitlines()[-1].startswith("error: no AMD GPU")


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("cpu", F32),
        ("sm_90", F32),
        ("sm_90", F16_MATRIX),
        ("sm_80", F16_MATRIX),
        ("gfx942", F16_MATRIX),
    ],
)
def test_a_probe_does_the_arithmetic_that_it_is_credited_with(name, unit, monkeypatch):
    monkeypatch.setattr(probes, "_BLOCKS_PER_PROCESSOR", 1)
    chip = replace(find_target(name).chip, processors=1)
    probe, totals = probes.arithmetic(chip, unit), []
    for steps in (0, 1):
        sums = np.zeros(probe.kernel.threads, np.float32)
        ones = np.ones(probes.OPERANDS, unit.dtype.numpy)
        simulate(probe.kernel, [np.array([steps], np.int32), ones, sums])
        totals.append(sums.sum(dtype=np.float64))
    assert 2 * (totals[1] - totals[0]) == probe.flops_per_step
    instruction = "fm" if unit == F32 else "wgmma.mma" if name == "sm_90" else "ma"
    assert generate([probe.kernel], chip)[0].assembly.count(instruction) >= 4


@pytest.mark.parametrize("name", ["cpu", "sm_90"])
def test_a_probe_moves_the_bytes_that_it_is_credited_with(name):
    chip, words = find_target(name).chip, np.arange(1 << 13, dtype=np.uint32)
    for reads, writes, total in [(0, 1, words.size), (1, 0, words.sum()), (1, 1, words.sum())]:
        kernel = probes.streaming(chip, words.nbytes, reads=reads, writes=writes)
        target = np.zeros(kernel.parameters[-1].size, np.uint32)
        simulate(kernel, [words, target] if reads else [target])
        assert target.sum() == total


@pytest.mark.gpu
def test_every_roof_of_a_real_gpu_can_be_measured():
    target = find_target("cuda")
    matrices = [Unit(atom.operand, is_matrix=True) for atom in target.chip.atoms]
    units = [F32, Unit(DType.F64), *matrices]
    roofs = roofline.measure(target.open(), target.chip, units, again=True)
    print(f"{roofs.bandwidth:.4g} B/s", {str(k): f"{v:.4g}" for k, v in roofs.peaks.items()})
    assert roofs.peaks.keys() == set(units) and min(roofs.bandwidth, *roofs.peaks.values()) > 0
