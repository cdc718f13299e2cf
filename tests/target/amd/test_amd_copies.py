"""Copies to LDS that pass no register: what they move, and what their waits let stay in flight."""

import re
from contextlib import nullcontext

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel.printer import show
from fusewright.runtime.targets import Target
from fusewright.target.amd.in_flight import spared_copies
from fusewright.target.chips import named_chip
from fusewright.tools.check.copies import tensor_copy, thread_copies
from tests.target.amd.amd_support import compiled, count, listing_of, simulated, traced
from tests.target.machines import sink, source

COPYING = ["gfx942", "gfx950", "gfx1250"]
COPIES = {
    ("gfx942", 1): r"buffer_load_dword .* lds",
    ("gfx950", 1): r"buffer_load_dword .* lds",
    ("gfx950", 4): r"buffer_load_dwordx4 .* lds",
    **{("gfx1250", n): rf"global_load_async_to_lds_b{32 * n} " for n in (1, 2, 4)},
}


def swizzled_copy(name, words, *, size=None, to=lambda thread: thread):
    """Neighbours swap their runs on the way, and every third thread gets zeros."""
    total = 2 * named_chip(name).lanes * words

    def body():
        tile, thread = lang.shared("tile", DType.U32, total), lang.thread()
        x = source(DType.U32, size or total)
        transfer = lang.Transfer(tile, to(thread) * words, x, (thread ^ 1) * words, words)
        lang.copy_async(transfer, thread % 3 > 0)
        lang.commit_copies()
        lang.await_copies()
        sink(DType.U32, total).store(
            thread * words, tile.load(total - words - thread * words, words)
        )

    return traced(name, body, waves=2)


@pytest.mark.parametrize(("name", "words"), COPIES)
def test_a_copy_is_one_instruction_and_gives_zeros_unless_valid(name, words):
    chip = named_chip(name)
    thread_copies(chip, words).trial(chip).run(Target(chip, simulate=True))
    text = listing_of(name, swizzled_copy(name, words))
    assert count(COPIES[name, words], text) == 1
    assert not count(r"ds_(write|store)|s_cbranch", text)
    assert re.search(r"(vmcnt\(0\)|s_wait_asynccnt 0x0)[\s\S]*s_barrier[\s\S]*ds_(read|load)", text)


def test_a_source_too_large_for_a_buffer_is_copied_through_a_pointer():
    code = compiled("gfx950", swizzled_copy("gfx950", 4, size=1 << 30))
    assert (
        "global_load_lds_dwordx4" in code.assembly and "__fusewright_zeros@rel32" in code.assembly
    )


def test_on_cdna_lanes_must_write_in_order():
    data = np.zeros(128, np.uint32)
    with pytest.raises(KernelError, match=r"thread 1 .* permute the source's offsets instead"):
        simulated(swizzled_copy("gfx942", 1, to=lambda thread: thread ^ 1), data)
    assert not simulated(swizzled_copy("gfx1250", 1, to=lambda thread: thread ^ 1), data[:64]).any()


def test_on_cdna_the_whole_wave_must_copy():
    def body():
        tile, x = lang.shared("tile", DType.U32, 64), sink(DType.U32, 64)
        with lang.when(lang.lane() < 32):
            lang.copy_async(lang.Transfer(tile, lang.lane(), x, lang.lane(), 1))

    with pytest.raises(KernelError, match="AsyncCopy"):
        simulated(traced("gfx942", body))


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [("gfx942", 4, "copies 4 bytes on gfx942"), ("gfx1201", 1, "no asynchronous copies")],
)
def test_a_copy_that_the_chip_lacks_is_refused(name, words, message):
    with pytest.raises(KernelError, match=message):
        swizzled_copy(name, words)
    with pytest.raises(KernelError, match=f"{name} (has no|cannot copy)"):
        compiled(name, swizzled_copy("gfx950" if name == "gfx942" else "gfx1250", words))


