"""Each way into and out of shared memory by itself, in the simulator and on a GPU."""

import re

import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Access
from fusewright.language.memory import parameter
from fusewright.language.tracer import tracing
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from fusewright.tools.check.copies import copy_cases
from tests.runtime.plans import doubling_by_tiles
from tests.support import ptxas
from tests.target.machines import (
    WARP_MACHINES,
    assert_passes,
    machine_named,
)


@pytest.fixture(params=WARP_MACHINES)
def machine(request):
    return machine_named(request.param)


@pytest.mark.parametrize("name", [case.name for case in copy_cases(named_chip("sm_90"))])
def test_a_copy_moves_the_right_bytes(machine, name):
    case = next((each for each in copy_cases(machine.chip) if each.name == name), None)
    if case is None:
        pytest.skip("needs this kind of copy")
    assert_passes(machine, case.prepare())


@pytest.mark.parametrize("machine_name", ["sm_120", "sm_121"])
def test_a_bulk_copy_is_no_call_into_the_driver(machine_name):
    chip = named_chip("sm_120")
    with tracing("run", chip, blocks=1, threads=32) as trace:
        x = parameter("x", DType.F32, 128, Access.READ)
        tile, arrived = lang.shared("tile", DType.F32, 128), lang.Signals("arrived", 1)
        with lang.when(lang.thread().eq(0)):
            arrived.init(0)
            arrived.copy(0, [lang.Transfer(tile, 0, x, 0, 128)], cache=lang.Cache.STREAM)
        arrived.wait(0)
    for code in generate([trace.kernel, doubling_by_tiles(chip).launches[0].kernel], chip):
        instructions = "\n".join(ptxas.disassemble(code.assembly, machine_name))
        assert re.search("UBLKCP|UTMALDG", instructions) and "CALL" not in instructions
