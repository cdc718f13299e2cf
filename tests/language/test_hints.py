"""Hints and fast math reach the assembly, and what a chip lacks is refused at the user's line."""

import re

import pytest

from fusewright import lang as fl
from fusewright.errors import KernelError
from fusewright.target.chips import named_chip
from tests.support.ptxas import assemble

STREAM = fl.Cache.STREAM


@fl.kernel
def run(x: fl.Tensor, body: fl.Const):
    body(x, fl.thread())


def assembly(body, dtype=fl.float32, chip="sm_90", threads=128):
    return run.on(chip)[1, threads].compile(fl.Placeholder((1024, 4), dtype), body).assembly


@fl.function
def helper(v):
    if v > 0:
        v = fl.tanh(v) / fl.sqrt(v) + fl.log(v)
    return fl.exp(v) * fl.sin(v) + fl.cos(v)


def with_helper(fast):
    def body(x, t):
        with fl.fast_math(fast):
            x[t, 0] = helper(x[t, 1])

    return body


def test_fast_math_reaches_into_helpers():
    fast, exact = assembly(with_helper(True)), assembly(with_helper(False))
    quick = ["tanh.approx", "sqrt.approx", "lg2.approx", "ex2.approx.ftz", "sin.approx"]
    for instruction in [*quick, "cos.approx", "div.full"]:
        assert instruction in fast and instruction not in exact
    assert not re.search(r"(div|sqrt|add|mul)\.rn", fast)
    assemble(fast, "sm_90")


@pytest.mark.parametrize(("dtype", "fused"), [(fl.float32, "f32"), (fl.float16, "f16")])
def test_fast_math_ends_with_its_scope(dtype, fused):
    def body(x, t):
        a, b, c, _ = x[t, :].load()
        with fl.fast_math():
            x[t, 0] = a * b + c
        x[t, 1] = b * c + a

    text = assembly(body, dtype)
    assert [text.count(f"{name}.rn.{fused}") for name in ("fma", "mul", "add")] == [1, 1, 1]


def streams(x, t):
    x[t, :].store(x[t + 128, :].load(cache=STREAM), cache=STREAM)


HINTS = [
    (streams, r"ld.global.cs.v4[\s\S]*st.global.cs.v4"),
    (lambda x, t: x[t, :].store(0, cache=fl.Cache.COHERENT), "st.global.cg.v4"),
    (lambda x, t: fl.atomic_add(x, (t, 0), 1), r"atom\.(relaxed\.gpu\.)?global\.add\.f32"),
    (lambda x, t: fl.atomic_add(x, (t, 0), 1, cache=STREAM), "evict_first[\\s\\S]*add.L2::cache"),
    (lambda x, t: fl.prefetch(x, (t + 4096, 0)), "prefetch.global.L2"),
    (lambda x, t: fl.prefetch(x, (t, 0), fl.CacheLevel.L1), "prefetch.global.L1"),
    (lambda x, t: fl.scheduling_barrier(fl.Crossing.MEMORY), "pmevent"),
    (lambda x, t: fl.occupancy(fl.Occupancy.BLOCKS, 3), r"minnctapersm 3\b"),
    (lambda x, t: fl.occupancy(fl.Occupancy.WAVES_PER_EU, 5), r"minnctapersm 5\b"),
    (lambda x, t: fl.print(t, x[t, 0]), "vprintf"),
]


@pytest.mark.parametrize(("body", "pattern"), HINTS, ids=[each[1] for each in HINTS])
def test_a_hint_reaches_the_assembly(body, pattern):
    text = assembly(body)
    assert re.search(pattern, text)
    assemble(text, "sm_90", optimise=False)


def test_a_register_cap_holds():
    def body(cap):
        def hungry(x, t):
            fl.occupancy(fl.Occupancy.REGISTERS, cap)
            rows = [x[t + 32 * n, :].load() for n in range(16)]
            fl.barrier()
            for n, row in enumerate(rows):
                x[t + 32 * n + 1, :] = row

        return hungry

    capped, free = (assemble(assembly(body(cap)), "sm_90").registers for cap in (40, 255))
    assert capped <= 40 < free


@pytest.mark.parametrize("chip", ["sm_75", "sm_90"])
@pytest.mark.parametrize(
    "dtype", [fl.int32, fl.uint64, fl.float16, fl.bfloat16, fl.float32, fl.float64]
)
def test_every_atomic_assembles(dtype, chip):
    def body(x, t):
        updates = [fl.atomic_add, fl.atomic_min, fl.atomic_max]
        updates += [fl.atomic_and, fl.atomic_or, fl.atomic_xor] * dtype.is_integer
        updates += [fl.atomic_exchange] * (dtype.bits > 16)
        value = x[t, 0]
        for target in (x, fl.shared_tensor(dtype, (128, 4))):
            for cache in (fl.Cache.DEFAULT, STREAM)[: 1 + fl.chip().streams_atomics]:
                for update in updates:
                    value = update(target, (t, 1), value, cache=cache)
            if dtype.bits > 16:
                value = fl.atomic_compare_exchange(target, (t, 2), value, 0)
        x[t, 3] = value

    assert assemble(assembly(body, dtype, chip), chip, optimise=False).cubin


HOPPER = named_chip("sm_90").atoms[-1]
MISTAKES = [
    (lambda x, t: fl.occupancy(fl.Occupancy.BLOCKS, 17), "1 to 16 blocks, not 17"),
    (lambda x, t: fl.occupancy(fl.Occupancy.WAVES_PER_EU, 0), "1 to 16 waves"),
    (lambda x, t: fl.occupancy(fl.Occupancy.REGISTERS, 256), "24 to 255 registers"),
    (lambda x, t: fl.occupancy("blocks", 2), "expected Occupancy, got str"),
    (lambda x, t: fl.scheduling_barrier(0), "expected Crossing, got int"),
    (lambda x, t: x[t, :].load(cache="cs"), "expected Cache, got str"),
    (lambda x, t: fl.atomic_add(x, (t, 0), 1, cache=STREAM), "sm_80 has no Cache.STREAM"),
    (lambda x, t: fl.atomic_xor(x, (t, 0), 1), "no atomic xor on f32"),
    (lambda x, t: fl.atomic_add(x, (t, None), 1), "one element"),
    (lambda x, t: fl.prefetch(fl.shared_tensor(fl.int8, 4), 0), "only global memory"),
    (lambda x, t: fl.shared_tensor(fl.float32, (256, 256)), "262144 bytes of shared memory"),
    (lambda x, t: fl.mma(HOPPER, t, t, 0), "sm_80 has no mma"),
    (lambda x, t: fl.TileSource(x, (8, 32)), "sm_80 has no bulk copies"),
    (lambda x, t: x[t, 0] + t, "expected f32, got i32"),
    (lambda x, t: x[t, :].store(fl.join([x[t, 0]] * 3)), "expected f32x4, got f32x3"),
    (lambda x, t: t + x, "expected i32, got a Tensor"),
    (lambda x, t: fl.Layout((2, 3), 1), "nested differently"),
    (lambda x, t: fl.block(3), "axes are 0, 1 and 2"),
    (lambda x, t: fl.print(fl.join([t] * 33)), "up to 32 numbers"),
]


@pytest.mark.parametrize(("body", "message"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_is_refused_at_its_line(body, message):
    with pytest.raises(
        KernelError, match=f"^{__file__}:{body.__code__.co_firstlineno}: .*{message}"
    ):
        assembly(body, chip="sm_80")
