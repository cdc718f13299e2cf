"""A plan's launches as the driver's graphs, which are kept and patched as addresses move."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from fusewright.core.recent import Recent
from fusewright.runtime.gpu.driver import BoundFunction, Gpu, PlanCall
from fusewright.runtime.workspace import Workspace

MOST_UNPATCHED = 16  # if a graph cannot be patched


def _patchable(calls: Sequence[PlanCall]) -> list[BoundFunction]:
    """All of them, or none if there is a collective, whose nodes are another library's."""
    kernels = [call for call in calls if isinstance(call, BoundFunction)]
    return kernels if len(kernels) == len(calls) else []


class LaunchGraph:
    """One or more calls as a graph, with the arguments that they have now."""

    def __init__(self, gpu: Gpu, calls: Sequence[PlanCall]) -> None:
        self._gpu, self._calls = gpu, _patchable(calls)
        # Its nodes name what is patched.
        self.graph, self._nodes = (
            gpu.graph_of(self._calls) if self._calls else (gpu.capture(calls), [])
        )
        gpu.release_with(self, gpu.calls.destroy_graph, self.graph)
        self.executable = gpu.call(gpu.calls.instantiate, self.graph, 0)
        gpu.release_with(self, gpu.calls.destroy_executable, self.executable)
        self._parameters = [(call.blocks, gpu.node_parameters(call)) for call in self._calls]

    def patch(self, places: Iterable[int]) -> None:
        """Reads these calls' arguments again. Replays that are already queued keep the old."""
        gpu = self._gpu
        assert gpu.calls.patch_node
        for place in places:
            (call := self._calls[place]).refresh()
            if call.blocks != self._parameters[place][0]:
                self._parameters[place] = call.blocks, gpu.node_parameters(call)
            node = self._nodes[place], self._parameters[place][1]
            gpu.call(gpu.calls.patch_node, self.executable, *node)


class Graphs:
    """A graph for each of the latest sets of addresses and sizes, which come again and again.

    Once there are `most`, the oldest is patched for a new set. If it cannot be, more
    are kept, and the oldest is replaced.
    """

    def __init__(
        self, gpu: Gpu, calls: Sequence[PlanCall], workspace: Workspace, most: int
    ) -> None:
        self._gpu, self._calls, self._workspace = gpu, calls, workspace
        self._kept: Recent[LaunchGraph, list[int]]
        self._patches = bool(gpu.calls.patch_node and _patchable(calls))
        self._kept = Recent(most if self._patches else MOST_UNPATCHED)
        self._users = defaultdict[int | None, set[int]](set)  # the calls that take each word
        for n, call in enumerate(_patchable(calls)):
            for place in (*call.places, call.grid):
                self._users[place].add(n)
        self._addresses: list[int] | None = None  # of the latest graph
        self._layouts = workspace.layouts

    def replay(self, addresses: list[int], scalars: Sequence[int], queue: Any) -> None:
        if scalars:
            addresses = [*addresses, *scalars]
            if self._layouts != self._workspace.layouts:  # all of them have the old arena
                self._kept.clear()
                self._addresses, self._layouts = None, self._workspace.layouts
        if addresses != self._addresses:
            stale, self._addresses = self._addresses, None
            for graph, baked in reversed(self._kept.items()):  # for so few, quicker than hashing
                if baked is not stale and baked == addresses:
                    self._kept.move_to_end(graph)
                    break
            else:
                baked = self._kept.keep(graph := self._graph_for(addresses), addresses)
            self._latest, self._addresses = graph.executable, baked
        self._gpu.call(self._gpu.calls.launch_graph, self._latest, queue)

    def _graph_for(self, addresses: list[int]) -> LaunchGraph:
        self._workspace.pack(addresses, ())
        if len(self._kept) < self._kept.most or not self._patches:
            return LaunchGraph(self._gpu, self._calls)
        graph, baked = self._kept.popitem(last=False)
        moved = [n for n, address in enumerate(addresses) if address != baked[n]]
        graph.patch({call for place in moved for call in self._users[place]})
        return graph
