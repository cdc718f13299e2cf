"""Each product gives the right sum in the simulator, and is one instruction."""

import re

import ml_dtypes
import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel.printer import show
from fusewright.lang import Format, ScaleSet
from fusewright.runtime.targets import Target
from fusewright.target.chips import named_chip
from fusewright.tools.check.atoms import fragments, packed_dot, scaled_kernel, warp_product
from tests.target.amd.amd_support import compiled, count, every_chip, listing_of, simulated


@every_chip
def test_each_atom_multiplies_and_is_its_instruction(name):
    chip = named_chip(name)
    for atom in chip.atoms:
        exercise = warp_product(chip, atom)
        exercise.trial(chip).run(Target(chip, simulate=True))
        kernel = exercise.kernel
        if atom.is_fma:  # four sums, of four registers each; a `c` marks the short encoding
            dots = re.findall(r"(v_dot\d)c?(_[a-z]32_[a-z]\d+)", listing_of(name, kernel))
            assert [*map("".join, dots)] == [atom.name] * 16
            continue
        (line,) = re.findall(r"v_(?:mfma|wmma).*", listing_of(name, kernel))
        assert line.split()[0] == atom.name
        if atom.name.endswith("iu8"):  # these modifiers say which operands are signed
            signs = ",".join(str(int(dtype.is_signed)) for dtype in atom.operands)
            assert line.split()[5:] == ([] if signs == "0,0" else [f"neg_lo:[{signs},0]"])


def dealt_to_lanes(matrix, kind, lanes):
    """The groups of lanes take turns to hold 16 bytes of a row."""
    if kind is Format.E2M1:
        nibbles = matrix.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        stored = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    else:
        stored = matrix.astype(kind.dtype.numpy)
    return stored.reshape(len(matrix), -1, lanes // len(matrix), 16).transpose(2, 0, 1, 3)


def scale_registers(name, scales, chosen):
    """The bytes that are not selected hold NaN."""
    rows, blocks = scales.shape
    if name == "gfx950":
        registers = np.full((blocks, rows, 4), 255, np.uint8)
        registers[..., chosen.value] = scales.T
    else:
        registers = np.full((2, rows, 4), 255, np.uint8)
        registers[chosen.value] = scales
    return registers


def scaled_cases(name):
    """Every atom, while the selectors go through all their values."""
    for turn, atom in enumerate(named_chip(name).scaled_atoms):
        sets = atom.scale_sets
        yield atom, (sets[turn % len(sets)], sets[turn // 2 % len(sets)])


@pytest.mark.parametrize("name", ["gfx950", "gfx1250"])
def test_scaled_products_apply_each_blocks_scale(name):
    lanes, rng = named_chip(name).lanes, np.random.default_rng(0)
    for atom, sets in scaled_cases(name):
        a, b = rng.choice([-6, -1.5, 0, 0.5, 1, 2, 3, 4], (2, atom.m, atom.k))
        scales = rng.integers(125, 130, (2, atom.m, atom.k // 32))
        operands = [dealt_to_lanes(x, f, lanes) for x, f in zip((a, b), atom.formats, strict=True)]
        registers = [scale_registers(name, *each) for each in zip(scales, sets, strict=True)]
        factors = np.repeat(2.0 ** (scales - 127), 32, axis=2)
        wanted = fragments(1 + (a * factors[0]) @ (b * factors[1]).T, atom.c, lanes)
        got = simulated(scaled_kernel(named_chip(name), atom, sets), *operands, *registers)
        assert got.tolist() == wanted.ravel().tolist()


def test_scaled_mfma_encodes_its_formats_and_selectors():
    codes, shapes = {Format.E4M3: 0, Format.E5M2: 1, Format.E2M1: 4}, set()
    for atom, (first, second) in scaled_cases("gfx950"):
        text = listing_of("gfx950", scaled_kernel(named_chip("gfx950"), atom, (first, second)))
        (line,) = re.findall(rf"{atom.name} .*", text)
        fields = {"op_sel": "[0,0,0]", "cbsz": "0", "blgp": "0"}
        fields |= dict(re.findall(r"(\w+):(\[\d,\d,\d\]|\d)", line))
        assert [int(fields[key]) for key in ("cbsz", "blgp")] == [codes[f] for f in atom.formats]
        assert fields["op_sel"] == f"[{first.value & 1},{second.value & 1},0]"
        assert fields["op_sel_hi"] == f"[{first.value >> 1},{second.value >> 1},0]"
        shapes.add((atom.m, atom.n, atom.k))
    assert shapes == {(16, 16, 128), (32, 32, 64)}


def test_scaled_wmma_encodes_its_formats_and_selectors():
    codes = {Format.E5M2: "BF8", Format.E2M1: "FP4"}
    for atom, sets in scaled_cases("gfx1250"):
        text = listing_of("gfx1250", scaled_kernel(named_chip("gfx1250"), atom, sets))
        (line,) = re.findall(rf"{atom.name} .*", text)
        sides = list(zip("ab", atom.formats, sets, strict=True))
        wanted = {f"matrix_{x}_fmt:MATRIX_FMT_{codes[f]}" for x, f, _ in sides if f in codes}
        wanted |= {f"matrix_{x}_scale:MATRIX_SCALE_ROW1" for x, _, s in sides if s.value}
        assert set(re.findall(r"matrix_\S+", line)) == wanted


@pytest.mark.parametrize(("name", "chosen"), [("gfx1250", ScaleSet.THIRD), ("gfx950", 4)])
def test_a_selector_out_of_range_is_refused(name, chosen):
    with pytest.raises(KernelError, match=r"one of ScaleSet\.FIRST"):
        scaled_kernel(named_chip(name), named_chip(name).scaled_atoms[0], (ScaleSet.FIRST, chosen))


def test_another_chips_product_never_reaches_llvm():
    newer, first = named_chip("gfx950"), (ScaleSet.FIRST, ScaleSet.FIRST)
    with pytest.raises(KernelError, match="gfx942 has no v_mfma_scale"):
        scaled_kernel(named_chip("gfx942"), newer.scaled_atoms[0], first)
    scaled = scaled_kernel(named_chip("gfx950"), newer.scaled_atoms[0], first)
    assert "ScaledMma(atom=v_mfma_scale_f32_16x16x128_f8f6f4, " in show(scaled)
    ocp = next(atom for atom in newer.atoms if atom.operand is DType.F8E4M3)
    for kernel in (scaled, warp_product(newer, ocp).kernel, packed_dot(newer, DType.BF16).kernel):
        with pytest.raises(KernelError, match="gfx942 has no"):
            compiled("gfx942", kernel)


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)
@every_chip
def test_dot2_is_one_instruction_where_the_chip_has_it(name, dtype):
    chip = named_chip(name)
    kernel, inputs, (wanted,), _ = packed_dot(chip, dtype)
    assert (simulated(kernel, *inputs) == wanted).all()
    dots = count(rf"v_(?:dual_)?dot2(?:a?c+)?_f32_{dtype}", listing_of(name, kernel))
    assert dots == (2 if dtype in chip.packed_dots else 0)


def test_dot2_takes_only_pairs_of_16_bit_floats():
    with pytest.raises(KernelError, match="pairs of float16 or bfloat16, not f32x4"):
        packed_dot(named_chip("gfx942"), DType.F32)
