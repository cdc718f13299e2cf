"""The instructions that each statement becomes, so that an upgrade of LLVM shows what moved."""

import re
from dataclasses import replace

import pytest

from fusewright import lang
from fusewright.core.dtypes import ARITHMETIC_TYPES, DType
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.lang import Crossing
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate, lower
from fusewright.target.workers import POOL, Job
from tests.support.amd_code import resources
from tests.target import operations
from tests.target.amd.amd_support import compiled, count, every_chip, listing, per_chip, traced
from tests.target.machines import sink, source


def applied(name, function, dtype, width=1, arity=1):
    def body():
        at = lang.thread() * width
        result = function(*(source(dtype).load(at, width, alignment=width) for _ in range(arity)))
        sink(result.dtype).store(at, result, alignment=width)

    return listing(name, body)


@every_chip
def test_every_operation_compiles_without_scratch_memory(name):
    chip = named_chip(name)
    dtypes = (
        ARITHMETIC_TYPES
        if name == "gfx942"
        else [DType.I64, DType.F8E4M3, DType.F16, DType.BF16, DType.F32, DType.F64]
    )
    cases = {dtype: operations.cases(dtype, functions=dtype.bits >= 32) for dtype in dtypes}
    kernels = [operations.elementwise_kernel(chip, dtype, 3, cases[dtype]) for dtype in dtypes]
    assert {resources(code.binary).scratch for code in generate(kernels, chip)} == {0}


@every_chip
def test_float16_arithmetic_is_packed_and_not_fused(name):
    text = applied(name, lambda a, b, c: lang.fma(a * b + c, b, c), DType.F16, 8, 3)
    assert [count(f"v_pk_{op}_f16", text) for op in ("mul", "add", "fma")] == [4, 4, 4]
    assert not count(r"fma|fmac|mad_f32", applied(name, lambda a, b: a * b + b, DType.F32, 2, 2))


@every_chip
def test_exponentials_use_the_hardware(name):
    text = applied(name, lambda x: lang.compute(Op.EXP2, x), DType.F32)
    assert re.findall(r"v_\w+_f32", text) == ["v_exp_f32"]
    assert count("v_exp_f32", applied(name, lambda x: lang.compute(Op.EXP, x), DType.F32)) == 1


@every_chip
def test_only_a_chips_own_8_bit_floats_meet_its_conversions(name):
    for dtype in (DType.F8E4M3, DType.F8E5M2, DType.F8E4M3FNUZ, DType.F8E5M2FNUZ):
        text = applied(name, lambda x: (x.to(DType.F32) + 1).to(x.dtype), dtype, 4)
        kind, pairs = (
            "fp8" if dtype.mantissa_bits == 3 else "bf8",
            2 * (dtype in ARCHITECTURES[name].float8),
        )
        assert count(f"v_cvt_pk_f32_{kind}", text) == count(f"v_cvt_pk_{kind}_f32", text) == pairs


@every_chip
def test_bfloat16_is_rounded_in_one_instruction_where_there_is_one(name):
    text = applied(name, lambda x: x.to(DType.BF16), DType.F32, 4)
    assert count("v_cvt_pk_bf16_f32", text) == (2 if name in ("gfx950", "gfx1250") else 0)


@every_chip
def test_reductions_stay_in_registers(name):
    lanes = named_chip(name).lanes
    within_rows = ["quad_perm:[1,0,3,2]", "quad_perm:[2,3,0,1]", "row_half_mirror", "row_mirror"]
    beyond = {
        32: ["swizzle(SWAP,16)"] if lanes == 64 else ["v_permlanex16", "v_readlane"],
        64: ["row_bcast:15", "row_bcast:31", "v_readlane"],
    }
    moves = (
        r"quad_perm:\S+|row_\w*mirror|row_bcast:\d+|swizzle\(.*\)|v_permlanex16|v_readlane|ds_bp"
    )
    for steps in range(1, lanes.bit_length()):
        text = applied(name, lambda x, n=1 << steps: lang.lane_reduce(Op.ADD, x, n), DType.F32)
        assert re.findall(moves, text) == within_rows[:steps] + beyond.get(1 << steps, [])
        assert count("v_add_f32_dpp", text) >= min(steps, 4)


