"""Prints a kernel as text."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir

_INDENT = "  "


def show(kernel: ir.Kernel) -> str:
    """Values are `%0`, `%1` and so on, variables are `$0`, and scalar literals are inline."""
    cap = f", most_registers={kernel.most_registers}" if kernel.most_registers else ""
    header = (
        f"kernel {kernel.name}(blocks={kernel.blocks}, threads={kernel.threads}, "
        f"lanes={kernel.lanes}, resident_blocks={kernel.resident_blocks}{cap}):"
    )
    memories = (_INDENT + _declaration(memory) for memory in (*kernel.parameters, *kernel.shared))
    scalars = (f"{_INDENT}scalar {each.name}: {each.dtype}" for each in kernel.scalars)
    return "\n".join([header, *memories, *scalars, *_Printer().body(kernel.body)])


def _declaration(memory: ir.Memory) -> str:
    array = f"{memory.name}: {memory.dtype}[{memory.size}]"
    if isinstance(memory, ir.TensorMapped):
        shape = f"extents={list(memory.extents)} strides={list(memory.strides)}"
        return f"tensor_map {array} {memory.access.value} {shape} box={list(memory.box)}"
    if isinstance(memory, ir.Parameter):
        return f"parameter {array} {memory.access.value}"
    assert isinstance(memory, ir.Shared)
    kind = "mbarriers" if isinstance(memory, ir.Mbarriers) else "shared"
    promises = " per_warp" * memory.per_warp + " disjoint" * memory.disjoint
    return f"{kind} {array}{promises}" + " swizzled" * memory.swizzled


def _number(element: float, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if element else "false"
    if dtype is DType.F32:  # the shortest text that gives it back
        return str(dtype.numpy.type(element))
    return repr(float(element) if dtype.is_float else int(element))


def _hints(alignment: int = 1, cache: ir.Cache = ir.Cache.DEFAULT) -> str:
    aligned = f" align {alignment}" if alignment > 1 else ""
    return aligned if cache is ir.Cache.DEFAULT else f"{aligned} {cache.value}"


class _Printer:
    def __init__(self) -> None:
        self._literals: dict[ir.Ssa, str] = {}
        self._values: dict[ir.Ssa, int] = {}
        self._variables: dict[ir.Register, int] = {}

    def body(self, body: ir.Body) -> list[str]:
        lines = [line for statement in body for line in self._lines(statement)]
        return [_INDENT + line for line in lines or ["pass"]]

    def _lines(self, statement: ir.Statement) -> Iterator[str]:
        name = self._name
        match statement:
            case ir.Literal(result=result, elements=(element,)):
                self._literals[result] = _number(element, result.type.dtype)
            case ir.Producer(result=result):
                yield f"{name(result)}: {result.type} = {self._expression(statement)}"
            case ir.If(condition=condition, then=then, otherwise=otherwise):
                yield f"if {name(condition)}:"
                yield from self.body(then)
                if otherwise:
                    yield "else:"
                    yield from self.body(otherwise)
            case ir.For(counter=counter, start=start, stop=stop, step=step, unroll=unroll):
                bounds = name(start, stop) + (f", {step}" if step != 1 else "")
                unrolled = f" unroll {unroll}" if unroll != 1 else ""
                yield f"for {name(counter)}: {counter.type} in range({bounds}){unrolled}:"
                yield from self.body(statement.body)
            case ir.While(going=going, body=body):
                yield f"while {self._variable(going)}:"
                yield from self.body(body)
            case ir.BulkCopy(mbarriers=mbarriers, slot=slot, transfers=transfers, cache=cache):
                yield f"bulk_copy {self._element(mbarriers, slot)}{_hints(cache=cache)}:"
                yield from (_INDENT + self._transfer(each) for each in transfers)
            case ir.WgmmaBatch(atom=atom, products=products):
                yield f"wgmma {atom.name}:"
                yield from (_INDENT + self._product(each) for each in products)
            case _:
                yield self._action(statement)

    def _expression(self, statement: ir.Producer) -> str:
        name, type_ = self._name, statement.result.type
        match statement:
            case ir.Literal(elements=elements):
                return f"[{', '.join(_number(each, type_.dtype) for each in elements)}]"
            case ir.Position(place=place):
                return place.value
            case ir.Compute(op=Op.CAST | Op.BITCAST as op, operands=(operand,)):
                return f"{op.value}({name(operand)}: {operand.type})"
            case ir.Compute(op=op, operands=operands, fast=fast):
                return f"{op.value}({name(*operands)})" + " fast" * fast
            case ir.Argument(scalar=scalar):
                return scalar.name
            case ir.Atomic(op=op, memory=memory, offset=offset, value=value, expected=expected):
                only = "" if expected is None else f", expected={name(expected)}"
                arguments = f"{self._element(memory, offset)}, {name(value)}{only}"
                return f"atomic_{op.value}({arguments}){_hints(cache=statement.cache)}"
            case ir.MergeBits(word=word, mask=mask, fill=fill):
                return f"merge_bits({name(word)}, mask={mask:#010x}, fill={fill:#010x})"
            case ir.Permute(sources=sources, picks=picks):
                return f"permute({name(*sources)}){list(picks)}"
            case ir.Get(variable=variable):
                return self._variable(variable)
            case ir.Load(memory=memory, offset=offset, alignment=alignment, cache=cache):
                return self._element(memory, offset, type_.width) + _hints(alignment, cache)
            case ir.LaneRead(value=value, lane=lane):
                return f"lane_read({name(value)}, lane={name(lane)})"
            case ir.LaneReduce(op=op, value=value, lanes=lanes):
                return f"lane_reduce({op.value}, {name(value)}, lanes={lanes})"
            case ir.Mma(atom=atom, a=a, b=b, c=c):
                return f"mma({atom.name}, {name(a, b, c)})"
            case ir.ScaledMma(atom=atom, a=a, b=b, c=c, scales=scales, sets=sets):
                formats = " ".join(each.value for each in atom.formats)
                chosen = ", ".join(
                    f"{name(x)}.{s.value}" for x, s in zip(scales, sets, strict=True)
                )
                return f"scaled_mma({atom.name} {formats}, {name(a, b, c)}, scales=[{chosen}])"
            case ir.Dot2(a=a, b=b, c=c):
                return f"dot2({name(a, b, c)})"
            case ir.LoadMatrices(memory=memory, offset=offset, transposed=transposed):
                return (
                    f"load_matrices({self._element(memory, offset)})" + " transposed" * transposed
                )
            case ir.Arrive(counters=counters, offset=offset, expected=expected):
                return f"arrive({self._element(counters, offset)}, expected={expected})"
        raise NotImplementedError(type(statement).__name__)

    def _action(self, statement: ir.Statement) -> str:
        match statement:
            case ir.Set(variable=variable, value=value):
                return f"{self._variable(variable)} = {self._name(value)}"
            case ir.Store(memory=memory, offset=offset, alignment=alignment, value=value):
                place = self._element(memory, offset, value.type.width)
                return f"{place} = {self._name(value)}{_hints(alignment, statement.cache)}"
            case ir.Prefetch(memory=memory, offset=offset, level=level):
                into = "" if level is ir.CacheLevel.L2 else f" into {level.value}"
                return f"prefetch {self._element(memory, offset)}{into}"
            case ir.SchedulingBarrier(crossing=crossing):
                return f"scheduling_barrier crossing {crossing.value}"
            case ir.Print(format=text, values=values):
                return f"print({', '.join([repr(text), *map(self._name, values)])})"
            case ir.Barrier(warp_only=warp_only):
                return "barrier warp" if warp_only else "barrier block"
            case ir.InitMbarrier(mbarriers=mbarriers, slot=slot):
                return f"init_mbarrier {self._element(mbarriers, slot)}"
            case ir.AwaitMbarrier(mbarriers=mbarriers, slot=slot, phase=phase):
                return f"await_mbarrier {self._element(mbarriers, slot)} phase {self._name(phase)}"
            case ir.AsyncCopy(transfer=transfer, valid=valid):
                condition = "" if valid is None else f" if {self._name(valid)} else 0"
                return f"async_copy {self._transfer(transfer)}{condition}"
            case ir.TensorCopy(transfer=transfer, rows=rows, stride=stride, padding=padding):
                box = f"rows {rows} stride {stride} padding {padding}"
                inside = self._name(*statement.inside)
                return f"tensor_copy {self._transfer(transfer)} {box} inside [{inside}]"
            case ir.AwaitTensorCopies(pending=pending):
                return f"await_tensor_copies pending {pending}"
            case ir.CommitCopies():
                return "commit_copies"
            case ir.AwaitCopies(pending=pending):
                return f"await_copies pending {pending}"
            case ir.AwaitWgmma(pending=pending):
                return f"await_wgmma pending {pending}"
            case ir.GridDependencyWait():
                return "grid_dependency_wait"
            case ir.LaunchDependents():
                return "launch_dependents"
        raise NotImplementedError(type(statement).__name__)

    def _transfer(self, transfer: ir.RangeTransfer | ir.TmaTransfer) -> str:
        to = self._element(transfer.destination, transfer.to, transfer.count)
        if isinstance(transfer, ir.TmaTransfer):
            return f"{to} = {transfer.source.name}.box({self._name(*transfer.corner)})"
        return f"{to} = {self._element(transfer.source, transfer.start, transfer.count)}"

    def _product(self, product: ir.Wgmma) -> str:
        total, assign = self._variable(product.accumulator), "=" if product.overwrites else "+="
        return f"{total} {assign} {self._operand(product.a)} @ {self._operand(product.b)}"

    def _operand(self, operand: ir.Ssa | ir.MatrixDescriptor) -> str:
        if isinstance(operand, ir.Ssa):
            return self._name(operand)
        start = self._element(operand.memory, operand.offset)
        return f"transposed({start}, panel={operand.panel})" if operand.transposed else start

    def _name(self, *values: ir.Ssa) -> str:
        return ", ".join(
            self._literals.get(value) or f"%{self._values.setdefault(value, len(self._values))}"
            for value in values
        )

    def _variable(self, variable: ir.Register) -> str:
        return f"${self._variables.setdefault(variable, len(self._variables))}"

    def _element(self, memory: ir.Memory, offset: ir.Ssa, count: int = 1) -> str:
        run = f" +: {count}" if count > offset.type.width else ""
        return f"{memory.name}[{self._name(offset)}{run}]"
