"""If, Loop and Scan. A branch is inlined once its condition is known; the host repeats a loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.extents import same
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.call import Call, Inline, Repeated, operator
from fusewright.frontend.onnx.nodes import Subgraph
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


def _scalar(call: Call, place: int, dtype: DType, meaning: str) -> Proxy | None:
    given = call.optional(place)
    if given is not None and (given.size != 1 or given.dtype is not dtype):
        raise ModelError(f"its {meaning} must be one {dtype}, not {given}")
    return given


def _check_arity(body: Subgraph, inputs: int, outputs: int, wanted: int) -> None:
    if len(body.inputs) != inputs or len(body.outputs) < max(outputs, wanted):
        raise ModelError(
            f"its body has {len(body.inputs)} inputs and {len(body.outputs)} outputs, "
            f"but needs {inputs} and at least {max(outputs, wanted)}"
        )


@operator("If")
def _if(call: Call) -> Inline:
    branches = call.body("else_branch"), call.body("then_branch")
    for body in branches:
        _check_arity(body, 0, 0, call.output_count)
    _scalar(call, 0, DType.BOOL, "condition")
    return call.inline(branches[bool(call.value(0).item())], [])


@operator("Loop", coded=True)
def _loop(call: Call) -> Repeated:
    body = call.body("body")
    trips, going = (
        _scalar(call, 0, DType.I64, "trip count"),
        _scalar(call, 1, DType.BOOL, "condition"),
    )
    if trips is None and going is None:
        raise ModelError("it has neither a trip count nor a condition, so it never ends")
    carried = [call.input(place) for place in range(2, call.input_count)]
    _check_arity(body, 2 + len(carried), 1 + len(carried), 1 + call.output_count)
    # Without a condition among the loop's inputs, the body's has no say.
    run = body if going is not None else body.giving(body.outputs[1:])
    shape = () if going is None else going.shape

    def step(call: Call) -> Inline:
        counter, *others = call.inputs()
        return Inline(run, [counter, b.full(shape, True, DType.BOOL), *others])

    stacked = body.output_types[1 + len(carried) :]
    return Repeated(step, trips, carried, call.captures(body), stacked, going=going)


@dataclass(frozen=True)
class _Scan:
    """A step takes the counter, the states, the scanned tensors and the captures."""

    body: Subgraph
    states: int
    inputs: Sequence[tuple[int, bool]]  # each one's axis, and whether it is read backwards
    outputs: Sequence[tuple[int, bool]]

    def over(self, tensors: Sequence[Proxy], captures: Sequence[Proxy]) -> Repeated:
        scanned = [
            _backwards(b.move_axis(x, axis, 0), flipped)
            for x, (axis, flipped) in zip(tensors[self.states :], self.inputs, strict=True)
        ]
        length, stacked = _common_length(scanned), self.body.output_types[self.states :]
        fixed = [*scanned, *captures]
        return Repeated(self._step, length, tensors[: self.states], fixed, stacked, self._finish)

    def _step(self, call: Call) -> Inline:
        given, first = call.inputs(), 1 + self.states
        end = first + len(self.inputs)
        rows = [b.gather(each, given[0]) for each in given[first:end]]
        return Inline(self.body, [*given[1:first], *rows, *given[end:]])

    def _finish(self, call: Call) -> list[Proxy]:
        results = call.inputs()
        return results[: self.states] + [
            b.move_axis(_backwards(x, flipped), 0, b.resolve_axis(axis, x.rank))
            for x, (axis, flipped) in zip(results[self.states :], self.outputs, strict=True)
        ]


def _backwards(x: Proxy, flipped: bool) -> Proxy:
    return b.slice_axis(x, 0, step=-1) if flipped else x


def _common_length(tensors: Sequence[Proxy]) -> Proxy:
    length = tensors[0].shape[0]
    if not all(same(each.shape[0], length) for each in tensors):
        raise ModelError(f"it cannot scan {', '.join(map(str, tensors))} together")
    return b.constant(length, DType.I64)


def _ways(call: Call, axes: str, directions: str, count: int) -> list[tuple[int, bool]]:
    lists = [call.ints(name) if call.has(name) else [0] * count for name in (axes, directions)]
    if any(len(each) != count for each in lists):
        raise ModelError(f"{axes} and {directions} must have {count} entries")
    return [(axis, bool(direction)) for axis, direction in zip(*lists, strict=True)]


@operator("Scan", coded=True)
def _scan(call: Call) -> Repeated:
    body, count, is_batched = call.body("body"), call.integer("num_scan_inputs"), call.opset < 9
    if is_batched and call.has_input(0):
        raise UnsupportedError("sequence_lens is not supported; export with opset 9 or later")
    tensors = [call.input(place) for place in range(is_batched, call.input_count)]
    if not 0 < count <= len(tensors):
        raise ModelError(f"it cannot scan {count} of {len(tensors)} inputs")
    states = len(tensors) - count
    _check_arity(body, len(tensors), states, call.output_count)
    directions = "directions" if is_batched else "scan_input_directions"
    scan = _Scan(
        body,
        states,
        _ways(call, "scan_input_axes", directions, count),
        _ways(call, "scan_output_axes", "scan_output_directions", len(body.outputs) - states),
    )
    if not is_batched:
        return scan.over(tensors, call.captures(body))

    def one_of_the_batch(call: Call) -> Repeated:
        counter, *given = call.inputs()
        rows = [b.gather(each, counter) for each in given[: len(body.inputs)]]
        return scan.over(rows, given[len(body.inputs) :])

    fixed = [*tensors, *call.captures(body)]
    return Repeated(one_of_the_batch, _common_length(tensors), [], fixed, body.output_types)
