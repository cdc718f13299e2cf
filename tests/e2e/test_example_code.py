"""The machine code of the examples, at sizes that matter."""

import re

import flash_attention
import gemm
import gemm_w4a8
import grouped_gemm
import numpy as np
import persistent_gemm
import pytest
import rmsnorm_int8
import softmax
import transpose
import vector_add
from ml_dtypes import bfloat16

from fusewright.session.kernels.decorators import KernelCall
from tests.language.tile.harness import CHIPS
from tests.support import amd_code, ptxas

SIDE = 4096
HALVES, BYTES = np.empty((SIDE, SIDE), np.float16), np.empty((SIDE, SIDE), np.int8)
FLOATS, HEADS = np.empty((SIDE, SIDE), np.float32), np.empty((2, 32, 8192, 128), bfloat16)
EXAMPLES = {
    "vector_add": (vector_add.add, [HALVES[0]] * 3),
    "transpose": (transpose.transpose, [FLOATS] * 2),
    "softmax": (softmax.softmax, [HALVES] * 2),
    "rmsnorm_int8": (rmsnorm_int8.rmsnorm_int8, [HALVES, HALVES[0], BYTES, FLOATS[0]]),
    "gemm": (gemm.gemm, [HALVES] * 3),
    "persistent_gemm": (persistent_gemm.persistent_gemm, [HALVES] * 3),
    "gemm_w4a8": (
        gemm_w4a8.gemm_w4a8,
        [BYTES, FLOATS[0], BYTES[:, : SIDE // 2], HALVES[:, :32], HALVES],
    ),
    "grouped_gemm": (
        grouped_gemm.grouped_gemm,
        [HALVES, np.empty(9, np.int32), HALVES.reshape(8, -1, SIDE), HALVES[:, :512]],
    ),
    "flash_attention": (flash_attention.attention, [HEADS] * 4),
}
PRODUCTS = {"gemm", "persistent_gemm", "gemm_w4a8", "grouped_gemm", "flash_attention"}


@pytest.fixture
def assembly(monkeypatch):
    """Compiles an example's launch in place of running it."""
    codes = []
    monkeypatch.setattr(
        KernelCall, "__call__", lambda launch, *a, **k: codes.append(launch.compile(*a, **k))
    )

    def of(name, chip):
        function, arrays = EXAMPLES[name]
        function(*arrays, target=chip)
        return codes.pop().assembly

    return of


@pytest.mark.parametrize("name", EXAMPLES)
def test_on_hopper(assembly, name):
    ptx = assembly(name, "sm_90")
    assert ptxas.assemble(ptx, "sm_90").stack == 0  # it also fails on serialised wgmma
    if name in PRODUCTS:
        assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx
        assert "mma.sync" not in ptx
    else:
        assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx)


@pytest.mark.parametrize(
    ("name", "loop"),
    [
        ("gemm", ["BAR", *["HGMMA"] * 4, "wait 0x1"]),
        ("flash_attention", ["BAR", *["HGMMA"] * 16, "wait 0x1", *["MUFU.EX2"] * 66, "wait 0x0"]),
    ],
)
def test_hopper_s_main_loop_has_one_barrier_and_products_in_flight(assembly, name, loop):
    code = ptxas.disassemble(assembly(name, "sm_90"), "sm_90")
    found = (re.search(r"^BAR|HGMMA|MUFU.EX2|DEPBAR.* (0x\d)", line) for line in code)
    events = [f"wait {each[1]}" if each[1] else each[0] for each in found if each]
    start = max(n for n, event in enumerate(events) if event == "BAR")
    assert events[start : start + len(loop)] == loop
    assert all("STG.E.128" in line for line in code if "STG" in line)


def test_producers_give_their_registers_away_and_need_one_barrier(assembly):
    ptx = assembly("persistent_gemm", "sm_90")
    assert ptxas.assemble(ptx, "sm_90").registers == (2 * 232 + 40) // 3
    found = (re.search(r"^BAR|USETMAXREG.*0x\w+|HGMMA", x) for x in ptxas.disassemble(ptx, "sm_90"))
    events = [each[0].split()[-1] for each in found if each]
    assert events == ["BAR", hex(232), *["HGMMA"] * 4, hex(40)]


@pytest.mark.parametrize("name", sorted(PRODUCTS))
def test_on_ampere(assembly, name):
    ptx = assembly(name, "sm_80")
    assert ptxas.assemble(ptx, "sm_80").stack == 0
    assert all(word in ptx for word in ("cp.async.cg", "ldmatrix", "mma.sync"))


@pytest.mark.each_once
@pytest.mark.parametrize("chip", [chip for chip in CHIPS if chip.startswith("gfx")])
@pytest.mark.parametrize("name", EXAMPLES)
def test_on_amd(assembly, name, chip):
    code = assembly(name, chip)
    assert amd_code.resources(code).scratch == 0
    assert re.search(r"(global|buffer)_load\w*(dwordx4|b128)", code)
    assert bool(re.search("v_mfma|v_wmma", code)) == (name in PRODUCTS)
