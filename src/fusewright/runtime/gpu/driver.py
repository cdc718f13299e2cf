"""A GPU as its driver shows it: its context, its errors, and the order of work on it."""

from __future__ import annotations

import functools
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from fusewright.core.dtypes import Array
from fusewright.core.system import forking
from fusewright.core.system.lifetimes import when_gone
from fusewright.core.system.threads import in_threads
from fusewright.errors import DeviceError
from fusewright.kernel import ir
from fusewright.plan.launches import Launch
from fusewright.plan.overlap import is_dependent_launch
from fusewright.runtime import dlpack
from fusewright.runtime.gpu.calls import Calls, DriverFunction
from fusewright.runtime.peers import Peers
from fusewright.runtime.workspace import address_table
from fusewright.target.chip import Chip
from fusewright.target.cpu.chips import usable_cores

INHERITED = (
    "this process was forked from one that had used the GPU, and so cannot use it; "
    'start processes with multiprocessing\'s "spawn", or use the target "cpu"'
)


class NoDeviceError(DeviceError):
    """The machine has none, as opposed to one that cannot be used."""


def unusable(vendor: str, cause: str, cure: str, *, is_there: bool = True) -> DeviceError:
    kind = DeviceError if is_there else NoDeviceError
    return kind(f'no {vendor} GPU can be used: {cause}; {cure}, or use the target "cpu"')


class Described(Protocol):
    """What a kernel takes in place of a pointer, in host memory at `address`."""

    address: int

    def describe(self, buffer_address: int, scalars: Sequence[int]) -> None: ...


