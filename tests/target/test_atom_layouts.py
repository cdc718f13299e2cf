"""NVIDIA's lane layouts against those of tensor-layouts."""

import itertools

import pytest

from fusewright.lang import Layout
from fusewright.language.tile.partitions import Partition
from fusewright.target.nvidia.chips import GENERATIONS

atoms_nv = pytest.importorskip("tensor_layouts.atoms_nv", reason="pip install tensor-layouts")

CHIPS = [generation.chip for generation in GENERATIONS.values()]
ATOMS = list(dict.fromkeys(atom for chip in CHIPS[1:] for atom in chip.atoms))  # not sm_75
GROUP_ATOMS = list(dict.fromkeys(atom for chip in CHIPS for atom in chip.group_atoms))
THEIRS = {each.ptx: each for each in vars(atoms_nv).values() if isinstance(each, atoms_nv.MMAAtom)}


def table(layout, lanes, values):
    return [layout(*place) for place in itertools.product(range(lanes), range(values))]


@pytest.mark.parametrize("atom", ATOMS, ids=lambda atom: atom.name)
def test_warp_atoms(atom):
    theirs = THEIRS[atom.name.replace("u8", "s8")]  # it lists only signed bytes
    assert (atom.m, atom.n, atom.k) == theirs.shape_mnk
    for ours, other in zip(
        (atom.a, atom.b, atom.c), (theirs.a_layout, theirs.b_layout, theirs.c_layout), strict=True
    ):
        sizes = [mode.size for mode in ours.modes]
        assert sizes == [mode.size for mode in Layout(other.shape).modes]
        assert table(ours, *sizes) == table(other, *sizes)


@pytest.mark.parametrize("atom", GROUP_ATOMS, ids=lambda atom: atom.name)
@pytest.mark.parametrize("columns", [8, 48, 256])
def test_group_accumulators(atom, columns):
    """An operand in registers is laid out as the warp's atom has it, which is checked above."""
    assert atom.warp in ATOMS
    tiled = Partition("C", atom.warp, Layout((atom.warps, 1))).layout_tv((atom.m, columns))
    ours = table(lambda thread, n: tiled(thread, n % 4, 0, n // 4), 128, columns // 2)
    assert ours == table(atoms_nv.gmma_c_layout(columns), 128, columns // 2)
