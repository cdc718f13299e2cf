"""The fused graph: a box for each launch, and an edge for each stored value that it reads."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from fusewright.fusion.buffer import Buffer, Role
from fusewright.tools.analysis.kernels import KernelFacts
from fusewright.tools.analysis.survey import Survey
from fusewright.tools.cli.inspect_report import typed
from fusewright.tools.cli.page.layout import Spot, lay_out
from fusewright.tools.cli.page.markup import Markup, shortened, tag

Vertex = KernelFacts | Buffer

KINDS = "matmul", "matvec", "attention", "reduction", "pointwise"

_WIDTH, _HEIGHT, _PITCH, _MARGIN = 216, 42, 68, 16
_PORT_WIDTH = 150


def kind_of(kernel: KernelFacts) -> str:
    """What colours it."""
    return next((kind for kind in KINDS if kernel.name.startswith(kind)), "other")


def operators_in(kernel: KernelFacts, found: Survey) -> str:
    kinds = (found.operator_of.get(origin) for origin in kernel.launch.origins)
    return ", ".join(dict.fromkeys(filter(None, kinds)))


def draw_graph(kernels: Sequence[KernelFacts], found: Survey, cliffs: Container[Vertex]) -> Markup:
    sources = _sources(kernels)
    widths = {each: _PORT_WIDTH if isinstance(each, Buffer) else _WIDTH for each in sources}
    spots = lay_out(sources, widths)
    width = max(spot.x + spot.width / 2 for spot in spots) + 2 * _MARGIN
    height = max(spot.row for spot in spots) * _PITCH + _HEIGHT + 2 * _MARGIN
    edges = (edge for spot in spots for edge in _edges(spot))
    boxes = (_box(spot, found, spot.vertex in cliffs) for spot in spots if spot.width)
    drawing = tag("g", edges, boxes, transform=f"translate({_MARGIN} {_MARGIN})")
    size = {"width": round(width), "height": height}
    return tag(
        "svg", drawing, **size, viewBox=f"0 0 {round(width)} {height}", aria_label="The fused graph"
    )


def _sources(kernels: Sequence[KernelFacts]) -> dict[Vertex, list[Vertex]]:
    sources: dict[Vertex, list[Vertex]] = {}
    writers: dict[Buffer, Vertex] = {}
    for kernel in kernels:
        for buffer in kernel.operands:
            if buffer.role in (Role.INPUT, Role.STATE) and buffer not in writers:
                writers[buffer], sources[buffer] = buffer, []
        touched = (*kernel.operands, *kernel.results)
        sources[kernel] = list(dict.fromkeys(writers[b] for b in touched if b in writers))
        writers |= dict.fromkeys(kernel.results, kernel)
    return sources | {b: [last] for b, last in writers.items() if b.role is Role.OUTPUT}


def _edges(spot: Spot[Vertex]) -> Iterator[Markup]:
    top, count = spot.row * _PITCH, len(spot.above)
    for place, above in enumerate(sorted(spot.above, key=lambda each: each.x)):
        x = spot.x + (place - (count - 1) / 2) * min(24, spot.width / count)
        start, bend = top - _PITCH + _HEIGHT, top - (_PITCH - _HEIGHT) // 2
        path = f"M{above.x:.0f} {start}C{above.x:.0f} {bend} {x:.0f} {bend} {x:.0f} {top}"
        path += "m-3 -5l3 5l3 -5" if spot.width else f"v{_HEIGHT}"
        source = above.vertex
        stored = source.results if isinstance(source, KernelFacts) else [source]
        number = source.number if isinstance(source, KernelFacts) else None
        hint = tag("title", ", ".join(map(typed, stored)))
        yield tag("path", hint, d=path, class_="edge", data_from=number)


def _box(spot: Spot[Vertex], found: Survey, is_cliff: bool) -> Markup:
    vertex, corner = spot.vertex, f"translate({spot.x - spot.width / 2:.0f} {spot.row * _PITCH})"
    if isinstance(vertex, Buffer):
        lines, letters = (vertex.name, f"{vertex.dtype}{list(vertex.shape)}"), 20
        style, number, radius = "port", None, _HEIGHT // 2
    else:
        name = f"{'! ' * is_cliff}{vertex.number} {vertex.name}"
        lines, letters = (name, operators_in(vertex, found)), 30
        style, number, radius = f"box {kind_of(vertex)}", vertex.number, 7
    middle = spot.width / 2
    return tag(
        "g",
        tag("title", " — ".join(lines)),
        tag("rect", width=spot.width, height=_HEIGHT, rx=radius),
        tag("text", shortened(lines[0], letters), x=middle, y=18, class_="first"),
        tag("text", shortened(lines[1], letters + 4), x=middle, y=33, class_="second"),
        transform=corner,
        class_=style + " cliff" * is_cliff,
        data_kernel=number,
    )
