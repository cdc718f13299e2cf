"""A launch as one operator in PyTorch's graphs, which says what tensors it changes.

`torch.compile` follows a `TracedKernel` in place of a kernel. Only it imports this module.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from types import FunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.errors import FusewrightError, KernelError
from fusewright.session.kernels.arrays import READERS
from fusewright.session.kernels.handles import Handle, is_compiling, kernel_of

TENSOR, NUMBER, TUPLE, RECORD, THING = range(5)
Form = tuple[int, Any, tuple[Any, ...]]  # one of those, its class or its value, and its parts


@dataclass(frozen=True)
class _Site:
    """All of a launch but its tensors and numbers."""

    kernel: Any
    keywords: tuple[str, ...]
    form: Form  # of a geometry for each config, the arguments, and the keywords' values

    def call(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The geometry, the arguments and the keywords."""
        geometries, arguments, values = _filled(self.form, iter(tensors), iter(numbers))
        geometry, keywords = geometries[0], dict(zip(self.keywords, values, strict=True))
        if configs := getattr(self.kernel, "configs", None):
            geometry = tuple(lambda c, n=n: geometries[configs.index(c)][n] for n in (0, 1))
        return geometry, arguments, keywords


def _filled(form: Form, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    kind, held, forms = form
    parts = [_filled(each, tensors, numbers) for each in forms]
    if kind == TUPLE:
        return held(*parts) if held else tuple(parts)
    if kind == RECORD:
        record = object.__new__(held)
        for field, part in zip(dataclasses.fields(held), parts, strict=True):
            object.__setattr__(record, field.name, part)
        return record
    return held if kind == THING else next(tensors if kind == TENSOR else numbers)


_sites: dict[str, _Site] = {}
_names: dict[_Site, str] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def site(name: str, target: str, simulate: bool, keywords: tuple[str, ...], form: Form) -> str:
    made = _Site(kernel_of(name, target, simulate), keywords, form)
    found = _names.setdefault(made, f"{name}.{len(_names)}")
    _sites[found] = made
    return found


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def launch(site: str, tensors: list[torch.Tensor], numbers: list[Any]) -> None:
    stored = _stored(_sites[site], tensors, numbers)
    # A functional graph copies what is written, so all that overlaps it has to go along.
    is_written = [any(torch._C._is_alias_of(x, each) for each in stored) for x in tensors]
    plain = [x.detach() if x.requires_grad else x for x in tensors]
    # As a number, a float that varies would be compiled for each value.
    floats = [n for n, each in enumerate(numbers) if isinstance(each, torch.SymFloat)]
    torch.ops.fusewright.launch(
        site,
        [x for x, flag in zip(plain, is_written, strict=True) if flag],
        [x for x, flag in zip(plain, is_written, strict=True) if not flag],
        is_written,
        [0 if n in floats else each for n, each in enumerate(numbers)],
        [torch.ones((), dtype=torch.float64, device="cpu") * numbers[n] for n in floats],
        floats,
    )


def _stored(site: _Site, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> list[Any]:
    """The tensors that the kernel stores to, at the sizes that are being traced."""
    try:
        examples = [_Example(x) for x in tensors]
        geometry, arguments, keywords = site.call(examples, [*map(_example, numbers)])
        with _disable_current_modes():
            found = site.kernel.stored(geometry, arguments, keywords)
    except FusewrightError:  # a real launch raises it again, where PyTorch does not wrap it
        return list(tensors)
    return [each.tensor for each in found] or list(tensors)


def _example(number: Any) -> Any:
    """Its value in this call, which PyTorch does not guard."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    if number.node.hint is None:
        raise KernelError("this number depends on data")
    return number.node.hint


class _Example:
    """What a launcher reads of a tensor, for one that has no memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.dtype, self.device = tensor, tensor.dtype, tensor.device
        self.shape, self._strides = (
            tuple(map(_example, n)) for n in (tensor.shape, tensor.stride())
        )

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def data_ptr(self) -> int:
        return 0


READERS[_Example] = READERS[torch.Tensor]


def _run(
    site: str,
    written: list[torch.Tensor],
    read: list[torch.Tensor],
    is_written: list[bool],
    numbers: list[Any],
    floats: list[torch.Tensor],
    places: list[int],
) -> None:
    groups, numbers = (iter(read), iter(written)), list(numbers)
    for place, number in zip(places, floats, strict=True):
        numbers[place] = number.item()
    kernel = _sites[site].kernel
    geometry, arguments, keywords = _sites[site].call(
        [next(groups[n]) for n in is_written], numbers
    )
    kernel[geometry](*arguments, **keywords)
    for tensor in kernel.stored(geometry, arguments, keywords, launched=True):
        if not any(tensor is each for each in written):
            raise KernelError(
                f"{site.partition('#')[0]} stores to a tensor that it only read when PyTorch "
                "traced it; call torch.compiler.reset(), and compile with dynamic=False"
            )


_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define(
    "launch(str site, Tensor(a!)[] written, Tensor[] read, bool[] is_written, Scalar[] numbers, "
    "Tensor[] floats, int[] places) -> ()"
)
_library.impl("launch", torch.compiler.disable(_run), "CompositeExplicitAutograd")
torch.library.register_fake("fusewright::launch", lambda *_: None, lib=_library)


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
                launch(site(*handle, tuple(keywords), form), parts.tensors, parts.numbers)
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
