"""A compiled region as PyTorch calls it. Every tensor is PyTorch's, and is used where it lies."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._C._dynamo.guards import TensorGuards

from fusewright.core.recent import Recent
from fusewright.errors import DeviceError, InputError
from fusewright.frontend.aten.model import AtenModel, is_literal
from fusewright.frontend.aten.specs import (
    TORCH_TYPES,
    Sizes,
    TensorSpec,
    expression_of,
    is_number,
    measure,
    traced,
)
from fusewright.graph.nodes import Graph, Shape
from fusewright.runtime.gpu.device import ALIGNMENT, GpuDevice
from fusewright.runtime.libraries import CurrentStream, torch_stream
from fusewright.runtime.targets import Target, find_gpu, find_target
from fusewright.session.compiler import Compiler
from fusewright.session.history import History
from fusewright.session.plans import MOST_SIZES, PlanCache, SizedPlan
from fusewright.torch_backend.precision import tf32_permission
from fusewright.torch_backend.refusals import Refusals

_MOST_NAMED = 8

_address = torch.Tensor.data_ptr


class TorchDevice(NamedTuple):
    compiler: Compiler
    alignment: int  # in bytes, of what its kernels are given
    current_stream: CurrentStream


def place_of(device: torch.device, tune: bool, allows_tf32: bool) -> TorchDevice:
    if device.type == "cpu":
        target = find_target("cpu")
        return TorchDevice(Compiler(target, target.open(is_lent=True), tune=tune), 1, lambda: 0)
    gpu = find_gpu("hip" if torch.version.hip else "cuda", device.index)
    gpu.check_shared()
    lent = GpuDevice(gpu, is_lent=True)
    compiler = Compiler(Target(gpu.chip), lent, allows_tf32=allows_tf32, tune=tune)
    return TorchDevice(compiler, ALIGNMENT, torch_stream(device.index))


class _Output(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype


class Region:
    """Its arguments are the model's inputs, and then the values of `symbols`."""

    def __init__(
        self,
        model: AtenModel,
        device: torch.device,
        refusals: Refusals,
        tune: bool,
        allows_tf32: bool = False,
    ) -> None:
        self.model, self.device, self.symbols = model, device, model.symbols
        self._refusals, self._count, self._tune = refusals, len(model.inputs), tune
        self._allows_tf32 = allows_tf32
        self._refused = Recent[tuple[int, ...], None](MOST_SIZES)  # sizes that PyTorch has to run
        self._last: tuple[object, SizedPlan | None] = None, None  # the latest sizes, and their plan
        self._aligned: list[int] = []  # the latest addresses that were found to be

    @functools.cached_property
    def place(self) -> TorchDevice:
        return place_of(self.device, self._tune, self._allows_tf32)

    @functools.cached_property
    def plans(self) -> PlanCache:
        model, symbols = self.model, self.symbols

        def graph(sizes: Mapping[str, Shape], _: object) -> Graph:
            return model.graph(dict(zip(symbols, sizes["symbols"], strict=True)))

        extents = (each for spec in model.inputs.values() for each in spec.extents)
        lengths = {str(s) for each in extents for s in getattr(each, "free_symbols", ())}
        history = History({"symbols": [*map(str, symbols)]}, lengths)
        return PlanCache(graph, self.place.compiler, history)

    @functools.cached_property
    def with_tf32(self) -> Region:
        return Region(self.model, self.device, self._refusals, self._tune, allows_tf32=True)

    def function(self) -> Callable[..., Sequence[torch.Tensor]]:
        """For a graph's generated code, which calls only what has a name."""
        allows_tf32 = tf32_permission(self.model.nodes)

        def fusewright_region(*arguments: Any) -> Sequence[torch.Tensor]:
            region = self.with_tf32 if allows_tf32() else self
            return region.run(arguments[: self._count], arguments[self._count :])

        return fusewright_region

    def run(self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> Sequence[torch.Tensor]:
        known, sized = self._last
        if sizes != known:
            self._last = _, sized = sizes, self._plan_for(sizes)
        if sized is None:
            return self._run_in_pytorch(inputs, sizes)
        guard, specs = sized.notes
        inputs = guard.conformed(inputs, self.device)
        addresses = list(map(_address, inputs))
        if addresses != self._aligned:
            alignment = self.place.alignment
            if functools.reduce(operator.or_, addresses, 0) % alignment:
                inputs = [span(x).clone() if _address(x) % alignment else x for x in inputs]
                addresses = list(map(_address, inputs))
            self._aligned = addresses
        outputs, scalars = [*map(self._allocate, specs)], sized.live.scalars
        sized.loaded.run_at(
            [*map(_address, outputs), *addresses], scalars, self.place.current_stream()
        )
        return outputs

    def _allocate(self, output: _Output) -> torch.Tensor:
        return torch.empty_strided(
            output.shape, output.strides, dtype=output.dtype, device=self.device
        )

    def _plan_for(self, sizes: tuple[int, ...]) -> SizedPlan | None:
        """None, if PyTorch has to run these sizes."""
        if sizes in self._refused:
            return None
        try:
            sized = self.plans.plan_for({"symbols": sizes})
            sized.notes = sized.notes or self._notes(sized, sizes)
        except DeviceError:
            raise
        except Exception as error:
            self._refusals.report([f"{self._name} ({type(error).__name__}: {error})"], error)
            return self._refused.keep(sizes, None)
        return sized

    def _notes(self, sized: SizedPlan, values: Sequence[int]) -> tuple[InputGuard, list[_Output]]:
        sizes, outputs = dict(zip(self.symbols, values, strict=True)), []
        for spec in self.model.outputs.values():
            shape, strides = spec.shape(sizes), spec.dense_strides(sizes)
            outputs.append(_Output(shape, strides, TORCH_TYPES[spec.dtype]))
        return InputGuard(self.model.inputs.values(), sizes), outputs

    @property
    def _name(self) -> str:
        packets = (getattr(node.target, "overloadpacket", None) for node in self.model.nodes)
        names = [str(each) for each in dict.fromkeys(packets) if each]
        more = " and more" if len(names) > _MOST_NAMED else ""
        return f"a region of {', '.join(names[:_MOST_NAMED])}{more}"

    def _run_in_pytorch(
        self, inputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> list[torch.Tensor]:
        values = dict(zip(self.model.inputs, inputs, strict=True))
        known = dict(zip(self.symbols, sizes, strict=True))

        def argument(node: fx.Node) -> Any:
            if is_literal(node):
                return operator.attrgetter(node.target)(node.graph.owning_module)
            return measure(expression_of(traced(node)), known) if is_number(node) else values[node]

        for node in self.model.nodes:
            given, named = fx.node.map_arg((node.args, node.kwargs), argument)
            values[node] = node.target(*given, **named)
        return [values[node] for node in self.model.outputs]


class InputGuard:
    """Holds a region's inputs to the types, shapes and strides that its kernels were made for.

    Dynamo does not: it may skip a weight's guards, and an operator's real result may have other
    strides than were traced.
    """

    def __init__(self, specs: Iterable[TensorSpec], sizes: Sizes) -> None:
        self._wanted = [(TORCH_TYPES[s.dtype], s.shape(sizes), s.strides(sizes)) for s in specs]
        self._accepted: TensorGuards | None = None  # knows tensors like the latest that fitted

    def conformed(
        self, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> Sequence[torch.Tensor]:
        if self._accepted is not None and self._accepted.check(*inputs):
            return inputs
        fitted = [
            _conformed(x, *each, device) for x, each in zip(inputs, self._wanted, strict=True)
        ]
        if all(x is y for x, y in zip(inputs, fitted, strict=True)):
            self._accepted = TensorGuards(
                *inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
        return fitted


def span(x: torch.Tensor) -> torch.Tensor:
    """All from its first element to its last."""
    last = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([last + 1 if x.numel() else 0], [1])


def _conformed(
    x: torch.Tensor, dtype: torch.dtype, shape: Shape, strides: Shape, device: torch.device
) -> torch.Tensor:
    if (x.dtype, x.shape) != (dtype, shape):
        raise InputError(
            f"a tensor that was traced as {dtype}{list(shape)} is now {x.dtype}{list(x.shape)}; "
            "after replacing a weight's data by another kind, call torch.compiler.reset()"
        )
    steps = zip(shape, x.stride(), strides, strict=True)
    if x.stride() != strides and any(n > 1 and real != wanted for n, real, wanted in steps):
        x = x.new_empty_strided(shape, strides).copy_(x)
    return x if x.device == device else span(x).to(device)
