import itertools
import os

import pytest

from fusewright.core.dtypes import DType
from fusewright.errors import InputError
from fusewright.target.chips import host_cpu, named_chip
from fusewright.target.cpu.chips import usable_cores
from tests.target.machines import AARCH64, AVX2, AVX512, SSE2


def test_vector_width_follows_the_features():
    assert [chip.vector_bytes for chip in (AVX512, AVX2, SSE2, AARCH64)] == [64, 32, 16, 16]
    assert (host_cpu().lanes, host_cpu().max_threads) == (1, 1)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"jobs/cpu.max": "400000 100000\n", "jobs/mine/cpu.max": "800000 100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "10000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_quota_limits_the_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": "0::/jobs/mine\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("name", "message"),
    [("gfx906", "no chip named .gfx906.*gfx942, gfx950"), ("sm_91", "sm_89, sm_90")],
)
def test_other_chips_are_refused(name, message):
    with pytest.raises(InputError, match=message):
        named_chip(name)


def test_each_generation_has_its_atoms():
    chips = map(named_chip, ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100"])
    counts = [(len(chip.atoms), len(chip.group_atoms)) for chip in chips]
    assert counts == [(5, 0), (6, 0), (10, 0), (10, 10), (10, 0)]


def test_8_bit_layouts_match_their_formulas():
    for atom, lane in itertools.product(named_chip("sm_89").atoms[2:], range(32)):
        group, run = lane >> 2, lane % 4 * 4
        for i in range(16):
            row = group if i < 4 or 8 <= i < 12 else group + 8
            assert divmod(atom.a(lane, i), atom.m) == (run + (i & 3) + 16 * (i >= 8), row)
        for i in range(8):
            assert divmod(atom.b(lane, i), atom.n) == (run + (i & 3) + 16 * (i >= 4), group)


def test_16_bit_layouts_match_their_formulas():
    atoms = named_chip("sm_80").atoms[:2]
    assert [atom.operand for atom in atoms] == [DType.F16, DType.BF16]
    for atom, lane in itertools.product(atoms, range(32)):
        group, pair = lane >> 2, lane % 4 * 2
        for i in range(8):
            row = group if i < 2 or 4 <= i < 6 else group + 8
            assert divmod(atom.a(lane, i), atom.m) == (pair + (i & 1) + 8 * (i >= 4), row)
        for i in range(4):
            assert divmod(atom.b(lane, i), atom.n) == (pair + (i & 1) + 8 * (i >= 2), group)
            assert divmod(atom.c(lane, i), atom.m) == (pair + (i & 1), group + 8 * (i >= 2))
