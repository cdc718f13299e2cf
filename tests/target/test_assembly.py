"""Each choice of instruction that matters for speed or order, so that none is lost silently."""

import re

import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel.ir import Access
from fusewright.lang import Cache
from fusewright.language.matrices import load_matrices
from fusewright.language.tracer import tracing
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from fusewright.target.nvidia.chips import GENERATIONS
from tests.support import ptxas
from tests.target.machines import AVX2, AVX512, sink, source

HOPPER, AMPERE = named_chip("sm_90"), named_chip("sm_80")


def assembly(body, chip=HOPPER, **options):
    options = {"blocks": 100, "threads": min(128, chip.max_threads)} | options
    with tracing("kernel", chip, **options) as trace:
        body()
    return generate([trace.kernel], chip)[0].assembly


def opcodes(ptx, prefix=""):
    names = re.findall(r"^\t(?:@!?%p\d+ |\{ .*?again: )?([a-z][\w.:]*)", ptx, re.MULTILINE)
    return [name for name in names if name.startswith(prefix) and not name.startswith("ld.param")]


def elementwise(function, dtype, width, arity=1):
    def body():
        at = lang.thread() * width
        result = function(*(source(dtype).load(at, width, alignment=width) for _ in range(arity)))
        sink(result.dtype).store(at, result, alignment=width)

    return body


@pytest.mark.parametrize(("operand_bytes", "resident"), [(2, 99), (1, 1)])
@pytest.mark.parametrize("name", GENERATIONS)
def test_every_chip_assembles_all_that_it_has(name, operand_bytes, resident):
    chip = named_chip(name)

    def body():
        x, tile = source(DType.F16, access=Access.CONSTANT), lang.shared("tile", DType.F16, 1024)
        value = x.load(lang.thread() * 8, 8, alignment=8, cache=Cache.STREAM)
        x.prefetch(lang.thread() * 64)
        if chip.bulk_copy:
            arrived = lang.Signals("arrived", 1)
            arrived.init(0)
            arrived.copy(0, [lang.Transfer(tile, 0, x, 0, 1024)], Cache.STREAM)
            arrived.wait(0)
        lang.grid_dependency_wait()
        lang.barrier(warp_only=True)
        for atom in (atom for atom in chip.atoms if atom.operand.bytes == operand_bytes):
            a, b = value.view(atom.operands[0]), value[:4].view(atom.operands[1])
            sink(atom.accumulator).store(0, lang.mma(atom, a, b, 0))
        if chip.async_copy:
            lang.copy_async(lang.Transfer(tile, 0, x, 0, 8), lang.thread() < 9)
            lang.commit_copies()
            lang.await_copies()
        sink(DType.F16).store(0, load_matrices(tile, lang.lane() * 8, 4, transposed=True))
        count = sink(DType.U32).arrive(0, 9).to(DType.I32) + tile.load(0).to(DType.I32)
        sink(DType.I32).store(0, lang.lane_reduce(Op.ADD, count, 32))

    assert ptxas.assemble(assembly(body, chip, resident_blocks=resident), name).stack == 0


def test_the_entry_states_its_bounds_and_has_only_dynamic_shared_memory():
    def body():
        tile = lang.shared("tile", DType.I32, 128)
        tile.store(lang.thread(), lang.block())
        sink(DType.I32).store(0, tile.load(lang.thread() ^ 64))

    ptx = assembly(body, resident_blocks=8)
    assert all(each in ptx for each in (".entry kernel(", ".reqntid 128", ".minnctapersm 8"))
    assert re.findall(r".*\.shared \..*", ptx) == [
        ".extern .shared .align 128 .b8 __fusewright_shared[];"
    ]
    assert re.search(r"st\.shared.*\[%r\d+\].*bar\.sync 0.*ld\.shared", ptx, re.DOTALL)


def test_positions_have_ranges():
    def body():
        with lang.when((lang.thread() < 128) & (lang.block() < 100)):
            sink(DType.I32).store(lang.thread() // 32, lang.block() % 4)

    assert not opcodes(assembly(body), "setp") + opcodes(assembly(body), "shr.s")


@pytest.mark.parametrize("chip", [AMPERE, HOPPER], ids=lambda chip: chip.name)
@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)
def test_16_bit_arithmetic_is_packed(chip, dtype):
    def function(a, b, c):
        return lang.maximum(lang.fma(a, b, c) * b + c - a, b)

    names = opcodes(assembly(elementwise(function, dtype, 8, arity=3), chip))
    assert sum(name.endswith(f".{dtype}x2") for name in names) == 5 * 4
    assert f"max.NaN.{dtype}x2" in names
    assert not [name for name in names if name.startswith(("cvt.f32", "cvt.rn", "prmt"))]


