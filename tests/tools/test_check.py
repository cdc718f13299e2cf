"""`fusewright check`: its cases, what it makes of those that go wrong, and its report."""

import getpass
import importlib
import inspect
import json
import pkgutil
import platform
import signal
from pathlib import Path

import pytest

from fusewright import schedule
from fusewright.errors import DeviceError
from fusewright.kernel import ir
from fusewright.ops import routines
from fusewright.runtime.targets import Target, find_gpu, find_target
from fusewright.schedule.gpu.steps import PlainSteps
from fusewright.schedule.heuristics import Schedule
from fusewright.simulator import collectives
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.chips import named_chip, with_tf32
from fusewright.target.nvidia.chips import GENERATIONS
from fusewright.tools.check import graphs
from fusewright.tools.check.atoms import atom_cases, warp_product
from fusewright.tools.check.case import CaseFailure
from fusewright.tools.check.catalog import cases_of
from fusewright.tools.check.copies import copy_cases
from fusewright.tools.check.kernels import Exercise
from fusewright.tools.check.report import anonymous
from fusewright.tools.check.values import value_cases
from fusewright.tools.cli import check
from tests.support.sweeps import sweep
from tests.tools import mishaps

GPUS = [*GENERATIONS, *ARCHITECTURES]


def simulated(name):
    return Target(named_chip(name), simulate=True)


def report():
    return json.loads(Path("fusewright-check.json").read_text())


def statuses():
    return {name: each["status"] for name, each in report()["cases"].items()}


def defined_in(package):
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        members = vars(importlib.import_module(found.name)).values()
        yield from (each for each in members if getattr(each, "__module__", None) == found.name)


def test_every_schedule_kind_of_step_and_routine_has_a_case():
    classes = [each for each in defined_in(schedule) if inspect.isclass(each)]
    schedules = {x for x in classes if hasattr(x, "emit") and hasattr(x, "blocks")} - {Schedule}
    steps = {each for each in classes if issubclass(each, PlainSteps)}
    functions = [each for each in defined_in(routines) if inspect.isfunction(each)]
    kernels = {
        each
        for each in functions
        if not each.__name__.startswith("_")
        and each.__annotations__.get("return") == "None"
        and next(iter(each.__annotations__.values())) == "lang.Tensor"
    }
    assert len(schedules) > 10 and len(steps) > 1 and len(kernels) > 10
    targets = [find_target("cpu"), *map(simulated, GPUS)]
    covered = {x for target in targets for case in cases_of(target).values() for x in case.covers}
    assert (schedules | steps | kernels) - covered == set()


def test_every_copy_and_instruction_of_a_warp_has_a_case(monkeypatch):
    monkeypatch.setattr(Exercise, "trial", lambda self, chip: self.kernel)
    chips = map(named_chip, ("sm_90", "gfx950", "gfx1250"))
    cases = (
        x for chip in chips for kind in (value_cases, copy_cases, atom_cases) for x in kind(chip)
    )
    used = {type(each) for case in cases for each in ir.walk(case.prepare().body)}
    kinds = {
        each
        for each in defined_in(ir)
        if each.__module__.endswith((".copies", ".warps")) and issubclass(each, ir.Statement)
    }
    assert kinds - used == {ir.ArriveMbarrier}  # which the schedules with producers have


@pytest.mark.parametrize("name", GPUS)
def test_every_atom_in_the_table_has_a_case(name):
    chip, names = with_tf32(named_chip(name)), cases_of(simulated(name))
    by_groups = [each for each in names if each.startswith("atom/wgmma-")]
    others = [each for each in names if each.startswith("atom/") and each not in by_groups]
    assert len(others) == len(chip.atoms) + len(chip.scaled_atoms) + len(chip.packed_dots)
    assert sum("-n16-" in each for each in by_groups) == len(chip.group_atoms)


def assert_all_pass(target, kind=""):
    problems = {}
    for name, case in cases_of(target).items():
        if name.startswith(kind):
            try:
                case.prepare().run(target)
            except CaseFailure as failure:
                problems[name] = str(failure)
    assert not problems


@pytest.mark.parametrize(
    "kind", sweep(["value", "atom", "schedule", "routine"], ["atom", "schedule"])
)
def test_the_cpus_cases_pass(kind):
    assert_all_pass(find_target("cpu"), kind)


@pytest.mark.slow
@pytest.mark.parametrize("name", GPUS)
def test_each_chips_cases_compile_and_pass_in_the_simulator(name):
    assert_all_pass(simulated(name))


@pytest.mark.gpu
def test_this_gpu_passes(fusewright):
    status, out, _ = fusewright("check --jobs 4")
    assert status == 0, out
    assert report()["driver"] and report()["cases"]["speed/gemm-f16"]["speed"]["per_second"] > 0


def test_a_wrong_lane_layout_fails_with_what_arrived(monkeypatch):
    chip, mma = named_chip("sm_80"), collectives.mma
    monkeypatch.setattr(collectives, "mma", lambda _, *given: mma(chip.atoms[0], *given))
    wrong = mishaps.with_wrong_sums(chip)
    with pytest.raises(CaseFailure, match="values differ") as raised:
        warp_product(wrong, wrong.atoms[0]).trial(wrong).run(simulated("sm_80"))
    assert [len(raised.value.facts[key].split()) for key in ("got", "expected")] == [128, 128]


