"""Cases that go wrong in each way, which the check's own processes import."""

import ctypes
import os
import platform
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.language.tracer import tracing
from fusewright.tools.check.atoms import warp_product
from fusewright.tools.check.case import Case
from fusewright.tools.check.kernels import Exercise, kernel_case, sink
from fusewright.tools.check.values import conversions


@dataclass
class Doing:
    action: object

    def facts(self):
        return {"known": "before"}

    def run(self, target):
        self.action()
        return {}


def segfault():
    ctypes.string_at(0)


def blurt():
    raise OSError(f"{Path.home()}/work/x.so on {platform.node()}: {os.environ.get('HUB_TOKEN')}")


def interrupt():
    os.kill(os.getppid(), 2)
    time.sleep(600)


def catalog(target):
    actions = {"first": int, "crash": segfault, "error": blurt, "hang": partial(time.sleep, 600)}
    actions |= {"last": int, "interrupt": interrupt, "unreached": int}
    cases = [Case(f"run/{name}", partial(Doing, each)) for name, each in actions.items()]
    return {case.name: case for case in (Case("build/crash", segfault), *cases)}


def with_wrong_sums(chip):
    """A chip whose table has its first atom's two rows and two columns of sums the wrong way."""
    atom = chip.atoms[0]
    lane, value = ([step for _, step in mode.leaves] for mode in atom.c.modes)
    return replace(chip, atoms=(replace(atom, c=atom.c.with_strides([*lane, *value[::-1]])),))


def _astray(chip):
    with tracing("astray", chip, blocks=1, threads=chip.lanes) as trace:
        sink(DType.I32, 1).store(lang.thread().to(DType.I64) + (1 << 40), 1)
    return Exercise(trace.kernel, [], [np.ones(1)])


def gpu_catalog(target):
    chip, wrong = target.chip, with_wrong_sums(target.chip)
    cases = [
        kernel_case("gpu/layout", warp_product, wrong, wrong.atoms[0]),
        kernel_case("gpu/fault", _astray, chip),
        kernel_case("gpu/sound", conversions, chip, DType.F16),
    ]
    return {case.name: case for case in cases}
