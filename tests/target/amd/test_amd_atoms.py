"""The table of chips, and the atoms' layouts against formulas and an outside library."""

import itertools

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.layout import Layout
from fusewright.errors import KernelError
from fusewright.language.tracer import tracing
from fusewright.simulator import simulate
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.chips import named_chip
from tests.target.machines import sink, source


def places(layout, lanes, rows):
    """The row and the column of each lane's each value."""
    lane, value = np.indices((lanes, layout.size // lanes))
    column, row = np.divmod(layout(lane, value), rows)
    return lane, value, row, column


@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx950"])
def test_mfma_layouts_match_their_formulas(name):
    for atom in named_chip(name).atoms:
        lane, value, row, k = places(atom.a, 64, atom.m)
        assert atom.a == atom.b and (row == lane % atom.m).all()
        assert (k == lane // atom.m * value.shape[1] + value).all()
        lane, value, row, column = places(atom.c, 64, atom.m)
        assert (column == lane % atom.n).all()
        if atom.operand is DType.F64:
            assert (row == 4 * value + lane // 16).all()
        else:
            assert (row == 8 * (value // 4) + 4 * (lane // atom.n) + value % 4).all()


def test_rdna3_repeats_operands_and_interleaves_rows():
    for atom in named_chip("gfx1100").atoms:
        lane, value, row, k = places(atom.a, 32, 16)
        assert atom.a == atom.b and (row == lane % 16).all() and (k == value).all()
        lane, value, row, column = places(atom.c, 32, 16)
        assert (column == lane % 16).all() and (row == 2 * value + lane // 16).all()


@pytest.mark.parametrize("name", ["gfx1201", "gfx1250"])
def test_gfx12_splits_operands_and_rows_between_half_waves(name):
    for atom in named_chip(name).atoms:
        lane, value, row, k = places(atom.a, 32, 16)
        assert atom.a == atom.b and (row == lane % 16).all()
        run = min(16 // atom.operand.bytes, atom.k // 2)
        assert (k == value // run * 2 * run + lane // 16 * run + value % run).all()
        lane, value, row, column = places(atom.c, 32, 16)
        assert (column == lane % 16).all() and (row == 8 * (lane // 16) + value).all()


@pytest.mark.parametrize("name", ["gfx950", "gfx1250"])
def test_scaled_layouts_match_their_formulas(name):
    """Whatever the format, groups of lanes take turns to hold 16 bytes, as in Triton's layouts."""
    chip = named_chip(name)
    for atom in chip.scaled_atoms:
        assert atom.c == next(each.c for each in chip.atoms if each.m == atom.m)
        for layout, kind, scales in zip((atom.a, atom.b), atom.formats, atom.scales, strict=True):
            lane, value, row, k = places(layout, chip.lanes, atom.m)
            run, group, groups = 128 // kind.bits, lane // atom.m, chip.lanes // atom.m
            assert (row == lane % atom.m).all()
            assert (k == (value // run * groups + group) * run + value % run).all()
            row, block, chosen = np.indices((atom.m, atom.k // 32, len(atom.scale_sets)))
            by_lane, by_byte = (block, chosen) if name == "gfx950" else (chosen, block)
            assert (scales(row, block, chosen) == 4 * (row + atom.m * by_lane) + by_byte).all()


def fastest_first(layout):
    """That library lists the parts of an AMD mode slowest first, unlike CuTe."""
    shape, stride = (
        tuple(mode if isinstance(mode, int) else mode[::-1] for mode in nested)
        for nested in (layout.shape, layout.stride)
    )
    return Layout(shape, stride)


@pytest.mark.parametrize(
    ("name", "mnemonic", "theirs", "operands"),
    [
        ("gfx942", "v_mfma_f32_16x16x16_f16", "CDNA3_16x16x16_F32F16F16_MFMA", "c"),
        ("gfx942", "v_mfma_f32_32x32x8_bf16", "CDNA3_32x32x8_F32BF16BF16_MFMA", "c"),
        ("gfx942", "v_mfma_f32_32x32x2_f32", "CDNA_32x32x2_F32F32F32_MFMA", "c"),
        ("gfx942", "v_mfma_i32_16x16x32_i8", "CDNA3_16x16x32_I32I8I8_MFMA", "c"),
        ("gfx942", "v_mfma_f32_32x32x16_fp8_bf8", "CDNA3_32x32x16_F32F8BF8_MFMA", "c"),
        ("gfx950", "v_mfma_f32_16x16x32_f16", "CDNA3P_16x16x32_F32F16F16_MFMA", "c"),
        ("gfx950", "v_mfma_i32_32x32x32_i8", "CDNA3P_32x32x32_I32I8I8_MFMA", "c"),
        ("gfx1201", "v_wmma_f32_16x16x16_f16", "RDNA3_16x16x16_F32F16F16_WMMA", "abc"),
        ("gfx1201", "v_wmma_i32_16x16x16_iu8", "RDNA3_16x16x16_I32I8I8_WMMA", "abc"),
        ("gfx1250", "v_wmma_f32_16x16x32_f16", "RDNA4_16x16x32_F32F16F16_WMMA", "c"),
    ],
)
def test_layouts_are_those_of_tensor_layouts(name, mnemonic, theirs, operands):
    """Its MFMA operands leave out most of `k`, and each of its WMMA atoms has gfx12's layout."""
    atoms_amd = pytest.importorskip("tensor_layouts.atoms_amd", reason="pip install tensor-layouts")
    chip = named_chip(name)
    atom = next(atom for atom in chip.atoms if atom.name == mnemonic)
    assert getattr(atoms_amd, theirs).shape_mnk == (atom.m, atom.n, atom.k)
    for operand in operands:
        wanted = fastest_first(getattr(getattr(atoms_amd, theirs), f"{operand}_layout"))
        got = getattr(atom, operand)
        assert np.array_equal(places(got, chip.lanes, atom.m), places(wanted, chip.lanes, atom.m))


def test_only_gfx942_multiplies_fnuz_and_it_multiplies_no_other_flavour():
    for name, architecture in ARCHITECTURES.items():
        operands = itertools.chain(*(atom.operands for atom in architecture.atoms))
        float8 = {dtype for dtype in operands if dtype.is_float and dtype.bits == 8}
        assert float8 == set(architecture.float8)
        assert all(dtype.is_fnuz == (name == "gfx942") for dtype in float8)


def test_the_simulator_checks_that_half_waves_agree():
    chip = named_chip("gfx1100")
    with tracing("product", chip, blocks=1, threads=32) as trace:
        at = lang.thread()
        a = source(DType.F16, 512).load(at * 16, 16)
        sink(DType.F32, 256).store(at * 8, lang.mma(chip.atoms[0], a, a, 0))
    matrix = np.arange(256).reshape(16, 16) % 7
    a, c = np.tile(matrix.astype(np.float16).ravel(), 2), np.zeros(256, np.float32)
    simulate(trace.kernel, [a, c])
    _, _, row, column = places(chip.atoms[0].c, 32, 16)
    assert (c.reshape(32, 8) == (matrix @ matrix.T)[row, column]).all()
    a[20 * 16] += 1
    with pytest.raises(KernelError, match=r"thread 20 .* differs from another lane"):
        simulate(trace.kernel, [a, c])
