"""What `torch.compile` follows in place of a launch. Only it imports this module."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from enum import Enum
from types import FunctionType
from typing import Any

import torch

from fusewright.session.kernels import torch_operator
from fusewright.session.kernels.handles import Handle, is_compiling, kernel_of
from fusewright.session.kernels.torch_operator import NUMBER, RECORD, TENSOR, THING, TUPLE, Form


class TracedKernel:
    """Stands for a kernel on some target, whose launcher cannot be made while PyTorch traces."""

    def __init__(self, handle: Handle, configs: Sequence[Any] = ()) -> None:
        self.handle, self.configs = handle, configs

    def on(self, target: str, *, simulate: bool = False) -> TracedKernel:
        return TracedKernel((self.handle[0], target, simulate), self.configs)

    def __getitem__(self, geometry: Any) -> TracedLaunch:
        return TracedLaunch(self, geometry)

    @property
    def chip(self) -> Any:
        return _chip(*self.handle)

    @property
    def best(self) -> Any:
        return _outside_graph(self.handle).best


class TracedLaunch:
    def __init__(self, kernel: TracedKernel, geometry: Any) -> None:
        self.kernel, self.geometry = kernel, geometry

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        handle, geometry = self.kernel.handle, self.geometry
        if is_compiling() and not handle[2]:  # a graph cannot give the simulator's report
            geometries = [
                tuple([part(config) if callable(part) else part for part in geometry])
                for config in self.kernel.configs
            ]
            parts = _Parts()
            form = parts.form((tuple(geometries or [geometry]), arguments, (*keywords.values(),)))
            if parts.fit_a_graph:
                site = torch_operator.site(*handle, tuple(keywords), form)
                torch_operator.launch(site, parts.tensors, parts.numbers)
                return None
        return _launch_outside_graph(handle, geometry, arguments, keywords)

    def compile(self, *arguments: Any, **keywords: Any) -> Any:
        return _outside_graph(self.kernel.handle)[self.geometry].compile(*arguments, **keywords)


class _Parts:
    """Takes the tensors out of arguments, and the numbers, which may be symbolic."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self.fit_a_graph = True

    def form(self, thing: Any) -> Form:
        kind = type(thing)
        if isinstance(thing, torch.Tensor):
            self.tensors.append(thing)
            return TENSOR, None, ()
        if kind in (int, float, torch.SymInt, torch.SymFloat):
            self.numbers.append(thing)
            return NUMBER, None, ()
        if isinstance(thing, tuple):
            return TUPLE, kind if hasattr(kind, "_fields") else None, self._forms(thing)
        if hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen:
            names = [field.name for field in dataclasses.fields(thing)]
            return RECORD, kind, self._forms([getattr(thing, name) for name in names])
        # PyTorch guards only a function's code. Reading a helper's name makes it guard that too.
        is_helper = isinstance(thing, FunctionType) and getattr(thing, "unique_name", "") != ""
        if not (is_helper or thing is None or isinstance(thing, (bool, str, Enum, type))):
            self.fit_a_graph = False  # another library's array, or an object that may change
            return THING, None, ()
        return THING, thing, ()

    def _forms(self, things: Sequence[Any]) -> tuple[Form, ...]:
        return tuple([self.form(each) for each in things])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _chip(name: str, target: str, simulate: bool) -> Any:
    return kernel_of(name, target, simulate).chip


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graph(handle: Handle) -> Any:
    return kernel_of(*handle)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _launch_outside_graph(handle: Handle, geometry: Any, arguments: Any, keywords: Any) -> Any:
    return kernel_of(*handle)[geometry](*arguments, **keywords)
