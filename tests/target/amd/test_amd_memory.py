"""The instructions, cache bits and waits of loads, stores, atomics and barriers."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Access
from fusewright.lang import Cache
from fusewright.language.memory import parameter
from fusewright.target.chips import named_chip
from fusewright.target.compile import lower
from tests.support.amd_code import resources
from tests.target.amd.amd_support import (
    compiled,
    count,
    every_chip,
    listing,
    listing_of,
    per_chip,
    simulated,
    traced,
)
from tests.target.machines import sink, source

CACHE_BITS = r"\b(?:sc0|sc1|nt|glc|slc|dlc|th:\w+|scope:\w+)"


def cache_bits(instruction, text):
    lines = re.findall(rf"{instruction}.*", text)
    (bits,) = {" ".join(re.findall(CACHE_BITS, line)) for line in lines}
    return bits


@every_chip
def test_global_and_shared_accesses_have_128_bits(name):
    def body():
        tile, at = lang.shared("tile", DType.F16, 2048), lang.thread() * 16
        tile.store(at, source(DType.F16).load(at, 16, alignment=8), alignment=8)
        sink(DType.F16).store(at, tile.load(at ^ 512, 16, alignment=8), alignment=8)

    code = compiled(name, traced(name, body, waves=2))
    accesses = re.findall(r"^\t((?:global|ds)_\w+)", code.assembly, re.M)
    assert len(accesses) == 8 and all(each.endswith(("x4", "b128")) for each in accesses)
    assert resources(code.binary).lds == 4096


def copying(name, cache, *, guarded, size=256):
    def body():
        x, y, at = source(DType.F32, size), sink(DType.F32, size), lang.thread() * 4
        kept = lang.Variable(lang.spread(0, DType.F32, 4))
        with lang.when(lang.thread() < 9 if guarded else lang.block() < 9):
            kept.set(x.load(at, 4, alignment=4, cache=cache))
        with lang.when(lang.thread() < 20 if guarded else lang.block() < 9):
            y.store(at, kept.get() + 1, alignment=4, cache=cache)

    return traced(name, body)


@pytest.mark.parametrize("cache", Cache)
@every_chip
def test_pointers_and_buffers_carry_the_same_cache_bits(name, cache):
    wanted = {
        Cache.DEFAULT: "",
        Cache.STREAM: per_chip(
            name, "nt", "slc dlc", "th:TH_LOAD_NT", gfx90a="glc slc", gfx1030="slc"
        ),
        Cache.COHERENT: per_chip(
            name, "sc1", "glc", "scope:SCOPE_DEV", gfx90a="glc", gfx1030="glc dlc"
        ),
    }[cache]
    pointers, buffers = (listing_of(name, copying(name, cache, guarded=g)) for g in (False, True))
    assert cache_bits("global_load", pointers) == cache_bits("buffer_load", buffers) == wanted
    assert cache_bits("global_store", pointers) == cache_bits("buffer_store", buffers)


@every_chip
def test_guarded_accesses_need_no_branch(name):
    kernel = copying(name, Cache.DEFAULT, guarded=True)
    x = np.arange(256, dtype=np.float32)
    assert simulated(kernel, x).tolist() == [*(x[:36] + 1), *[1] * 44, *[0] * 176]
    text = listing_of(name, kernel)
    assert count(r"buffer_(load|store)_(dwordx4|b128)", text) == 2 and "exec" not in text
    plain = replace(named_chip(name), buffer_accesses=False)
    huge = copying(name, Cache.DEFAULT, guarded=True, size=1 << 29)
    assert "buffer" not in lower(kernel, plain) + lower(huge, named_chip(name))


@pytest.mark.parametrize("fill", [1.0, -0.0])
def test_a_guard_whose_other_value_is_not_zero_keeps_its_branch(fill):
    def body():
        kept = lang.Variable(lang.spread(0, DType.F32))
        with lang.when(lang.thread() > 50):
            kept.set(lang.spread(fill, DType.F32))
        other = lang.Variable(lang.spread(fill, DType.F32))
        for variable in (kept, other):
            with lang.when(lang.thread() < 9):
                variable.set(source(DType.F32).load(lang.thread()))
            sink(DType.F32).store(lang.thread(), variable.get())

    assert "buffer" not in listing("gfx942", body)


@pytest.mark.parametrize("cache", [Cache.DEFAULT, Cache.STREAM])
@every_chip
def test_a_guarded_atomic_is_a_buffer_instruction_with_its_policy(name, cache):
    def body():
        total = sink(DType.I32, 1)
        with lang.when(lang.thread() < 9):
            lang.atomic_max(total, 0, lang.thread(), cache=cache)

    assert simulated(traced(name, body)).tolist() == [8]
    streaming = per_chip(name, "nt", "slc", "th:TH_ATOMIC_NT", gfx90a="slc")
    wanted = streaming if cache is Cache.STREAM else ""
    wanted += per_chip(name, "", "", " scope:SCOPE_DEV")
    assert cache_bits("buffer_atomic_(?:smax|max_i32)", listing(name, body)) == wanted.strip()


@pytest.mark.parametrize("place", ["global", "buffer", "ds"])
@every_chip
def test_atomics_are_single_instructions(name, place):
    updates = [lang.atomic_add, lang.atomic_min, lang.atomic_max, lang.atomic_and, lang.atomic_or]
    updates += [lang.atomic_xor, lang.atomic_exchange]
    updates += [lambda array, at, x: lang.atomic_compare_exchange(array, at, 3, x)]
    cases = [(u, d) for u in updates for d in (DType.I32, DType.U64)]
    cases += [(updates[0], DType.F32)] * (name != "gfx1030" or place == "ds")

    def body():
        for update, dtype in cases:
            array = lang.shared("counts", dtype, 64) if place == "ds" else sink(dtype)
            before = lang.Variable(lang.spread(0, dtype))
            with lang.when(lang.thread() < 9 if place == "buffer" else lang.block() < 9):
                before.set(update(array, lang.thread(), lang.thread().to(dtype)))
            sink(dtype).store(lang.thread(), before.get())

    text = listing(name, body)
    assert count(rf"^{place}_(atomic|\w+_rtn)", text) == len(cases) and "s_cbranch" not in text


@every_chip
def test_other_float_atomics_are_loops(name):
    def body():
        for dtype in (DType.F16, DType.BF16, DType.F32, DType.F64):
            lang.atomic_max(sink(dtype), lang.thread(), lang.thread().to(dtype))

    assert count("global_atomic_cmpswap", listing(name, body)) == 4


def test_gfx1030_adds_floats_in_a_loop_even_under_a_guard():
    def body():
        with lang.when(lang.thread() < 9):
            lang.atomic_add(sink(DType.F32), lang.thread(), 1.0, cache=Cache.STREAM)

    assert count("global_atomic_cmpswap", listing("gfx1030", body)) == 1


@every_chip
def test_an_arrival_reaches_the_other_chiplets(name):
    def body():
        partial = sink(DType.F32)
        partial.store(lang.block() * 64 + lang.thread(), 1)
        with lang.when(sink(DType.U32).arrive(lang.thread(), 2)):
            sink(DType.F32).store(lang.thread(), partial.load(lang.thread(), cache=Cache.COHERENT))

    steps = per_chip(
        name,
        ["buffer_wbl2 sc1", r"vmcnt\(0\)", "global_atomic_inc", "buffer_inv sc1"],
        ["s_waitcnt_vscnt null, 0x0", "global_atomic_inc", "buffer_gl1_inv", "buffer_gl0_inv"],
        ["s_wait_storecnt 0x0", "global_atomic_inc.*SCOPE_DEV", "global_inv scope:SCOPE_DEV"],
        ["global_wb scope:SCOPE_DEV", "global_atomic_inc.*SCOPE_DEV", "global_inv scope:SCOPE_DEV"],
        gfx90a=[r"vmcnt\(0\)", "global_atomic_inc", "buffer_wbinvl1_vol"],
    )
    order = r"[\s\S]*".join(["global_store", *steps, "_load"])
    assert re.search(order, listing(name, body, blocks=2))


def before_the_barrier(text):
    return text[: text.index("s_barrier")]


@every_chip
def test_a_barrier_for_lds_leaves_global_loads_in_flight(name):
    def body():
        tile, thread = lang.shared("tile", DType.I32, 128), lang.thread()
        ahead = source(DType.I32).load(thread)
        tile.store(thread, thread)
        sink(DType.I32).store(thread, tile.load(thread ^ 32) + ahead)

    text = listing(name, body, waves=2)
    waits = before_the_barrier(text)
    assert "global_load" in waits and not re.search("vmcnt|loadcnt", waits) and "_inv" not in text
    assert re.search(r"ds_(write|store)[\s\S]*(lgkmcnt\(0\)|dscnt 0x0)", waits)


@every_chip
def test_a_barrier_waits_for_the_stores_that_an_arrival_publishes(name):
    def body():
        sink(DType.F32).store(lang.thread(), 1)
        lang.barrier()
        with lang.when(lang.thread().eq(0)):
            parameter("counter", DType.U32, 1, Access.WRITE).arrive(0, 4)

    wait = per_chip(name, r"vmcnt\(0\)", "vscnt null, 0x0", r"s_wait_storecnt\w* 0x0")
    assert re.search(
        rf"global_store[\s\S]*{wait}", before_the_barrier(listing(name, body, waves=2))
    )


@every_chip
def test_a_waves_own_barrier_costs_nothing(name):
    def body():
        tile, thread = lang.shared("tile", DType.I32, 128, per_warp=True), lang.thread()
        tile.store(thread, thread)
        sink(DType.I32).store(thread, tile.load(thread ^ 1))

    text = listing(name, body, waves=2)
    assert "s_barrier" not in text and re.search(r"ds_(write|store)[\s\S]*ds_(read|load)", text)