def pipeline(name, *, drains):
    """Four stages of two copies each. If it `drains`, the last trips commit empty batches."""
    lanes, trips = named_chip(name).lanes, 9

    def body():
        ring, x = lang.shared("ring", DType.U32, 16 * lanes), source(DType.U32)
        total = lang.Variable(lang.spread(0, DType.U32))

        def fetch(step):
            for half in range(2):
                at = half * 2 * lanes + lang.thread()
                to = step % 4 * 4 * lanes + at
                lang.copy_async(lang.Transfer(ring, to, x, step * 4 * lanes + at, 1))

        for step in range(3):
            fetch(step)
            lang.commit_copies()
        with lang.loop(0, trips) as step:
            lang.await_copies(2)
            total.set(total.get() + ring.load(step % 4 * 4 * lanes + (lang.thread() ^ lanes)))
            with lang.when(step + 3 < trips) if drains else nullcontext():
                fetch(step + 3)
            lang.commit_copies()
        lang.await_copies()
        sink(DType.U32).store(lang.thread(), total.get())

    return traced(name, body, waves=2)


@pytest.mark.parametrize("drains", [False, True])
@pytest.mark.parametrize("name", COPYING)
def test_a_pipeline_keeps_its_later_stages_in_flight(name, drains):
    kernel, lanes = pipeline(name, drains=drains), named_chip(name).lanes
    data = np.arange(1 << 16, dtype=np.uint32)
    wanted = data.reshape(-1, 4 * lanes)[:9].sum(0)[np.arange(2 * lanes) ^ lanes]
    assert simulated(kernel, data)[: 2 * lanes].tolist() == wanted.tolist()
    assert list(spared_copies(kernel).values()) == [(0 if drains else 4, 4), (0, 0)]
    waits = re.findall(r"vmcnt\((\d+)\)|s_wait_asynccnt 0x(\w+)", listing_of(name, kernel))
    # Neither the barrier nor the read of LDS adds a wait of its own.
    assert sorted(int("".join(each)) for each in waits) == [0] * (1 + drains) + [4]


def test_copies_in_loops_count_as_often_as_they_surely_run():
    def body():
        tile, x = lang.shared("tile", DType.U32, 64), source(DType.I32)
        for stop in (5, lang.block() + 5, 100):
            lang.commit_copies()
            with lang.loop(0, stop):
                lang.copy_async(lang.Transfer(tile, lang.lane(), source(DType.U32), x.load(0), 1))
            lang.commit_copies()
            lang.await_copies(1)

    counts = spared_copies(traced("gfx942", body, blocks=2))
    assert list(counts.values()) == [(5, 5), (0, 63), (63, 63)]


def box_kernel(name="gfx1250", **options):
    return tensor_copy(named_chip(name), **options).kernel


def test_a_tensor_copy_pads_rows_and_fills_with_zeros():
    kernel, inputs, (wanted,), _ = tensor_copy(named_chip("gfx1250"))
    assert simulated(kernel, *inputs).tolist() == wanted.ravel().tolist()
    assert "rows=8, stride=200, padding=8" in show(kernel)


def test_a_tensor_copy_is_one_instruction_with_its_descriptor():
    text = listing_of("gfx1250", box_kernel())
    order = r"tensor_load_to_lds s\[\d+:\d+\], s\[(\d+):\d+\]"
    order += r"[\s\S]*s_wait_tensorcnt 0x0[\s\S]*s_barrier"
    first = int(re.search(order, text)[1])
    words = {
        int(at) - first: int(n, 0) for at, n in re.findall(r"s_movk?_[bi]32 s(\d+), (\d\w*)", text)
    }
    two_bytes, padded, after_32_words, by_4_words = 1 << 16, 1 << 20, 4 << 22, 3 << 25
    assert words[0] == two_bytes | padded | after_32_words | by_4_words
    assert (words[1], words[4], words[5]) == (50 << 16, 8, 200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wait": lambda: None}, "is not awaited"),
        ({"start": lambda: lang.lane() // 16}, "thread 16 .* disagrees with lane 0"),
        ({"start": lambda: 4 * 200}, "out of bounds"),
        ({"padding": 1}, "a gap is a multiple of 4 bytes"),
        ({"name": "gfx1201"}, "gfx1201 has no tensor copies"),
    ],
)
def test_a_wrong_tensor_copy_is_reported(options, message):
    with pytest.raises(KernelError, match=message):
        simulated(box_kernel(**options), np.zeros(14 * 200, np.float16))