def test_int4_reaches_the_matrix_instruction_with_no_moves():
    def body():
        words = source(DType.U32).load(lang.thread() * 4, 4, alignment=4)
        x = source(DType.F16).load(lang.thread() * 16, 16, alignment=16)
        scale = lang.literal([1, 1, 1 / 16, 1 / 16] * 2, DType.F16)
        shift = lang.literal([-1032, -1032, -72, -72] * 2, DType.F16)
        total = 0
        for at in range(4):
            parts = [(words[at] >> by, mask) for by in (0, 8) for mask in (0xF000F, 0xF000F0)]
            pairs = lang.join([lang.merge_bits(word, mask, 0x64006400) for word, mask in parts])
            weights = lang.fma(pairs.view(DType.F16), scale, shift)[[0, 1, 4, 5, 2, 3, 6, 7]]
            total = lang.mma(HOPPER.atoms[0], weights, x[4 * at : 4 * at + 4], total)
        sink(DType.F32).store(lang.thread() * 4, total, alignment=4)

    ptx = assembly(body)
    counts = {name: len(opcodes(ptx, name)) for name in ("lop3", "fma.rn.f16x2", "mma", "prmt")}
    assert counts == {"lop3": 16, "fma.rn.f16x2": 16, "mma": 4, "prmt": 0}
    assert ".reg .b16" not in ptx
    assert not re.search(r"mov\.b32\s+%r\d+, %r", ptx)


@pytest.mark.parametrize(
    ("dtype", "width", "alignment", "accesses"),
    [
        (DType.U8, 32, 16, ["v4.b32"] * 2),
        (DType.BOOL, 16, 16, ["v4.b32"]),
        (DType.F16, 8, 8, ["v4.b32"]),
        (DType.F16, 8, 4, ["v2.b32"] * 2),
        (DType.F16, 15, 8, ["b16", "b32", "v2.b32", "v4.b32"]),
        (DType.F32, 3, 1, ["b32"] * 3),
        (DType.F64, 4, 4, ["v2.b64"] * 2),
    ],
    ids=str,
)
def test_accesses_are_as_wide_as_their_alignment_allows(dtype, width, alignment, accesses):
    def body():
        at = source(DType.I32).load(0, cache=Cache.COHERENT)
        sink(dtype).store(
            at, source(dtype).load(at, width, alignment=alignment), alignment=alignment
        )

    for kind in ("ld.global.", "st.global."):
        names = [name.removeprefix(kind) for name in opcodes(assembly(body), kind)]
        assert sorted(name for name in names if not name.startswith("cg")) == accesses


def test_constant_terms_become_immediate_offsets_even_after_a_loaded_index():
    def body():
        row, x, y = source(DType.I32).load(0), source(DType.F32), sink(DType.F32)
        with lang.loop(0, 3, unroll=3) as step:
            y.store(step, x.load(row * 1000 + (step + 1) * 128 + lang.thread()))

    loads = re.findall(r"ld\.global\.b32\s+%r\d+, \[(%rd\d+)\+(\d+)\]", assembly(body))
    assert [offset for _, offset in loads] == ["512", "1024", "1536"]
    assert len({base for base, _ in loads}) == 1


@pytest.mark.parametrize(
    ("access", "cache", "opcode"),
    [
        (Access.CONSTANT, Cache.DEFAULT, "ld.global.nc.b32"),
        (Access.CONSTANT, Cache.STREAM, "ld.global.cs.nc.u32"),
        (Access.READ, Cache.DEFAULT, "ld.global.b32"),
        (Access.READ, Cache.STREAM, "ld.global.cs.u32"),
        (Access.WRITE, Cache.COHERENT, "ld.global.cg.u32"),
    ],
)
def test_cache_policies(access, cache, opcode):
    def body():
        sink(DType.F32).store(0, source(DType.F32, access=access).load(0, cache=cache))

    assert opcodes(assembly(body), "ld.") == [opcode]