@every_chip
def test_every_type_crosses_lanes(name):
    def body():
        for dtype in ARITHMETIC_TYPES:
            x = source(dtype).load(lang.thread())
            x = lang.lane_reduce(Op.MAX, lang.lane_read(x, lang.lane() ^ 5), 32)
            sink(dtype).store(lang.thread(), x)

    words = sum(-(-dtype.bytes // 4) for dtype in ARITHMETIC_TYPES)
    assert count("ds_bpermute_b32", listing(name, body)) == words
    fixed = applied(name, lambda x: lang.lane_read(x, 17), DType.F32)
    assert count(r"v_readlane_b32 s\d+, v\d+, 17", fixed) == 1 and "ds_" not in fixed


@every_chip
def test_a_waves_number_is_a_scalar(name):
    def body():
        weights = source(DType.F32, access=Access.CONSTANT)
        sink(DType.F32).store(lang.thread(), weights.load(lang.warp()))

    assert "global_load" not in listing(name, body, waves=4)


@every_chip
def test_a_scheduling_barrier_holds_back_what_may_not_cross(name):
    def loads_early(crossing):
        def body():
            x, y = (source(DType.F32, access=Access.CONSTANT) for _ in range(2))
            first = lang.compute(Op.EXP2, x.load(lang.thread()))
            if crossing:
                lang.scheduling_barrier(crossing)
            sink(DType.F32).store(lang.thread(), first + y.load(lang.thread()))

        text = listing(name, body)
        return text.rindex("global_load") < text.index("v_exp")

    wanted = {None: True, Crossing.MEMORY: True, Crossing.NOTHING: False}
    assert {crossing: loads_early(crossing) for crossing in wanted} == wanted

    def computes_early(crossing):
        def body():
            x = source(DType.F32, access=Access.CONSTANT)
            first = lang.compute(Op.EXP2, x.load(lang.thread()))
            lang.scheduling_barrier(crossing)
            sink(DType.F32).store(lang.thread(), first + lang.thread().to(DType.F32))

        text = listing(name, body)
        return text.index("v_cvt_f32") < text.index("v_exp")

    assert [computes_early(each) for each in (Crossing.ARITHMETIC, Crossing.NOTHING)] == [
        True,
        False,
    ]


def hungry(name, registers, hint=lambda: None, **options):
    """Keeps so many values alive at once."""

    def body():
        hint()
        x, at = sink(DType.F32), lang.thread() * 4
        values = [x.load(at + 1024 * n, 4, alignment=4) for n in range(registers // 4)]
        lang.barrier()
        for n, value in enumerate(reversed(values)):
            x.store(at + 1024 * n, value, alignment=4)

    return traced(name, body, waves=4, **options)


@every_chip
def test_resident_blocks_ask_for_waves_as_far_as_they_fit(name):
    def asked(kernel):
        return int(re.search(r'waves-per-eu"="(\d+)', lower(kernel, named_chip(name)))[1])

    architecture = ARCHITECTURES[name]
    assert [asked(hungry(name, 4, resident_blocks=n)) for n in (1, 3)] == [1, 3]
    assert asked(hungry(name, 4, resident_blocks=99)) == architecture.resident_waves
    large = hungry(name, 4, lambda: lang.shared("x", DType.U8, 1 << 16), resident_blocks=8)
    assert asked(large) == architecture.processor_lds_kib // 64


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_table_has_llvms_number_of_registers(name):
    """LLVM gives each of seven waves its share, and spills the rest."""
    chip, table = named_chip(name), ARCHITECTURES[name]
    job = Job(lower(hungry(name, 220, resident_blocks=7), chip), chip.triple, name, "", (), False)
    found = resources(POOL.run({job: "a test"})[job].assembly)
    share = table.simd_registers // 7 // table.register_granule * table.register_granule
    assert found.spills and share - 4 < found.vgprs + found.agprs <= share


@pytest.mark.parametrize("name", ["gfx942", "gfx1201"])
def test_residency_gives_way_before_registers_spill(name):
    code = compiled(name, hungry(name, 128, resident_blocks=16))
    found, asked = resources(code.binary), int(re.search(r'-eu"="(\d+)', code.llvm_ir)[1])
    assert (found.spills, found.scratch) == (0, 0)
    assert 1 < asked <= found.occupancy < ARCHITECTURES[name].resident_waves


@every_chip
def test_a_cap_on_registers_holds(name):
    capped = hungry(name, 96, lambda: lang.occupancy(lang.Occupancy.REGISTERS, 64))
    found = resources(compiled(name, capped).binary)
    assert 56 <= found.vgprs + found.agprs <= 64 and found.spills


@every_chip
def test_only_gfx1250_prefetches(name):
    text = listing(name, lambda: source(DType.F32).prefetch(lang.thread()))
    assert count("global_prefetch_b8 .* scope:SCOPE_SE", text) == per_chip(name, 0, 0, 0, 1)


def test_what_only_nvidia_has_is_refused():
    tile, signals = ir.Shared("tile", DType.F16, 512, False), ir.Mbarriers("s", DType.U64, 1, False)
    zero, row = ir.Ssa(ir.Type(DType.I32)), ir.Ssa(ir.Type(DType.F16, 2))
    empty = replace(traced("gfx1250", lambda: None), shared=(tile, signals))
    for statement in (
        ir.LoadMatrices(row, tile, zero, False),
        ir.WgmmaBatch(named_chip("sm_90").group_atoms[0], ()),
        ir.AwaitWgmma(0),
        ir.InitMbarrier(signals, zero),
        ir.BulkCopy(signals, zero, (), ir.Cache.DEFAULT),
        ir.AwaitMbarrier(signals, zero, zero),
        ir.Print("here", ()),
    ):
        with pytest.raises(KernelError, match=f"gfx1250 has no {type(statement).__name__}"):
            compiled("gfx1250", replace(empty, body=(ir.Literal(zero, (0,)), statement)))
    huge = replace(empty, shared=(replace(tile, size=1 << 20),))
    with pytest.raises(KernelError, match="bytes of shared memory, but gfx1250 allows"):
        compiled("gfx1250", huge)


@every_chip
def test_fast_math_fuses_and_approximates(name):
    def fast(function):
        def traced_fast(*operands):
            with lang.fast_math():
                return function(*operands)

        return traced_fast

    halves = applied(name, fast(lambda a, b: a * b + b), DType.F16, 2, 2)
    assert re.findall(r"v_pk_\w+", halves) == ["v_pk_fma_f16"]
    quotient = applied(name, fast(lambda a, b: lang.compute(Op.LOG, a) / b), DType.F32, 1, 2)
    assert count("v_log_f32", quotient) == count("v_rcp_f32", quotient) == 1
    assert "v_div_" not in quotient
