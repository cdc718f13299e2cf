"""A GPU as a device. A run replays one graph of launches, on the caller's current stream."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.recent import Recent
from fusewright.core.system import forking
from fusewright.errors import DeviceError, InputError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.plan.arena import Arena
from fusewright.plan.launches import Launch
from fusewright.runtime import dlpack, host
from fusewright.runtime.constants import Block, Constants
from fusewright.runtime.device import AnyArray, CompiledPlan, Device, Feeds, LiveSizes, LoadedPlan
from fusewright.runtime.gpu import memory, timing
from fusewright.runtime.gpu.arrays import (
    DeviceArray,
    Fetcher,
    Origin,
    OutputPool,
    address_of,
    array_in,
    current_stream_of,
    front_of,
    give_back,
    use_on,
)
from fusewright.runtime.gpu.driver import (
    BoundCollective,
    BoundFunction,
    Gpu,
    PlanCall,
    RunOrder,
    launch_in_turn,
    load_functions,
    uses_bulk_copies,
)
from fusewright.runtime.gpu.graphs import Graphs
from fusewright.runtime.libraries import CurrentStream, stream_of
from fusewright.runtime.peers import Peers, peers_for
from fusewright.runtime.workspace import CheckRoom, Workspace, address_table

ALIGNMENT = 16  # of a kernel's parameters
MOST_LENT_GRAPHS = 4  # of a plan, since PyTorch's allocator moves among a few addresses

MOST_SIZED_GRAPHS = 4  # of one set of variants, in a plan with run-time extents
_MOST_SETS = 32

_Copies = Sequence[tuple[Buffer, AnyArray]]
_Chosen = tuple[list[PlanCall], Graphs | None]


class GpuDevice(Device):
    lookahead = 2

    def __init__(self, gpu: Gpu, *, is_lent: bool = False) -> None:
        self.name, self.gpu, self._is_lent = f"the {gpu.name}", gpu, is_lent
        self._constants = Constants(partial(memory.DeviceBlock, gpu), partial(memory.upload, gpu))
        self._fetcher = Fetcher(gpu)
        self._current_streams: dict[type, CurrentStream | None] = {}

    def load(self, compiled: CompiledPlan) -> LoadedPlan:
        self.gpu.check_runs(compiled.chip, compiled.code, "program")

        def check_room(arena: Arena, size: Callable[[int], int]) -> None:
            if not self._is_lent:
                compiled.check_room(self.name, self.free_bytes(), arena, size)

        most = MOST_LENT_GRAPHS if self._is_lent else 1
        most = MOST_SIZED_GRAPHS if compiled.plan.has_extents else most
        peers = peers_for(compiled.plan, self.peers)
        with self.gpu:
            return GpuPlan(self.gpu, compiled, self._constants, most, check_room, peers)

    def zeros(self, dtype: DType, shape: tuple[int, ...]) -> AnyArray:
        with self.gpu:
            block = memory.zeroed(self.gpu, math.prod(shape) * dtype.bytes)
        return array_in(self.gpu, block, dtype.numpy, shape)

    def copy_of(self, array: Array) -> DeviceArray:
        with self.gpu:
            return array_in(self.gpu, memory.upload(self.gpu, array), array.dtype, array.shape)

    def resident(self, tensor: AnyArray) -> DeviceArray:
        if isinstance(tensor, DeviceArray):
            return tensor
        return self.copy_of(host.dense(np.asarray(tensor)))

    def front(self, tensor: AnyArray, rows: int) -> AnyArray:
        if isinstance(tensor, DeviceArray):
            return front_of(tensor, rows)
        return super().front(tensor, rows)

    def stack(self, tensors: Sequence[AnyArray]) -> AnyArray:
        gpu, first = self.gpu, tensors[0]
        rows = list(map(self.resident, tensors))
        size = math.prod(first.shape) * first.dtype.itemsize
        with gpu:
            block = memory.DeviceBlock(gpu, size * len(rows))
            borrowed = use_on(gpu, rows, 0)
            for place, row in enumerate(rows if size else ()):
                to = block.address + place * size
                gpu.call(gpu.calls.queue_copy, to, address_of(row), size, gpu.stream)
            if borrowed:
                give_back(gpu, borrowed, 0)
        shape = len(rows), *first.shape
        return array_in(gpu, block, first.dtype, shape, current_stream_of(rows))

    def fetch(self, tensor: AnyArray) -> Callable[[], Array]:
        if not isinstance(tensor, DeviceArray):
            return super().fetch(tensor)
        arrival = self._fetcher(tensor)
        return partial(_checked, arrival, self.peers) if self.peers else arrival

    def free_bytes(self) -> int:
        with self.gpu:
            return int(self.gpu.call(self.gpu.calls.free_and_total_bytes)[0])

    def accept(self, value: object) -> AnyArray:
        if isinstance(value, DeviceArray) and value.is_on(self.gpu):
            return value
        if not isinstance(value, np.ndarray | np.generic):
            kind, ordinal = dlpack.place_of(value)
            if kind in self.gpu.kinds and ordinal == self.gpu.place.ordinal:
                return self._borrow(value)
        return super().accept(value)

    def _borrow(self, value: object) -> DeviceArray:
        """It is ready on its library's current stream, or is made ready on the default one."""
        gpu, kind = self.gpu, type(value)
        if kind not in self._current_streams:
            gpu.check_shared()
            self._current_streams[kind] = stream_of(kind, gpu.place.ordinal)
        current = self._current_streams[kind]
        view = dlpack.borrow(value, dlpack.UNORDERED if current else gpu.dlpack_stream)
        if not view.is_contiguous:
            raise InputError("an array on the GPU must be contiguous; pass a copy that is")
        return DeviceArray(gpu, view, Origin(current() if current else 0, current))