class Gpu(ABC):
    """Calls need its context, which is current inside `with gpu:`.

    A stream is known by its handle's number, and the default one by 0. `queue` gives what the
    driver takes for it, and `stream` is that of the default one.
    """

    vendor: str
    kinds: tuple[int, ...]  # the DLPack devices whose arrays it can use
    checks_context: bool  # a launch fails, and does no harm, if the context is not current
    pinned_flags: int  # for host memory that kernels can reach
    untimed_flags: int  # for an event that only orders
    captures = False  # it can make a graph of all that is queued on a stream
    is_inherited = False  # from the process that forked this one

    def __init__(self, api: Any, calls: Calls, place: dlpack.DeviceId, name: str) -> None:
        self.api, self.calls, self.place, self.name = api, calls, place, name
        default = self.dlpack_stream = dlpack.DEFAULT_STREAMS[place.kind]
        self.queue = functools.lru_cache(64)(lambda stream: calls.stream(stream or default))
        self.stream = self.queue(0)
        self.lasting_modules: dict[Hashable, Any] = {}
        self.capture_lock = threading.Lock()  # calls that involve every stream break a capture
        self._unreleased: deque[tuple[Callable[[Any], Any], Any]] = deque()
        self._held: deque[tuple[Any, object]] = deque()
        self._held_lock = threading.Lock()
        self._spare_events: list[Any] = []
        # The events that end runs on other streams, which a release has to wait for too.
        self.unfinished: dict[int, Any] = {}
        _opened.add(self)

    @abstractmethod
    def __enter__(self) -> None: ...

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    @property
    @abstractmethod
    def chip(self) -> Chip:
        """A known chip whose code this GPU runs, with this GPU's own sizes."""

    @property
    @abstractmethod
    def cache_bytes(self) -> int:
        """Of the last cache before its memory."""

    @abstractmethod
    def check_runs(self, chip: Chip, kernels: Iterable[ir.Kernel], what: str) -> None:
        """Raises DeviceError unless this GPU runs the kernels as they are compiled for `chip`."""

    @abstractmethod
    def follow_all_streams(self, stream: int) -> None:
        """Makes a stream wait for what every stream has queued, even one since destroyed."""

    @abstractmethod
    def load_module(self, binary: bytes) -> tuple[Any, Any]:
        """The module, and what `calls.unload` takes for it. Several threads may load at once."""

    @abstractmethod
    def prepare(self, function: Any, kernel: ir.Kernel, *, prefer_shared: bool) -> int:
        """Sets up a loaded function, and gives the shared bytes that a launch has to ask for."""

    @abstractmethod
    def node_parameters(self, call: BoundFunction) -> Any: ...

    @abstractmethod
    def add_node(self, graph: Any, after: Sequence[Any], parameters: Any) -> Any: ...

    def graph_of(self, calls: Sequence[BoundFunction]) -> tuple[Any, list[Any]]:
        """A graph that runs the calls in turn, and its nodes in that order."""
        graph, nodes = self.call(self.calls.create_graph, 0), list[Any]()
        try:
            for call in calls:
                call.refresh()
                nodes.append(self.add_node(graph, nodes[-1:], self.node_parameters(call)))
        except BaseException:
            self.calls.destroy_graph(graph)
            raise
        return graph, nodes

    def capture(self, calls: Sequence[PlanCall]) -> Any:
        """A graph of all that the calls queue, if it `captures`."""
        raise NotImplementedError

    def launch_dependent(self, call: BoundFunction, queue: Any) -> None:
        """A programmatic dependent launch, if the driver has those: it may start early."""
        call.launch(queue)

    def is_capturing(self, stream: int) -> bool:
        return bool(stream and self.call(self.calls.is_capturing, self.queue(stream)))

    def check_ordinal(self, ordinal: int, count: int, variable: str) -> None:
        if ordinal >= count:
            raise NoDeviceError(
                f"there is no {self.vendor} GPU number {ordinal}: this process sees {count}, "
                f"numbered from 0; name one of those, or check {variable}"
            )

    def check_shared(self) -> None:  # noqa: B027
        """Raises DeviceError if other libraries' streams would mean nothing to this driver."""

    def tensor_map(self, source: ir.TensorMapped) -> Described:
        raise DeviceError(f"the {self.name} has no tensor map for {source.name}")

    def call(self, function: DriverFunction, *arguments: Any) -> Any:
        """What a driver function returns besides its status: nothing, one value, or a tuple."""
        if self.is_inherited:
            raise DeviceError(INHERITED)
        results = function(*arguments)
        if results[0]:
            name, status = function.__name__, results[0].name
            raise DeviceError(f"the {self.vendor} driver failed in {name}: {status}")
        return results[1] if len(results) == 2 else results[1:]

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        """Releases a handle once its owner is gone and the work queued until then is done."""
        when_gone(owner, self._release, release, handle, at_exit=False)

    def _release(self, release: Callable[[Any], Any], handle: Any) -> None:
        if not self.is_inherited:
            self._unreleased.append((release, handle))
            self._release_all()

    def _release_all(self) -> None:
        """The collector may call at any time. During a capture, this is left to a later call."""
        if not self.capture_lock.acquire(blocking=False):
            return
        try:
            while self._unreleased:
                with self:
                    release, handle = self._unreleased.popleft()
                    self.calls.await_stream(self.stream)
                    while self.unfinished:
                        self.calls.await_event(self.unfinished.popitem()[1])
                    release(handle)
        except DeviceError:
            pass  # a context that has failed refuses these too, and the next real call reports that
        finally:
            self.capture_lock.release()

    def wait(self) -> None:
        self.call(self.calls.await_stream, self.stream)
        self._let_go()
        if self._unreleased:
            self._release_all()

    def hold(self, owner: object, stream: int) -> None:
        """Keeps `owner` alive until the stream's work so far is done, and lets earlier ones go."""
        self._let_go()
        event = self._event()
        self.call(self.calls.record_event, event, self.queue(stream))
        self._held.append((event, owner))

    def _let_go(self) -> None:
        done = []  # dropped outside the lock, since that runs another library's code
        with self._held_lock:
            while self._held and not self.calls.query_event(self._held[0][0])[0]:
                done.append(self._held.popleft())
                self._spare_events.append(done[-1][0])

    def order(self, first: int, then: int) -> None:
        """Makes one stream wait for the work that another has queued so far."""
        if first != then:
            event = self._event()
            self.call(self.calls.record_event, event, self.queue(first))
            self.call(self.calls.follow_event, self.queue(then), event, 0)
            self._spare_events.append(event)

    def event_of(self, owner: object, *, is_timed: bool = False) -> Any:
        event = self.call(self.calls.create_event, 0 if is_timed else self.untimed_flags)
        self.release_with(owner, self.calls.destroy_event, event)
        return event

    def _event(self) -> Any:
        try:
            return self._spare_events.pop()
        except IndexError:
            return self.call(self.calls.create_event, self.untimed_flags)


_opened: weakref.WeakSet[Gpu] = weakref.WeakSet()


def refuse_inherited(api: Any) -> None:
    """A driver that the parent used for one GPU is of no use for another either."""
    if any(gpu.is_inherited and gpu.api is api for gpu in _opened):
        raise DeviceError(INHERITED)


def _disown() -> None:
    """A driver's threads are not copied, so a child that calls it fails or hangs."""
    for gpu in _opened:
        gpu.is_inherited, gpu.checks_context = True, False


forking.in_child(_disown)


