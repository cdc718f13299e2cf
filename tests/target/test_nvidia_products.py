"""Turing's products, which are made of smaller instructions, and Blackwell's scaled ones."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.lang import Format, ScaleSet
from fusewright.runtime.targets import find_target
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from fusewright.tools.check.atoms import fragments, scaled_kernel, warp_product
from fusewright.tools.check.kernels import keep
from tests.support import ptxas
from tests.target.amd.amd_support import simulated, traced
from tests.target.machines import operand_names

TURING, BLACKWELL = named_chip("sm_75"), named_chip("sm_120")
every_turing_atom = pytest.mark.parametrize("atom", TURING.atoms, ids=operand_names)


@every_turing_atom
def test_a_turing_atom_is_the_fewest_instructions(atom):
    (code,) = generate([warp_product(TURING, atom).kernel], TURING)
    found = [x.split()[0] for x in ptxas.disassemble(code.assembly, "sm_75") if "MMA" in x]
    signs = ".".join("S8" if each.is_signed else "U8" for each in atom.operands)
    assert found == (["HMMA.1688.F32"] * 2 if atom.operand.is_float else [f"IMMA.8816.{signs}"] * 4)


@pytest.mark.gpu
@every_turing_atom
def test_a_turing_atom_multiplies_on_a_gpu(atom):
    warp_product(TURING, atom).trial(TURING).run(find_target("sm_75"))


def dealt_to_lanes(matrix, kind, *, is_mixed):
    """A quad has a row and the eighth after it. Its lanes take turns to hold a run along `k`."""
    run = 8 if is_mixed else 32 // kind.bits
    dealt = matrix.reshape(-1, 8, matrix.shape[1] // (4 * run), 4, run).transpose(1, 3, 2, 0, 4)
    if kind is not Format.E2M1:
        return dealt.astype(kind.dtype.numpy)
    nibbles = dealt.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def scale_registers(scales, chosen):
    """The lanes and the bytes that are not selected hold NaN."""
    registers, blocks = np.full((32, 4), 255, np.uint8), scales.shape[1]
    for row, own in enumerate(scales):
        registers[row % 8 * 4 + row // 8].reshape(-1, blocks)[chosen.value] = own
    return registers


def scaled_cases():
    """Every atom, while the selectors go through all their values."""
    for turn, atom in enumerate(BLACKWELL.scaled_atoms):
        sets = atom.scale_sets
        yield atom, (sets[(turn + 1) % len(sets)], sets[turn // 2 % len(sets)])


def test_scaled_products_apply_each_blocks_scale():
    rng = np.random.default_rng(0)
    for atom, sets in scaled_cases():
        a, b = (rng.choice([-6, -1.5, 0, 0.5, 1, 2, 3, 4], (rows, atom.k)) for rows in (16, 8))
        scales = [rng.integers(125, 130, (rows, atom.k // 32)) for rows in (16, 8)]
        is_mixed = atom.formats.count(Format.E2M1) == 1
        operands = [
            dealt_to_lanes(x, kind, is_mixed=is_mixed)
            for x, kind in zip((a, b), atom.formats, strict=True)
        ]
        left, right = (np.repeat(2.0 ** (each - 127), 32, axis=1) for each in scales)
        wanted = fragments(1 + (a * left) @ (b * right).T, atom.c, 32)
        kernel = scaled_kernel(named_chip("sm_120"), atom, sets)
        got = simulated(kernel, *operands, *map(scale_registers, scales, sets))
        assert got.tolist() == wanted.ravel().tolist()


@pytest.mark.parametrize("name", ["sm_120", "sm_121"])
def test_a_scaled_product_is_one_instruction_with_its_selectors(name):
    cases = list(scaled_cases())
    assert [atom.formats for atom, _ in cases] == list(itertools.product(Format, repeat=2))
    codes = generate([scaled_kernel(named_chip(name), *each) for each in cases], named_chip(name))
    for (atom, sets), code in zip(cases, codes, strict=True):
        assert f".target {name}a" in code.assembly
        selectors = re.findall(r"\{(\d), 0\}", code.assembly)
        assert selectors == [str(each.value * atom.k // 32) for each in sets]
        (line,) = (x for x in ptxas.disassemble(code.assembly, name) if "MMA" in x)
        types = ".".join(each.name for each in atom.formats)
        assert line.startswith(f"{'Q' if atom.k == 32 else 'O'}MMA.SF.168{atom.k}.F32.{types}.E8")


@pytest.mark.parametrize("formats", [(Format.E2M1, Format.E4M3), (Format.E4M3, Format.E2M1)])
def test_beside_bytes_each_nibble_goes_to_the_middle_of_a_byte(formats):
    """Constant fragments show what each register of the instruction gets."""
    atom = next(each for each in BLACKWELL.scaled_atoms if each.formats == formats)

    def counting(kind, count):
        codes = np.arange(count, dtype=np.uint8)
        stored = codes[::2] | codes[1::2] << 4 if kind is Format.E2M1 else codes
        return lang.join([lang.literal(int(x), DType.U8) for x in stored]).view(kind.dtype)

    def body():
        keep(lang.scaled_mma(atom, *map(counting, formats, (16, 8)), 0, (127, 127)))

    (code,) = generate([traced("sm_120", body)], BLACKWELL)
    known = dict(re.findall(r"mov.b32\s+(%r\d+), (\d+);", code.assembly))
    _, a, b = re.findall(r"\{(.*?)\}", re.search(r"mma\.sync.*", code.assembly)[0])[:3]
    for kind, registers, firsts in zip(formats, (a, b), ([0, 8, 4, 12], [0, 4]), strict=True):
        got = np.array([int(known[each]) for each in registers.split(", ")], "<u4").view(np.uint8)
        wanted = np.add.outer(firsts, range(4)).ravel() << (2 if kind is Format.E2M1 else 0)
        assert got.tolist() == wanted.tolist()


def test_an_earlier_chip_has_no_scaled_product():
    atom, sets = BLACKWELL.scaled_atoms[0], (ScaleSet.FIRST, ScaleSet.FIRST)
    with pytest.raises(KernelError, match=r"sm_100 has no mma.*block_scale"):
        scaled_kernel(named_chip("sm_100"), atom, sets)
    with pytest.raises(KernelError, match="sm_100 has no ScaledMma"):
        generate([scaled_kernel(named_chip("sm_120"), atom, sets)], named_chip("sm_100"))