def test_a_case_fails_without_its_instruction():
    chip = named_chip("sm_80")
    with pytest.raises(CaseFailure, match="no instruction like wgmma"):
        warp_product(chip, chip.atoms[0])._replace(instruction="wgmma").trial(chip)


@pytest.mark.parametrize("name", ["schedule/reduction-split", "routine/scan-in-parts"])
def test_a_case_fails_if_it_takes_another_path(monkeypatch, name):
    monkeypatch.setattr(graphs.Draws, "__call__", lambda self, *shape: self.rng.random((1, 8)))
    with pytest.raises(CaseFailure, match="did not take the path that it is named for, but "):
        cases_of(simulated("gfx942"))[name].prepare()


def test_chosen_cases_pass_in_the_simulator(fusewright):
    only = "--only copy --only 'atom/16x16x16-f16*' --only schedule/softmax"
    status, out, err = fusewright(f"check --target gfx942 --simulate --jobs 1 {only}")
    assert (status, err) == (0, "") and "Checking gfx942 on the simulator: 6 cases." in out
    assert report()["all_passed"] and report()["counts"] == {"passed": 6}
    assert report()["chip"]["lanes"] == 64 and report()["versions"]["llvm"]
    assert report()["cases"]["schedule/softmax"]["kernels"][0]["config"].startswith("Reduction(")


@pytest.mark.slow
def test_programs_run_and_kernels_are_timed_beside_the_roofline(fusewright):
    status, out, _ = fusewright("check --target cpu --only speed --only program")
    assert status == 0 and "roofline" in out, out
    speeds = {name: each.get("speed") for name, each in report()["cases"].items()}
    assert speeds["speed/copy"]["bound"] == "memory"
    assert speeds["speed/gemm-f32"]["bound"] == "f32 FMA"


def test_no_mishap_loses_the_report_or_another_case(fusewright, monkeypatch):
    monkeypatch.setattr(check, "cases_of", mishaps.catalog)
    monkeypatch.setenv("HUB_TOKEN", "hf_0123456789")
    only = "--only build --only 'run/[fcehl]*'"
    status, out, err = fusewright(f"check --target cpu --jobs 1 --timeout 2 {only}")
    assert status == 1 and "4 of 6 cases failed; please attach fusewright-check.json" in err
    assert statuses() == {
        "build/crash": "crashed",
        "run/first": "passed",
        "run/crash": "crashed",
        "run/error": "failed",
        "run/hang": "hung",
        "run/last": "passed",
    }
    crash, error, hang = (report()["cases"][f"run/{each}"] for each in ("crash", "error", "hang"))
    assert "Segmentation fault" in crash["problem"] and "in segfault" in crash["log"]
    assert crash["known"] == "before" and "in run" in hang["log"]
    assert crash["again"] == "fusewright check --target cpu --only run/crash"
    assert error["problem"] == "OSError: x.so on <host>: <secret>"
    for text in (out, json.dumps(report())):
        assert "hf_0" not in text and f"{Path.home()}/" not in text
        assert str(Path(mishaps.__file__).parent) not in text


def test_ctrl_c_leaves_the_report_so_far(fusewright, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(check, "cases_of", mishaps.catalog)
    status, out, err = fusewright("check --target cpu --simulate --jobs 1 --only 'run/[fiu]*'")
    assert (status, err) == (130, "") and "Wrote fusewright-check.json" in out
    assert list(statuses().values()) == ["passed", "running", "not run"]
    assert not report()["all_passed"]


@pytest.mark.gpu
def test_a_gpus_fault_and_a_wrong_layout_spoil_no_other_case(fusewright, monkeypatch):
    monkeypatch.setattr(check, "cases_of", mishaps.gpu_catalog)
    assert fusewright("check --jobs 1")[0] == 1
    assert statuses() == {"gpu/layout": "failed", "gpu/fault": "failed", "gpu/sound": "passed"}
    assert "driver failed" in report()["cases"]["gpu/fault"]["problem"]


def test_text_names_nobody(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "rig.lab.example")
    text = f"""File "/mnt/My Work/lib/a.py", File "{graphs.__file__}" /home/Ann Lee/.cache/b
        ann@rig rig.lab.example cannot load /opt/private/c.so for atom/dot2-f16"""
    assert anonymous(text).split() == [
        *("File", '"a.py",', "File", '"fusewright/tools/check/graphs.py"', "b", "<user>@<host>"),
        *("<host>", "cannot", "load", "c.so", "for", "atom/dot2-f16"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o nowhere/report.json", "cannot write nowhere/report.json"),
        ("-o .", "it is not a regular file"),
        ("--target cpu --only atom/nothing", "no case of this target matches 'atom/nothing'"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(fusewright, options, message):
    status, out, err = fusewright(f"check {options}")
    assert (status, out) == (1, "") and message in err
    assert not Path("fusewright-check.json").exists()


def test_without_a_gpu_it_says_so(fusewright):
    try:
        find_gpu("auto")
    except DeviceError:
        status, out, err = fusewright("check")
        assert (status, out) == (1, "") and "no NVIDIA GPU can be used" in err
    else:
        pytest.skip("needs a machine without a GPU")


def test_the_cases_can_be_listed(fusewright):
    status, out, _ = fusewright("check --target sm_120 --simulate --list --only '*scaled*e2m1'")
    assert status == 0 and "atom/scaled-16x8x64-e2m1-e2m1" in out.split()
    assert not Path("fusewright-check.json").exists()
