"""Updates: kernels that write part of a buffer, through an index map."""

from __future__ import annotations

from fusewright.core.index import flatten
from fusewright.errors import UnsupportedError
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.inlining import Inliner
from fusewright.fusion.nest import Destination, Nest
from fusewright.fusion.splitting import point_at, position_of
from fusewright.graph import nodes as g


def state_of(node: g.Node) -> g.Input | None:
    """The mutable input that a chain of updates, or a routine, writes into."""
    if isinstance(node, g.Opaque) and node.place < node.routine.states:
        node = node.arguments[node.place]
    while isinstance(node, g.Update):
        node = node.target
    return node if isinstance(node, g.Input) and node.mutable else None


def needs_snapshot(state: g.Input, inliner: Inliner, outputs: set[g.Node]) -> bool:
    """Whether anything wants a state's old contents, which a copy then keeps for it."""
    version: g.Node = state
    wanted = False
    while updates := [u for u in inliner.users[version] if _updates(u, version)]:
        others = len(inliner.users[version]) > 1 or version in outputs
        if len(set(updates)) > 1 or (others and version is not state):
            raise UnsupportedError(f"{state.name!r} is needed as it was between two of its updates")
        wanted, version = wanted or others, updates[0]
    return wanted


def copy_of(buffer: Buffer, node: g.Node) -> Nest:
    return Nest.over(node.axes, e.load(buffer, position_of(node.axes)))


def state_buffer(state: g.Input) -> Buffer:
    return Buffer(state.name, Role.STATE, state.dtype, state.shape)


def scattering(node: g.Update, inliner: Inliner) -> Nest:
    axes = node.values.axes
    coordinates = [axis.index for axis in axes]
    coordinates[node.axis] = e.lookup(inliner.use(node.places), node.shape[node.axis])
    nest = Nest.over(axes, inliner.use(node.values))
    place = flatten(coordinates, node.shape).substitute(point_at(nest.flat.index, axes))
    return Nest(nest.axes, nest.value, (Destination.at(place, node.size),))


def _updates(user: g.Node, version: g.Node) -> bool:
    return isinstance(user, g.Update) and user.target is version
