"""A plan's launches as graphs, which have their addresses baked in. All need the context."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from fusewright.fusion.buffer import Buffer
from fusewright.runtime.gpu.driver import BoundFunction, Gpu
from fusewright.runtime.workspace import Workspace

MOST_UNPATCHED = 16


class LaunchGraph:
    """One or more calls as a graph, with the arguments that they have now."""

    def __init__(self, gpu: Gpu, calls: Sequence[BoundFunction]) -> None:
        self._gpu, self._calls = gpu, calls
        self.graph, self._nodes = gpu.graph_of(calls)  # its nodes name what is patched
        gpu.release_with(self, gpu.calls.destroy_graph, self.graph)
        self.executable = gpu.call(gpu.calls.instantiate, self.graph, 0)
        gpu.release_with(self, gpu.calls.destroy_executable, self.executable)
        self._parameters = [gpu.node_parameters(call) for call in calls]

    def patch(self, places: Iterable[int]) -> None:
        """Reads these calls' arguments again. Replays that are already queued keep the old."""
        gpu = self._gpu
        assert gpu.calls.patch_node
        for place in places:
            self._calls[place].refresh()
            node = self._nodes[place], self._parameters[place]
            gpu.call(gpu.calls.patch_node, self.executable, *node)


class Graphs:
    """A graph for each of the latest sets of addresses, which allocators hand out again and again.

    Once there are `most`, the oldest is patched for a new set. If the driver cannot patch, more
    are kept, and the oldest is replaced.
    """

    def __init__(
        self,
        gpu: Gpu,
        calls: Sequence[BoundFunction],
        workspace: Workspace,
        buffers: Sequence[Buffer],
        most: int,
    ) -> None:
        self._gpu, self._calls, self._workspace, self._buffers = gpu, calls, workspace, buffers
        self._most = most if gpu.calls.patch_node else MOST_UNPATCHED
        self._users = [workspace.launches_with(buffer) for buffer in buffers]
        self._bound = [0] * len(buffers)
        self.kept: list[tuple[list[int], LaunchGraph]] = []  # the latest first

    def replay(self, addresses: list[int], stream: Any) -> None:
        """With one address for each of the buffers."""
        if self._calls:
            graph = self._graph_for(addresses)
            self._gpu.call(self._gpu.calls.launch_graph, graph.executable, stream)

    def bind(self, addresses: list[int]) -> None:
        """Points the calls themselves at these."""
        for n in _moved(self._bound, addresses):
            self._workspace.bind(self._buffers[n], addresses[n])
        self._bound = addresses

    def _graph_for(self, addresses: list[int]) -> LaunchGraph:
        kept = self.kept
        for place, (baked, graph) in enumerate(kept):
            if baked == addresses:
                if place:
                    kept.insert(0, kept.pop(place))
                return graph
        self.bind(addresses)
        if len(kept) == self._most and self._gpu.calls.patch_node:
            baked, graph = kept.pop()
            graph.patch({place for n in _moved(baked, addresses) for place in self._users[n]})
        else:
            graph = LaunchGraph(self._gpu, self._calls)
        kept.insert(0, (addresses, graph))
        del kept[self._most :]
        return graph


def _moved(before: list[int], now: list[int]) -> list[int]:
    return [n for n, address in enumerate(now) if address != before[n]]
