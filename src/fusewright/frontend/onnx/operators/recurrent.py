"""RNN, GRU and LSTM. All steps' inputs are projected at once, and both directions step together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.scalar import Op
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.onnx.call import MICROSOFT, Call, Repeated, operator, shaped
from fusewright.frontend.onnx.operators.activations import ACTIVATIONS, Activation
from fusewright.frontend.onnx.operators.quantization import eight_bit_operand, zero_point
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.quantized import integer_dot, quantize_dynamically

_MOST_UNROLLED = 4  # steps; a streaming model then stays one graph

_NAMED = "Relu Tanh Sigmoid Softplus Softsign LeakyRelu ThresholdedRelu Elu HardSigmoid"
_ACTIVATIONS: dict[str, Activation] = {
    **{name.lower(): ACTIVATIONS[name] for name in _NAMED.split()},
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: b.tanh(x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
}


def _activations(call: Call, defaults: Sequence[str], directions: int) -> list[list[b.Unary]]:
    names = call.texts("activations") if call.has("activations") else [*defaults] * directions
    if len(names) not in (len(defaults) * directions, len(defaults) * 2):
        raise ModelError(f"it needs {len(defaults) * directions} activations, not {len(names)}")
    parts = ("activation_alpha", "activation_beta")
    given = [iter(call.numbers(name) if call.has(name) else ()) for name in parts]

    def bound(name: str) -> b.Unary:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, usual = _ACTIVATIONS[name.lower()]
        numbers = list(map(next, given, usual.values()))
        return lambda x: function(x, *numbers)

    flat = iter(list(map(bound, names)))
    return [[next(flat) for _ in defaults] for _ in range(directions)]


def _row(x: Proxy, place: int) -> Proxy:
    return b.squeeze(b.slice_axis(x, 0, place, place + 1), 0)


def _project(
    x: Proxy, weights: Proxy, scale: Proxy | None = None, zero: Proxy | None = None
) -> Proxy:
    """In the wide type, of operands in the weights' own: codes, if the weights have a scale."""
    columns = b.transpose(weights, (1, 0))
    if scale is None:
        return b.matmul(x.cast(weights.dtype), columns).widened()
    codes, x_scale, x_zero = quantize_dynamically(x)
    total = integer_dot(*b.matmul_factors(codes, columns), x_zero, zero)
    return total.cast(scale.dtype) * (x_scale * scale)


def _float_matrix(call: Call, place: int) -> list[Proxy]:
    return [call.input(place)]


def _quantized_matrix(call: Call, place: int) -> list[Proxy]:
    """The codes with a row for each output, as floats have; their scales; and any zero points."""
    codes, name = eight_bit_operand(call, place), "XWR"[place]
    if codes.rank != 3:
        raise ModelError(f"{name} must have rank 3, but is {codes}")
    scale, zero = call.floats(6 + 2 * place).cast(DType.F32), zero_point(call, 7 + 2 * place, codes)
    parts = [scale] if zero is None else [scale, zero]
    for each in parts:
        shaped(each, f"a scale or zero point of {name}", codes.shape[::2][: max(each.rank, 1)])
    return [b.transpose(codes, (0, 2, 1)), *parts]


class _Weights(NamedTuple):
    """One direction's recurrent weights."""

    matrix: Sequence[Proxy]  # as `_project` takes it
    bias: Proxy
    peepholes: Proxy | None = None


@dataclass(frozen=True)
class _Cell:
    """One step."""

    gates: ClassVar[int] = 1
    states: ClassVar[int] = 1
    usual: ClassVar[tuple[str, ...]] = ("Tanh",)
    limit: float | None
    is_variant: bool  # GRU's linear_before_reset, or LSTM's input_forget

    def clipped(self, x: Proxy) -> Proxy:
        return x if self.limit is None else b.clip(x, -self.limit, self.limit)

    def __call__(
        self, x: Proxy, state: Sequence[Proxy], own: _Weights, act: Sequence[b.Unary]
    ) -> list[Proxy]:
        return [act[0](self.clipped(x + _project(state[0], *own.matrix) + own.bias))]