def loads_around_a_wait():
    weights, x = source(DType.F32, access=Access.CONSTANT), source(DType.F32)
    at = lang.thread()
    early = weights.load(at) + weights.load(at + 512, cache=Cache.STREAM) + x.load(at)
    lang.launch_dependents()
    lang.grid_dependency_wait()
    with lang.when(x.load(at) > 0):
        sink(DType.F32).store(at, early)


def test_loads_stay_on_their_side_of_a_wait():
    names = [name for name in opcodes(assembly(loads_around_a_wait)) if name[:2] in ("ld", "gr")]
    assert names == [
        *("ld.global.b32", "ld.global.cs.u32", "ld.global.b32"),
        *("griddepcontrol.launch_dependents", "griddepcontrol.wait", "ld.global.b32"),
    ]


def test_ptxas_leaves_early_loads_before_the_wait():
    listing = "\n".join(ptxas.disassemble(assembly(loads_around_a_wait), "sm_90"))
    assert re.findall("LDG|ACQBULK", listing) == ["LDG", "LDG", "LDG", "ACQBULK", "LDG"]


@pytest.mark.parametrize(("dtype", "width"), [(DType.F32, 1), (DType.F16, 8)], ids=str)
def test_a_load_for_the_next_iteration_stays_ahead(dtype, width):
    def body():
        x, y = source(dtype, access=Access.CONSTANT), sink(dtype)
        ahead = lang.Variable(x.load(0, width, alignment=width))
        total = lang.Variable(lang.spread(0, dtype, width))
        with lang.loop(1, 100) as step:
            current = ahead.get()
            ahead.set(x.load(step * width, width, alignment=width))
            total.set(lang.fma(current, current, total.get()))
        y.store(0, total.get(), alignment=width)

    ptx = assembly(body)
    assert [part.count("ld.global") for part in ptx.split("nounroll")] == [1, 1]
    assert not opcodes(ptx, "prmt")


def test_a_chip_without_overlap_does_not_wait():
    with tracing("kernel", HOPPER, blocks=1, threads=32) as trace:
        loads_around_a_wait()
    assert "griddepcontrol" not in generate([trace.kernel], AMPERE)[0].assembly


@pytest.mark.parametrize("is_stored_to", [False, True])
def test_a_bulk_copy_expects_all_its_bytes_at_once(is_stored_to):
    def body():
        x, tile, arrived = (
            source(DType.F16),
            lang.shared("tile", DType.F16, 99),
            lang.Signals("s", 1),
        )
        if is_stored_to:
            tile.store(0, 1)
        arrived.init(0)
        transfers = [lang.Transfer(tile, 0, x, 0, 64), lang.Transfer(tile, 64, x, 512, 24)]
        arrived.copy(0, transfers, Cache.STREAM)
        arrived.wait(0, 3)

    ptx = assembly(body)
    assert len(opcodes(ptx, "cp.async.bulk")) == ptx.count(".L2::cache_hint") == 2
    assert "L2::evict_first" in ptx
    assert len(opcodes(ptx, "fence.proxy.async")) == 1 + is_stored_to  # one follows the init
    for instruction, operand in ((r"arrive\.expect_tx", 176), (r"try_wait\.parity", 1)):
        (register,) = re.findall(rf"{instruction}.*?\], (%r\d+);", ptx)
        assert re.search(rf"mov\.b32\s+{register}, {operand};", ptx)


@pytest.mark.parametrize(
    ("op", "dtype", "lanes", "wanted"),
    [
        (Op.ADD, DType.I32, 32, ["redux.sync.add.s32"]),
        (Op.MAX, DType.U32, 32, ["redux.sync.max.u32"]),
        (Op.MIN, DType.I32, 32, ["redux.sync.min.s32"]),
        (Op.ADD, DType.I32, 4, ["shfl.sync.bfly.b32"] * 2),
        (Op.MAX, DType.F32, 32, ["shfl.sync.bfly.b32"] * 5),
        (Op.ADD, DType.I64, 32, ["shfl.sync.bfly.b32"] * 10),
    ],
    ids=str,
)
def test_lane_reductions(op, dtype, lanes, wanted):
    ptx = assembly(elementwise(lambda x: lang.lane_reduce(op, x, lanes), dtype, 1))
    assert opcodes(ptx, "redux") + opcodes(ptx, "shfl") == wanted