class GpuPlan(LoadedPlan):
    """A graph has its arguments baked in, so a user's kernel with scalars is queued as it is."""

    def __init__(
        self,
        gpu: Gpu,
        compiled: CompiledPlan,
        constants: Constants,
        most_graphs: int,
        check_room: CheckRoom,
        peers: Peers | None,
    ) -> None:
        plan = self._plan = compiled.plan
        self._gpu, self._lock = gpu, forking.lock()
        # Two kernels share an SM only if they divide its L1 in the same way.
        self._prefer_shared = uses_bulk_copies({launch.kernel for launch in plan.variants})
        # A graph that the caller has captured may launch a user's kernel at any time.
        is_users = bool(plan.scalars) and not plan.has_extents
        binaries = {kernel: code.binary for kernel, code in compiled.code.items()}
        self._functions = load_functions(
            gpu, binaries, prefer_shared=self._prefer_shared, lasts=is_users
        )
        staged = *plan.inputs, *plan.outputs
        self._staging = {buffer: memory.StagingBuffer(gpu, buffer) for buffer in staged}
        self._pools = {buffer: OutputPool(gpu, buffer) for buffer in plan.outputs}
        placed = constants.place(compiled, self._launch_once)
        allocators = partial(memory.zeroed, gpu), partial(memory.PinnedBlock, gpu)
        space = self._workspace = Workspace(compiled, placed, *allocators, check_room)
        self._faults = space.faults
        bound = zip(plan.variants, space.arguments, space.grids, strict=True)
        self._bound: dict[Launch, PlanCall] = {
            launch: BoundCollective(peers, launch, space.words, places)
            if peers and launch.collective
            else BoundFunction(gpu, self._functions[launch.kernel], space.words, places, grid)
            for launch, places, grid in bound
        }
        self._calls = [self._bound[launch] for launch in plan.launches]
        is_capturable = peers is None or (peers.is_capturable and gpu.captures)
        is_graph = plan.launches and not is_users and is_capturable
        self._graphs = Graphs(gpu, self._calls, space, most_graphs) if is_graph else None
        # Each set of variants has its own graphs.
        self._choices = [plan.scalars.index(each.choice) for each in plan.launches if each.choice]
        self._by_choices = Recent[tuple[int, ...], _Chosen](_MOST_SETS)
        self._chosen_for: tuple[Any, ...] | None = None
        # One launch on nothing but the caller's memory has no other run to wait for.
        self._is_bare = not is_graph and len(self._calls) == 1 and not space.has_memory
        self._captured: set[Block | None] = set()  # arenas that a caller's graph may still use
        self._turns, self._is_sending = RunOrder(gpu), False
        if space.has_memory:
            gpu.wait()

    @cached_property
    def _sent(self) -> Any:
        """After this event, pinned inputs may be rewritten."""
        return self._gpu.event_of(self)

    def run_at(self, addresses: list[int], scalars: tuple[Any, ...], stream: int) -> None:
        gpu = self._gpu
        with self._lock:
            if self._is_bare:
                self._workspace.pack(addresses, scalars)
                self._calls[0].launch(gpu.queue(stream))
                return
            with gpu:
                if not gpu.is_capturing(stream):
                    self._take_turn(addresses, scalars, stream)
                elif not self._workspace.fits(scalars):
                    raise DeviceError(
                        "a run cannot take more memory while it is captured in a graph; "
                        "run it at these sizes first"
                    )
                else:  # whoever replays the caller's graph orders it
                    self._captured.add(self._workspace.scratch)
                    self._choose(scalars)
                    self._workspace.pack(addresses, scalars)
                    launch_in_turn(self._calls, gpu.queue(stream))

    def run(self, feeds: Feeds, live: LiveSizes = LiveSizes()) -> dict[str, AnyArray]:
        with self._lock, self._gpu:
            if on_device := _on_device(feeds):
                return self._run_on_device(feeds, live, on_device)
            self._run_staged(feeds, live)
            pinned = {b.name: self._staging[b].fetch(live.shape(b)) for b in self._plan.outputs}
            self._gpu.wait()
            self._faults.check()
            return {name: array.copy() for name, array in pinned.items()}

    def wait(self) -> None:
        with self._lock, self._gpu:
            self._turns.wait()
            self._faults.check()

    def time_runs(self, feeds: Feeds, repeats: int, live: LiveSizes = LiveSizes()) -> list[float]:
        with self._timing(feeds, live) as addresses:
            work = partial(self._launch, addresses, live.scalars, self._gpu.stream)
            return timing.time_whole(self._gpu, work, repeats)

    def time_launches(
        self, feeds: Feeds, repeats: int, live: LiveSizes = LiveSizes()
    ) -> list[float]:
        with self._timing(feeds, live) as addresses:
            self._workspace.pack(addresses, live.scalars)
            gpu, each = self._gpu, [partial(call.launch, self._gpu.stream) for call in self._calls]
            return timing.time_each_cold(gpu, each, repeats, prefer_shared=self._prefer_shared)

    @contextmanager
    def _timing(self, feeds: Feeds, live: LiveSizes) -> Iterator[list[int]]:
        with self._lock, self._gpu:
            use_on(self._gpu, _on_device(feeds), 0)
            yield self._run_staged(feeds, live)
            self._faults.check()

    def _run_on_device(
        self, feeds: Feeds, live: LiveSizes, on_device: list[DeviceArray]
    ) -> dict[str, AnyArray]:
        gpu, current = self._gpu, current_stream_of(on_device)
        if gpu.is_capturing(stream := current() if current else 0):
            raise DeviceError(
                "a run cannot be captured in a graph, since its outputs' memory is used again; "
                'capture the model under torch.compile(backend="fusewright")'
            )
        self._make_room(live.scalars)
        (inputs, copies), addresses = self._place_inputs(feeds), []
        borrowed = use_on(gpu, on_device, stream)
        origin = Origin(self._turns, current, self._faults)
        outputs: dict[str, AnyArray] = {}
        try:
            for buffer, pool in self._pools.items():
                array = outputs[buffer.name] = pool.take(live.shape(buffer), origin, stream)
                addresses.append(address_of(array))
            self._take_turn(addresses + inputs, live.scalars, stream, copies)
        finally:
            if borrowed:
                give_back(gpu, borrowed, stream)
        return outputs

    def _run_staged(self, feeds: Feeds, live: LiveSizes) -> list[int]:
        """On the default stream, which the host must then wait for. Gives the addresses."""
        self._make_room(live.scalars)
        inputs, copies = self._place_inputs(feeds)
        addresses = [self._staging[b].address(live.shape(b)) for b in self._plan.outputs] + inputs
        self._take_turn(addresses, live.scalars, 0, copies, is_awaited=True)
        return addresses

    def _place_inputs(self, feeds: Feeds) -> tuple[list[int], _Copies]:
        """Their addresses, and those that have to be copied there for kernels to read them."""
        addresses, copies = [], []
        for buffer, name in self._workspace.inputs:
            if name is None:
                at = 0
            elif not isinstance(x := feeds[name], DeviceArray) or (at := address_of(x)) % ALIGNMENT:
                if buffer.role is Role.STATE:
                    raise InputError(f"the state {name!r} must be an aligned array on the GPU")
                at = self._staging[buffer].address(x.shape)
                copies.append((buffer, x))
            addresses.append(at)
        return addresses, copies

    def _take_turn(
        self,
        addresses: list[int],
        scalars: tuple[Any, ...],
        stream: int,
        copies: _Copies = (),
        *,
        is_awaited: bool = False,
    ) -> None:
        """Every run that uses the plan's own memory comes through here."""
        queue = self._gpu.queue(stream)
        self._make_room(scalars)
        self._turns.precede(stream)
        try:
            if self._faults.any_set:
                self._turns.wait()
                self._faults.check("in an earlier run, ")
            if copies:
                self._copy_in(copies, queue, is_awaited)
            self._launch(addresses, scalars, queue)
        finally:
            self._turns.ran_on(stream)

    def _make_room(self, scalars: tuple[Any, ...]) -> None:
        if not self._workspace.fits(scalars):
            self._turns.wait()
            self._workspace.grow(scalars)
            self._gpu.wait()  # for its counters to be zero

    def _copy_in(self, copies: _Copies, queue: Any, is_awaited: bool) -> None:
        gpu, from_host = self._gpu, False
        for buffer, value in copies:
            if isinstance(value, DeviceArray):
                self._staging[buffer].align(address_of(value), value.shape, queue)
                continue
            if self._is_sending:
                gpu.call(gpu.calls.await_event, self._sent)
                self._is_sending = False
            self._staging[buffer].send(np.asarray(value), queue)
            from_host = True
        if from_host and not is_awaited:
            gpu.call(gpu.calls.record_event, self._sent, queue)
            self._is_sending = True

    def _choose(self, scalars: tuple[Any, ...]) -> None:
        if not self._choices or scalars is self._chosen_for:
            return
        key = tuple(scalars[place] for place in self._choices)
        if (found := self._by_choices.use(key)) is None:
            calls = [self._bound[launch] for launch in self._plan.chosen(scalars)]
            graphs = self._graphs and Graphs(self._gpu, calls, self._workspace, MOST_SIZED_GRAPHS)
            found = self._by_choices.keep(key, (calls, graphs))
        (self._calls, self._graphs), self._chosen_for = found, scalars

    def _launch(self, addresses: list[int], scalars: tuple[Any, ...], queue: Any) -> None:
        self._choose(scalars)
        if self._graphs:
            self._graphs.replay(addresses, scalars, queue)
        else:
            self._workspace.pack(addresses, scalars)
            launch_in_turn(self._calls, queue)

    def _launch_once(self, launch: Launch, addresses: list[int]) -> None:
        call = BoundFunction(self._gpu, self._functions[launch.kernel], address_table(addresses))
        call.launch(self._gpu.stream)


def _checked(arrival: Callable[[], Array], peers: Peers) -> Array:
    """A collective that is aborted lets its stream go on, with whatever it had so far."""
    contents = arrival()
    peers.check()
    return contents


def _on_device(feeds: Feeds) -> list[DeviceArray]:
    return [each for each in feeds.values() if isinstance(each, DeviceArray)]