class _Gru(_Cell):
    gates, usual = 3, ("Sigmoid", "Tanh")

    def __call__(
        self, x: Proxy, state: Sequence[Proxy], own: _Weights, act: Sequence[b.Unary]
    ) -> list[Proxy]:
        (h,), (weights,) = state, own.matrix
        xz, xr, xh = b.split(x, -1, 3)
        rz, rr, rh = b.split(weights, 0, 3)
        bz, br, bh = b.split(own.bias, -1, 3)
        update = act[0](self.clipped(xz + _project(h, rz) + bz))
        reset = act[0](self.clipped(xr + _project(h, rr) + br))
        past = reset * (_project(h, rh) + bh) if self.is_variant else _project(reset * h, rh) + bh
        return [(1 - update) * act[1](self.clipped(xh + past)) + update * h]


class _Lstm(_Cell):
    gates, states, usual = 4, 2, ("Sigmoid", "Tanh", "Tanh")

    def __call__(
        self, x: Proxy, state: Sequence[Proxy], own: _Weights, act: Sequence[b.Unary]
    ) -> list[Proxy]:
        h, c = state
        enter, leave, forget, new = b.split(x + _project(h, *own.matrix) + own.bias, -1, 4)
        peepholes = None if own.peepholes is None else b.split(own.peepholes, -1, 3)

        def gate(total: Proxy, place: int, c: Proxy) -> Proxy:
            return act[0](self.clipped(total + peepholes[place] * c if peepholes else total))

        admitted = gate(enter, 0, c)
        kept = 1 - admitted if self.is_variant else gate(forget, 2, c)
        c = kept * c + admitted * act[1](self.clipped(new))
        return [gate(leave, 1, c) * act[2](c), c]


@dataclass(frozen=True)
class _Layer:
    """What is fixed is each direction's projected inputs and own weights, and then any lengths."""

    cell: _Cell
    matrix_parts: int
    backwards: Sequence[bool]
    activations: Sequence[Sequence[b.Unary]]
    has_lengths: bool
    is_batch_first: bool
    dtype: DType

    def step(self, given: Sequence[Proxy]) -> list[Proxy]:
        counter, count, directions = given[0], self.cell.states, len(self.backwards)
        fixed = list(given[1 + count * directions :])
        lengths = fixed.pop() if self.has_lengths else None
        share, carried, rows = len(fixed) // directions, list[Proxy](), []
        for at, activations in enumerate(self.activations):
            projected, *own = fixed[at * share : (at + 1) * share]
            state = given[1 + at * count : 1 + (at + 1) * count]
            weights = _Weights(own[: self.matrix_parts], *own[self.matrix_parts :])
            h = state[0]
            if lengths is not None and self.matrix_parts > 1:
                # As in ONNX Runtime, a sequence leaves the range of the codes a step after its end.
                h = b.where(b.unsqueeze(counter <= lengths, 1), h, 0)
            new = self.cell(b.gather(projected, counter), [h, *state[1:]], weights, activations)
            if lengths is not None:
                alive = b.unsqueeze(counter < lengths, 1)
                new = [b.where(alive, one, old) for one, old in zip(new, state, strict=True)]
            carried += new
            rows.append(new[0])
        return carried + rows

    def finish(self, given: Sequence[Proxy]) -> list[Proxy]:
        count, directions = self.cell.states, len(self.backwards)
        lengths = given[-1] if self.has_lengths else None
        stacks = given[count * directions : (count + 1) * directions]
        ordered = (self.in_order(x, at, lengths) for at, x in enumerate(stacks))
        y = b.concat([b.unsqueeze(each, 1) for each in ordered], 1)
        finals = [
            b.concat([b.unsqueeze(each, 0) for each in given[at : count * directions : count]], 0)
            for at in range(count)
        ]
        if lengths is not None:
            y = b.where(b.positions(y.shape, 0) < b.unsqueeze(lengths, 1), y, 0)
            finals = [b.where(b.unsqueeze(lengths > 0, 1), each, 0) for each in finals]
        if self.is_batch_first:
            y, finals = b.transpose(y, (2, 0, 1, 3)), [b.move_axis(each, 1, 0) for each in finals]
        return [each.cast(self.dtype) for each in (y, *finals)]

    def in_order(self, x: Proxy, direction: int, lengths: Proxy | None) -> Proxy:
        """From the order of time to that of a direction's steps, or back."""
        if not self.backwards[direction]:
            return x
        if lengths is None:
            return b.slice_axis(x, 0, step=-1)
        time = b.positions(x.shape, 0)
        mirrored = b.unsqueeze(lengths, 1) - 1 - time
        return b.gather_elements(x, b.where(mirrored < 0, time, mirrored), 0)