@pytest.mark.parametrize(
    ("dtype", "to"),
    [(DType.U8, DType.F32), (DType.I8, DType.F32), (DType.I16, DType.F32), (DType.I8, DType.F16)],
    ids=str,
)
def test_small_integers_avoid_the_conversion_unit(dtype, to):
    ptx = assembly(elementwise(lambda x: x.to(to), dtype, 8))
    assert not opcodes(ptx, "cvt.rn")
    if dtype.bits == 8:
        assert (len(opcodes(ptx, "prmt")), opcodes(ptx, "or")) == (8 * to.bytes // 4, [])


def test_f32_arithmetic_is_exact_except_for_the_exponential():
    def function(a, b):
        return lang.compute(Op.EXP, lang.compute(Op.SQRT, lang.minimum(a * b + a, b) / b))

    names = opcodes(assembly(elementwise(function, DType.F32, 1, 2)))
    exact = {f"{name}.rn.f32" for name in ("mul", "add", "div", "sqrt", "fma")}
    floating = {name for name in names if name.endswith(".f32")}
    assert floating == exact | {"min.NaN.f32", "max.NaN.f32", "ex2.approx.f32"}


def test_a_power_of_two_is_one_instruction():
    names = opcodes(assembly(elementwise(lambda x: lang.compute(Op.EXP2, x), DType.F32, 4)))
    assert [name for name in names if name.endswith(".f32")] == ["ex2.approx.ftz.f32"] * 4


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F8E4M3, DType.F8E5M2], ids=str)
def test_floats_are_narrowed_in_pairs(dtype, one_by_one):
    def narrow(x):
        return lang.join([x[at].to(dtype) for at in range(8)]) if one_by_one else x.to(dtype)

    listing = ptxas.disassemble(assembly(elementwise(narrow, DType.F32, 8)), "sm_90")
    wanted = 8 if one_by_one and dtype.bits == 8 else 4
    assert sum(line.startswith("F2F") for line in listing) == wanted


@pytest.mark.parametrize("dtype", [DType.I64, DType.U64], ids=str)
@pytest.mark.parametrize("op", [Op.SHL, Op.SHR], ids=lambda op: op.value)
def test_a_64_bit_count_is_limited_before_a_shift_takes_its_low_half(op, dtype):
    ptx = assembly(elementwise(lambda a, b: lang.compute(op, a, b), dtype, 1, arity=2))
    assert re.search(r"min\.u64.*, 64;", ptx)


def test_arriving_is_one_ordered_atomic():
    ptx = assembly(lambda: sink(DType.BOOL).store(0, sink(DType.U32).arrive(0, 5)))
    assert opcodes(ptx, "atom") == ["atom.acq_rel.gpu.global.inc.u32"]


@pytest.mark.parametrize(
    ("stop", "unroll", "copies"), [(64, 1, 1), (3, 1, 1), (9, 4, 5), (6, 8, 6)]
)
def test_loops_are_unrolled_just_as_asked(stop, unroll, copies):
    def body():
        y = sink(DType.I32)
        with lang.loop(0, stop, unroll=unroll) as at:
            y.store(at, lang.lane_read(lang.thread(), at))

    ptx = assembly(body)
    assert len(opcodes(ptx, "shfl")) == copies
    assert ('"nounroll"' in ptx) == (copies < stop)


@pytest.mark.parametrize(("chip", "register"), [(AVX512, "zmm"), (AVX2, "ymm")], ids=["512", "256"])
def test_a_cpu_loop_uses_whole_registers_and_no_index_arithmetic(chip, register):
    width = chip.vector_bytes // 4

    def body():
        row, x, total = source(DType.I32).load(0), source(DType.F16), lang.literal(0, DType.F32)
        total = lang.Variable(lang.spread(total, DType.F32, width))
        with lang.loop(0, 1024, width, unroll=2) as at:
            value = x.load(row * 1024 + at, width).to(DType.F32)
            total.set(lang.fma(value, value, total.get()))
            x.prefetch(row * 1024 + at + 512)
        sink(DType.F32).store(0, total.get())

    text = assembly(body, chip, blocks=1)
    (loop,) = [block for block in re.split(r"\n\.LBB\w+:", text) if "vfmadd" in block]
    loop = loop[: re.search(r"\tj\w+\t", loop).start()]
    assert len(re.findall(rf"vcvtph2ps.*\), %{register}", loop)) == loop.count("prefetcht0") == 2
    assert not re.search(r"movslq|cltq|lea|imul", loop)
