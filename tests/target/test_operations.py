import struct

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import ARITHMETIC_TYPES, DType
from fusewright.core.scalar import Op, evaluate
from fusewright.kernel.ir import Access
from fusewright.language.tracer import tracing
from fusewright.target.chips import host_cpu, named_chip
from fusewright.target.compile import generate
from tests.support import ptxas
from tests.support.sweeps import sweep
from tests.target import operations
from tests.target.machines import (
    AARCH64,
    AVX2,
    EVERY_MACHINE,
    SSE2,
    machine_named,
    random_bits,
    sink,
    source,
)

WIDTHS = {"host": (1, 3, 24), "avx2": (8,), "sse2": (3,), "gpu": (3, 8)}


def kernels_of(chip, dtype, widths):
    """The functions' code is long, so wide vectors leave it to the accuracy tests."""
    for width in widths:
        cases = operations.cases(dtype, functions=width <= 3)
        yield cases, operations.elementwise_kernel(chip, dtype, width, cases)


def test_the_cases_cover_every_operation():
    assert {op for dtype in ARITHMETIC_TYPES for op, _ in operations.cases(dtype)} == set(Op)


@pytest.mark.parametrize("dtype", ARITHMETIC_TYPES, ids=str)
@pytest.mark.parametrize("name", EVERY_MACHINE)
def test_every_operation_means_what_the_reference_says(name, dtype):
    machine, inputs = machine_named(name), operations.operands(dtype)
    for cases, kernel in kernels_of(machine.chip, dtype, WIDTHS[name]):
        for (op, _), got in zip(cases, machine.run(kernel, *inputs)[3:], strict=True):
            operations.check(machine, op, inputs, got)


@pytest.mark.parametrize("name", EVERY_MACHINE)
@pytest.mark.parametrize(
    "narrow", [dtype for dtype in ARITHMETIC_TYPES if dtype.wide is not dtype], ids=str
)
def test_every_narrow_float_and_every_tie_between_two_converts_rightly(name, narrow):
    machine = machine_named(name)
    every = np.arange(1 << narrow.bits, dtype=f"u{narrow.bytes}").view(narrow.numpy)
    wide = evaluate(Op.CAST, [every], DType.F32).view(np.uint32)
    tie = 1 << (22 - narrow.mantissa_bits)
    near = np.concatenate([wide + np.uint32(step) for step in (0, tie - 1, tie, tie + 1)])
    for x, dtype, to in ((every, narrow, DType.F32), (near.view(np.float32), DType.F32, narrow)):
        kernel = operations.elementwise_kernel(machine.chip, dtype, 8, [(Op.CAST, to)], x.size)
        operations.check(machine, Op.CAST, [x] * 3, machine.run(kernel, x, x, x)[-1])


@pytest.mark.parametrize(
    ("value", "dtype", "nearest"),
    [
        (np.float64(1 + 2**-8 + 2**-40), DType.BF16, 1 + 2**-7),
        (np.float64(1 + 2**-11 + 2**-40), DType.F16, 1 + 2**-10),
        (np.float64(-1 - 2**-4 - 2**-40), DType.F8E4M3, -1.125),
        (np.float64(61440 - 2**-30), DType.F8E5M2, 57344),
        (np.int32(2**30 + 2**22 + 1), DType.BF16, 2**30 + 2**23),
        (np.int64(-(2**62) - 2**54 - 1), DType.BF16, -(2**62) - 2**55),
        (np.uint64(2**63 + 2**55 + 1), DType.BF16, 2**63 + 2**56),
    ],
    ids=str,
)
def test_the_reference_rounds_once(value, dtype, nearest):
    assert float(evaluate(Op.CAST, [np.array(value)], dtype)) == nearest


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F32, DType.F64], ids=str)
@pytest.mark.parametrize("name", [name for name in EVERY_MACHINE if name != "sse2"])
def test_only_fma_fuses(name, dtype):
    machine, step = machine_named(name), 2.0**-dtype.mantissa_bits
    with tracing("fuse", machine.chip, blocks=1, threads=machine.chip.lanes) as trace:
        a, b, c = (source(dtype, 2).load(0, 2, alignment=2) for _ in range(3))
        sink(dtype, 4).store(0, lang.join([a * b + c, lang.fma(a, b, c)]))
    got = machine.run(trace.kernel, [1 + step] * 2, [1 - step] * 2, [-1] * 2)[-1]
    assert got.astype(np.float64).tolist() == [0, 0, -(step**2), -(step**2)]


