"""A compiled region as PyTorch calls it. Every tensor is PyTorch's, and is used where it lies."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.core.system import forking
from fusewright.errors import DeviceError
from fusewright.frontend.aten.model import AtenModel, is_literal
from fusewright.frontend.aten.specs import expression_of, is_number, measure, traced
from fusewright.torch_backend import places
from fusewright.torch_backend.inputs import span
from fusewright.torch_backend.programs import OutputSpec, PreparedCall, Programs
from fusewright.torch_backend.refusals import Refusals

_MOST_PREPARED = 64
_MOST_SPARE = 2  # an output keeps memory of up to this many times its size
_MOST_NAMED = 8

_address = torch.Tensor.data_ptr


class Region:
    """Its arguments are the model's inputs, and then the values of `symbols`."""

    def __init__(self, model: AtenModel, device: torch.device, refusals: Refusals) -> None:
        self.model, self.device, self.symbols = model, device, model.symbols
        self._refusals, self._lock = refusals, forking.lock()
        self._prepared: dict[tuple[int, ...], PreparedCall | None] = {}
        self._count = len(model.inputs)
        self._aligned: list[int] = []  # the latest addresses that were found to be

    @functools.cached_property
    def place(self) -> places.TorchDevice:
        return places.place_of(self.device)

    @functools.cached_property
    def programs(self) -> Programs:
        return Programs(self.model, self.symbols, self.place)

    def function(self) -> Callable[..., Sequence[torch.Tensor]]:
        """For a graph's generated code, which calls only what has a name."""

        def fusewright_region(*arguments: Any) -> Sequence[torch.Tensor]:
            return self.run(arguments[: self._count], arguments[self._count :])

        return fusewright_region

    def run(self, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> Sequence[torch.Tensor]:
        prepared = self._prepared.get(sizes) or self._prepare(sizes)
        if prepared is None:
            return self._run_in_pytorch(inputs, sizes)
        inputs = prepared.inputs.conformed(inputs, self.device)
        addresses = list(map(_address, inputs))
        if addresses != self._aligned:
            alignment = self.place.alignment
            if functools.reduce(operator.or_, addresses, 0) % alignment:
                inputs = [span(x).clone() if _address(x) % alignment else x for x in inputs]
                addresses = list(map(_address, inputs))
            self._aligned = addresses
        outputs = [self._allocate(output) for output in prepared.outputs]
        lent = [*addresses, 0, *map(_address, outputs)]  # nothing reads the input of sizes
        prepared.plan.run_at(lent, prepared.extents, self.place.current_stream())
        return outputs if prepared.extents is None else [*map(_trimmed, outputs, prepared.outputs)]

    def _allocate(self, output: OutputSpec) -> torch.Tensor:
        if output.capacity:
            return torch.empty(output.capacity, dtype=output.dtype, device=self.device)
        return torch.empty_strided(
            output.shape, output.strides, dtype=output.dtype, device=self.device
        )

    def _prepare(self, sizes: tuple[int, ...]) -> PreparedCall | None:
        """None, if PyTorch has to run these sizes."""
        with self._lock:
            if sizes in self._prepared:
                return self._prepared[sizes]
            try:
                prepared: PreparedCall | None = self.programs.prepare(sizes)
            except DeviceError:
                raise
            except Exception as error:
                self._refusals.report([f"{self._name} ({type(error).__name__}: {error})"], error)
                prepared = None
            if len(self._prepared) >= _MOST_PREPARED:
                del self._prepared[next(iter(self._prepared))]
            self._prepared[sizes] = prepared
            return prepared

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


def _trimmed(memory: torch.Tensor, output: OutputSpec) -> torch.Tensor:
    if not output.capacity:
        return memory
    live = memory.as_strided(output.shape, output.strides)
    return live.clone() if output.capacity > _MOST_SPARE * live.numel() else live