class RunOrder:
    """A plan's runs share an arena and staging memory, so each waits for the one before it.

    A caller may destroy a stream once its call returns, so a run there leaves an event. The
    default stream is always there to be asked, so a run on it costs nothing.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._is_aside = gpu, False

    @functools.cached_property
    def _done(self) -> Any:
        return self._gpu.event_of(self)

    def precede(self, stream: int) -> None:
        """Makes a stream wait for the runs so far."""
        gpu = self._gpu
        if self._is_aside:
            gpu.call(gpu.calls.follow_event, gpu.queue(stream), self._done, 0)
        elif stream:
            gpu.order(0, stream)

    def wait(self) -> None:
        """Makes the host wait for them."""
        self.precede(0)
        self._gpu.wait()

    def ran_on(self, stream: int) -> None:
        """Ends a turn that began with `precede`."""
        gpu = self._gpu
        if stream:
            gpu.call(gpu.calls.record_event, self._done, gpu.queue(stream))
            gpu.unfinished[id(self._done)] = self._done
        self._is_aside = bool(stream)


def uses_bulk_copies(kernels: Iterable[ir.Kernel]) -> bool:
    statements = (statement for kernel in kernels for statement in ir.walk(kernel.body))
    return any(isinstance(statement, ir.BulkCopy) for statement in statements)


class Function:
    """A kernel that the driver has loaded. One that `lasts` is never unloaded."""

    def __init__(
        self,
        gpu: Gpu,
        kernel: ir.Kernel,
        binary: bytes,
        *,
        prefer_shared: bool = False,
        lasts: bool = False,
    ) -> None:
        modules, key = gpu.lasting_modules if lasts else {}, (binary, kernel.shared_bytes)
        if (module := modules.get(key)) is None:
            module, owner = gpu.load_module(binary)
            modules[key] = module
            if not lasts:
                gpu.release_with(self, gpu.calls.unload, owner)
        self.kernel, self.overlaps = kernel, is_dependent_launch(kernel)
        self._binary = binary  # HIP does not promise to copy it
        self.handle = gpu.call(gpu.calls.find_function, module, kernel.name.encode())
        self.launch_bytes = gpu.prepare(self.handle, kernel, prefer_shared=prefer_shared)


def load_functions(
    gpu: Gpu, binaries: Mapping[ir.Kernel, bytes], **options: bool
) -> dict[ir.Kernel, Function]:
    """On every core, since NVIDIA's driver takes up to seconds to translate a kernel's PTX."""

    def load(kernel: ir.Kernel) -> Function:
        with gpu:
            return Function(gpu, kernel, binaries[kernel], **options)

    longest_first = sorted(binaries, key=lambda kernel: -len(binaries[kernel]))
    return dict(zip(longest_first, in_threads(load, longest_first, usable_cores()), strict=True))


class BoundFunction:
    """A function with its arguments, which the driver reads each time that it is given.

    They are the 8-byte `words` at `places`, or all of them. `grid` is the place of its number of
    blocks, if that is not the kernel's own.
    """

    def __init__(
        self,
        gpu: Gpu,
        function: Function,
        words: Array,
        places: Sequence[int] | None = None,
        grid: int | None = None,
    ) -> None:
        kernel, start = function.kernel, words.ctypes.data
        self.gpu, self.function, self._words = gpu, function, words.data
        self._blocks = (kernel.blocks,) if grid is None else words.data[grid:]
        self._fixed = function.handle, kernel.threads, function.launch_bytes
        self.grid, self.may_start_early = grid, function.overlaps
        self.places = range(words.size) if places is None else places
        self._table = address_table(start + place * words.itemsize for place in self.places)
        self.pointers: int = self._table.ctypes.data  # what the driver takes as its parameters
        self._maps: list[tuple[Described, int, Sequence[int]]] = []
        for position, parameter in enumerate(kernel.parameters):
            if isinstance(parameter, ir.TensorMapped):
                scalars = self.places[len(kernel.parameters) :] if parameter.live else ()
                self._maps.append((gpu.tensor_map(parameter), self.places[position], scalars))
                self._table[position] = self._maps[-1][0].address

    @property
    def blocks(self) -> int:
        return self._blocks[0]

    def refresh(self) -> None:
        """Brings the tensor maps up to date with the words."""
        for tensor_map, place, scalars in self._maps:
            tensor_map.describe(self._words[place], scalars and [self._words[n] for n in scalars])

    def launch(self, queue: Any) -> None:
        """It needs no context."""
        if not (blocks := self._blocks[0]):
            return
        if self._maps:
            self.refresh()
        gpu, (handle, threads, shared) = self.gpu, self._fixed
        arguments = handle, blocks, 1, 1, threads, 1, 1, shared, queue, self.pointers, 0
        # The caller's library has nearly always made the context current, and it is slow to.
        if not gpu.checks_context or gpu.calls.launch(*arguments)[0]:
            with gpu:
                gpu.call(gpu.calls.launch, *arguments)


class BoundCollective:
    """A collective step, with the places of its two addresses among the `words`."""

    def __init__(self, peers: Peers, step: Launch, words: Array, places: Sequence[int]) -> None:
        self._peers, self._step, self._words, self._places = peers, step, words.data, places

    def launch(self, queue: Any) -> None:
        operand, result = (self._words[place] for place in self._places)
        self._peers.exchange(self._step, operand, result, int(queue))


PlanCall = BoundFunction | BoundCollective


def launch_in_turn(calls: Sequence[PlanCall], queue: Any) -> None:
    """Only a kernel that follows another of these may start early."""
    follows_kernel = False
    for call in calls:
        if isinstance(call, BoundCollective):
            call.launch(queue)
        elif follows_kernel and call.may_start_early and call.blocks:
            call.gpu.launch_dependent(call, queue)
        else:
            call.launch(queue)
        follows_kernel = isinstance(call, BoundFunction)