def _recurrent(
    call: Call,
    kind: type[_Cell],
    is_variant: bool,
    matrix: Callable[[Call, int], list[Proxy]] = _float_matrix,
) -> list[Proxy] | Repeated:
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backwards, is_batch_first = call.choice("direction", ways, "forward"), call.flag("layout")
    x, weights, recurrent, ways_count = (
        call.input(0),
        matrix(call, 1),
        matrix(call, 2),
        len(backwards),
    )
    if x.rank != 3 or recurrent[0].rank != 3:
        raise ModelError(f"X and R must have rank 3, but are {x} and {recurrent[0]}")
    x = b.move_axis(x, 0, 1) if is_batch_first else x
    (steps, batch, features), width = x.shape, call.integer("hidden_size", recurrent[0].shape[2])
    wide, rows = x.dtype.wide, kind.gates * width
    shaped(weights[0], "W", (ways_count, rows, features))
    shaped(recurrent[0], "R", (ways_count, rows, width))

    def optional(place: int, name: str, *shape: int, swapped: bool = False) -> Proxy:
        if (given := call.optional(place)) is None:
            return b.full(shape, 0, wide)
        return shaped(b.move_axis(given, 0, 1) if swapped else given, name, shape).widened()

    bias = optional(3, "B", ways_count, 2 * rows)
    lengths = call.optional(4)
    lengths = None if lengths is None else shaped(lengths, "sequence_lens", [batch]).cast(DType.I64)
    if lengths is not None and len(weights) > 1:  # steps that none takes are not in the range
        x = b.where(b.positions(x.shape, 0) < b.reduce(Op.MAX, lengths, 0), x, 0)
    initial = [
        optional(5 + at, "the initial state", ways_count, batch, width, swapped=is_batch_first)
        for at in range(kind.states)
    ]
    has_peepholes = kind is _Lstm and call.has_input(7)
    peepholes = [optional(7, "P", ways_count, 3 * width)] if has_peepholes else []
    cell = kind(call.real("clip") if call.has("clip") else None, is_variant)
    activations = _activations(call, kind.usual, ways_count)
    layer = _Layer(
        cell, len(recurrent), backwards, activations, lengths is not None, is_batch_first, x.dtype
    )
    carried, fixed = [_row(each, at) for at in range(ways_count) for each in initial], []
    for at in range(ways_count):
        input_bias, own_bias = b.split(_row(bias, at), -1, 2)
        projected = _project(layer.in_order(x, at, lengths), *(_row(w, at) for w in weights))
        fixed += [projected + input_bias, *(_row(r, at) for r in recurrent), own_bias]
        fixed += [_row(p, at) for p in peepholes]
    kept = [] if lengths is None else [lengths]
    if is_dynamic(steps) or not 0 < steps <= _MOST_UNROLLED:
        return Repeated(
            lambda call: layer.step(call.inputs()),
            b.constant(steps, DType.I64),
            carried,
            [*fixed, *kept],
            [wide] * ways_count,
            lambda call: layer.finish(call.inputs()),
            kept=kept,
        )
    stacked = []
    for step in range(steps):
        results = layer.step([b.constant(step, DType.I64), *carried, *fixed, *kept])
        carried = results[:-ways_count]
        stacked.append([b.unsqueeze(each, 0) for each in results[-ways_count:]])
    stacks = [b.concat(column, 0) for column in zip(*stacked, strict=True)]
    return layer.finish([*carried, *stacks, *kept])


@operator("RNN")
def _rnn(call: Call) -> list[Proxy] | Repeated:
    return _recurrent(call, _Cell, False)


@operator("GRU")
def _gru(call: Call) -> list[Proxy] | Repeated:
    return _recurrent(call, _Gru, call.flag("linear_before_reset"))


@operator("LSTM")
def _lstm(call: Call) -> list[Proxy] | Repeated:
    return _recurrent(call, _Lstm, call.flag("input_forget"))


@operator("DynamicQuantizeLSTM", MICROSOFT)
def _dynamic_quantize_lstm(call: Call) -> list[Proxy] | Repeated:
    return _recurrent(call, _Lstm, call.flag("input_forget"), _quantized_matrix)
