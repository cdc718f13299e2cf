"""The table of launches, and what is shown about the one that is chosen."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.kernel.ir import Kernel
from fusewright.tools.analysis.inspection import Inspection, Level, kernel_listing
from fusewright.tools.analysis.kernels import KernelFacts
from fusewright.tools.analysis.survey import Survey
from fusewright.tools.cli.display import amount, microseconds, percent
from fusewright.tools.cli.inspect_report import registers_in_words, typed
from fusewright.tools.cli.page.graph import kind_of, operators_in
from fusewright.tools.cli.page.markup import Markup, preformatted, tag

_SHARED_LEVELS = Level.SCHEDULE, Level.KERNEL, Level.LLVM, Level.ASSEMBLY
TABS = dict(
    zip(
        (Level.FUSED, *_SHARED_LEVELS),
        ("Loop nest", "Schedule", "Kernel IR", "LLVM IR", "Assembly"),
        strict=True,
    )
)


def _figures(kernel: KernelFacts, inspection: Inspection) -> dict[str, tuple[str, float]]:
    """As text, and as what they sort by."""
    traffic, registers = kernel.launch.traffic, inspection.registers.get(kernel.launch.kernel)
    figures: dict[str, tuple[str, float]] = {
        "Bytes": (amount(traffic, "B"), traffic),
        "FLOPs": (amount(kernel.flops), kernel.flops),
        "Registers": (registers_in_words(registers), registers.count if registers else 0),
    }
    if inspection.compilation.has_stages:
        figures["Launches"] = f"{kernel.count:,}", kernel.count
    if inspection.roofline:
        share = inspection.roofline.share(kernel)
        figures["Time, µs"] = microseconds(kernel.seconds), kernel.seconds
        figures["Of roofline"] = percent(share), share or 0
    return figures


def kernel_table(inspection: Inspection, found: Survey) -> Markup:
    figures = {each: _figures(each, inspection) for each in inspection.kernels}
    heads = [_head("#", "number"), *map(_head, ("Kernel", "Operators", "Stored because"))]
    heads += (_head(title, "number") for title in figures[inspection.kernels[0]])
    rows = (
        tag(
            "tr",
            tag("td", str(each.number), class_="number", data_value=each.number),
            tag("td", tag("button", tag("i", class_=kind_of(each)), each.name, class_="name")),
            tag("td", operators_in(each, found)),
            tag("td", each.reason),
            (tag("td", text, class_="number", data_value=n) for text, n in figures[each].values()),
            data_kernel=each.number,
        )
        for each in inspection.kernels
    )
    return tag("table", tag("thead", tag("tr", heads)), tag("tbody", rows), id="kernels")


def _head(title: str, style: str | None = None) -> Markup:
    return tag("th", tag("button", title), class_=style)


def kernel_templates(inspection: Inspection, found: Survey) -> Iterator[Markup]:
    """A browser lays none of these out until it is asked for. Launches share their code."""
    firsts: dict[Kernel, int] = {}
    for each in inspection.kernels:
        first = firsts.setdefault(each.launch.kernel, each.number)
        about = _about(each, inspection, found)
        yield tag("template", about, id=f"about-{each.number}", data_code=first)
        for level in TABS if first == each.number else [Level.FUSED]:
            text = preformatted(kernel_listing(each, level))
            yield tag("template", text, id=f"{level}-{each.number}")


def _about(facts: KernelFacts, inspection: Inspection, found: Survey) -> list[Markup]:
    kernel = facts.launch.kernel
    figures = {title: text for title, (text, _) in _figures(facts, inspection).items()}
    figures["Blocks"], figures["Threads"] = f"{kernel.blocks:,}", str(kernel.threads)
    figures["Shared"] = amount(kernel.shared_bytes, "B")
    stored = tag("code", ", ".join(map(typed, facts.results)))
    nodes = (
        tag("li", tag("b", found.operator_of.get(origin, "")), " ", origin)
        for origin in facts.launch.origins
    )
    return [
        tag("h3", tag("i", class_=kind_of(facts)), f"{facts.number} {facts.name}"),
        tag("dl", (tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items() if v)),
        tag("p", "Stores ", stored, f", because {facts.reason}."),
        tag("ul", nodes, class_="chips nodes"),
    ]