@pytest.mark.parametrize("name", EVERY_MACHINE)
def test_merge_bits_permute_and_literals(name):
    machine, words = machine_named(name), random_bits(DType.U32, 8)
    picks = [[0], [5, 5, 5], [7, 0, 3, 3, 1], [2, 1], [0, 4, 1, 4], [4, 4], list(range(8))[::-1]]
    with tracing("arrange", machine.chip, blocks=1, threads=machine.chip.lanes) as trace:
        x = source(DType.U32, 8)
        parts = [x.load(0, 4), x.load(4), x.load(5, 3)]
        for each in picks:
            sink(DType.U32, len(each)).store(0, lang.permute(parts, each))
        sink(DType.U32, 1).store(0, lang.merge_bits(parts[1], 0xF0F000FF, 0x8C0F640F))
        sink(DType.U64, 2).store(0, lang.literal([2**64 - 1, 3], DType.U64))
        sink(DType.BF16, 3).store(0, lang.literal([-1.5, np.inf, 2.0**-130], DType.BF16))
    _, *permuted, merged, integers, floats = machine.run(trace.kernel, words)
    assert [each.tolist() for each in permuted] == [words[each].tolist() for each in picks]
    assert merged[0] == words[4] & 0xF0F000FF ^ 0x8C0F640F
    assert integers.tolist() == [2**64 - 1, 3]
    assert floats.astype(np.float64).tolist() == [-1.5, np.inf, 2.0**-130]


def undefined_symbols(elf):
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [struct.unpack_from("<IIQQQQII", elf, table + 64 * at) for at in range(count)]
    (_, _, _, _, start, size, strings, _), *_ = (each for each in sections if each[1] == 2)
    symbols = struct.iter_unpack("<IBBHQQ", elf[start + 24 : start + size])
    names = elf[sections[strings][4] :]
    return [names[name:].split(b"\0")[0] for name, _, _, section, _, _ in symbols if section == 0]


def fill_and_copy(chip):
    """What LLVM would like to turn into memset and memcpy."""
    with tracing("idioms", chip, blocks=1, threads=1) as trace:
        x, y = source(DType.F32, access=Access.CONSTANT), sink(DType.F32)
        scratch = lang.shared("scratch", DType.F32, 1 << 16)
        with lang.loop(0, 1 << 16) as at:
            scratch.store(at, x.load(at))
        with lang.loop(0, 1 << 16) as at:
            y.store(at, 0)
        for at in range(0, 1024, 16):
            scratch.store(at, lang.literal([0] * 16, DType.F32))
        y.store(0, scratch.load(x.load(0).to(DType.I32)))
        sink(DType.BOOL).store(0, sink(DType.U32).arrive(0, 5))
    return trace.kernel


@pytest.mark.parametrize(
    ("chip", "widths"),
    [
        (host_cpu(), WIDTHS["host"]),
        pytest.param(AVX2, WIDTHS["avx2"], marks=pytest.mark.slow),
        pytest.param(SSE2, WIDTHS["sse2"], marks=pytest.mark.slow),
        (AARCH64, (3,)),
    ],
    ids=["host", "avx2", "sse2", "aarch64"],
)
def test_cpu_objects_need_no_library(chip, widths):
    if "linux" not in chip.triple:
        pytest.skip("reads ELF")
    kernels = [
        kernel for dtype in ARITHMETIC_TYPES for _, kernel in kernels_of(chip, dtype, widths)
    ]
    for code in generate([*kernels, fill_and_copy(chip)], chip):
        assert undefined_symbols(code.binary) == []


@pytest.mark.parametrize(
    ("name", "width"),
    sweep(
        [("sm_75", 1), ("sm_80", 3), ("sm_89", 3), ("sm_90", 1), ("sm_90", 8)],
        quick=[("sm_75", 1), ("sm_89", 3), ("sm_90", 8)],
    ),
)
def test_ptxas_accepts_every_operation(name, width):
    chip = named_chip(name)
    dtypes = [
        dtype for dtype in ARITHMETIC_TYPES if name not in ("sm_75", "sm_89") or dtype.is_float
    ]
    kernels = [kernel for dtype in dtypes for _, kernel in kernels_of(chip, dtype, [width])]
    for code in generate(kernels, chip):
        assert ".extern .func" not in code.assembly
        assert ptxas.assemble(code.assembly, name, optimise=False).registers > 0
