"""A kernel's surroundings: its arguments, and its place between the launches beside it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.interning import Interned
from fusewright.fusion.buffer import Role
from fusewright.fusion.expr import Source, apart
from fusewright.fusion.held import Held
from fusewright.fusion.nest import Nest
from fusewright.target.chip import Chip


@dataclass(frozen=True)
class Own:
    """A buffer that belongs to one launch: its result, or working memory."""

    role: Role
    name: str
    dtype: DType
    size: int
    store: int = 0  # which of the results it is
    is_constant = False


FAULT = Own(Role.FAULT, "fault", DType.U32, 1)
ZERO_DIVISOR = Own(Role.FAULT, "zero_divisor", DType.U32, 1)


@dataclass(frozen=True, eq=False)
class Packed(Interned):
    """A constant in the layout that a kernel wants, which `nest` makes at load time."""

    nest: Nest
    is_constant = True

    @property
    def dtype(self) -> DType:
        return self.nest.value.dtype

    @property
    def size(self) -> int:
        return self.nest.size

    def __str__(self) -> str:
        return f"packed{self.digest % 10**6}"


@dataclass(frozen=True)
class Overlap:
    """What a launch may do while the one before it still runs, and what the next one needs."""

    settled: frozenset[Source] = frozenset()  # complete before the previous launch is
    release_late: bool = False  # the next launch counts on the previous one being complete


@dataclass
class Frame:
    """Declares a parameter for each tensor when the kernel first uses it."""

    chip: Chip
    nest: Nest
    overlap: Overlap
    declare: Callable[..., lang.Array]  # the next parameter
    arguments: list[Source] = field(default_factory=list)  # one for each parameter
    waited: bool = False
    _arrays: dict[tuple[object, ...], lang.Array] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> list[Own]:
        """One for each of the nest's stores."""
        pairs = zip(self.nest.stores, apart(self.nest.value), strict=True)
        return [
            Own(Role.OUTPUT, f"out{number or ''}", value.dtype, store.room, number)
            for number, (store, value) in enumerate(pairs)
        ]

    def array(self, tensor: Source, **geometry: Hashable) -> lang.Array:
        """A tensor's array, or given `extents`, `strides` and `box`, that of its tensor map."""
        if (key := (tensor, *geometry.values())) not in self._arrays:
            self.arguments.append(tensor)
            self._arrays[key] = self.declare(tensor, **geometry)
        return self._arrays[key]

    def provide(self, tensor: Source, array: lang.Array) -> None:
        """Makes a block's own array stand for a tensor, which then needs no parameter."""
        self._arrays[tensor,] = array

    def has(self, tensor: Source) -> bool:
        return (tensor,) in self._arrays

    def may_read(self, tensor: Source) -> bool:
        if isinstance(tensor, Held):
            return False
        return self.waited or tensor.is_constant or tensor in self.overlap.settled

    def cache(self, tensor: Source) -> lang.Cache:
        # Only the wait is sure to drop stale lines from a processor's own cache.
        is_fresh = self.waited or tensor.is_constant
        return lang.Cache.DEFAULT if is_fresh else lang.Cache.COHERENT

    def wait(self, *, release: bool = True) -> None:
        """Waits for the previous launch, once, and lets the next start as early as it may."""
        if self.waited:
            return
        self.waited = True
        if release and not self.overlap.release_late:
            lang.launch_dependents()
        lang.grid_dependency_wait()
        if release and self.overlap.release_late:
            lang.launch_dependents()
