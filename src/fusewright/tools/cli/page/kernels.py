"""The table of launches, and what is shown about the one that is chosen."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.kernel.ir import Kernel
from fusewright.tools.analysis.inspection import Inspection, Level, kernel_listing
from fusewright.tools.analysis.kernels import KernelFacts
from fusewright.tools.analysis.survey import Survey
from fusewright.tools.cli.inspect_report import figures, laid_out, typed
from fusewright.tools.cli.page.graph import kind_of, operators_in
from fusewright.tools.cli.page.markup import Markup, definitions, preformatted, tag

TABS = {
    Level.FUSED: "Loop nest",
    Level.SCHEDULE: "Schedule",
    Level.KERNEL: "Kernel IR",
    Level.LLVM: "LLVM IR",
    Level.ASSEMBLY: "Assembly",
}


def kernel_table(inspection: Inspection, found: Survey) -> Markup:
    figured = {each: figures(each, inspection) for each in inspection.kernels}
    heads = [_head("#", "number"), *map(_head, ("kernel", "operators", "stored because"))]
    heads += (_head(title, "number") for title in figured[inspection.kernels[0]])
    rows = (
        tag(
            "tr",
            tag("td", str(each.number), class_="number", data_value=each.number),
            tag("td", tag("button", tag("i", class_=kind_of(each)), each.name, class_="name")),
            tag("td", operators_in(each, found)),
            tag("td", "; ".join(dict.fromkeys(store.reason for store in each.stores))),
            (tag("td", text, class_="number", data_value=n) for text, n in figured[each].values()),
            data_kernel=each.number,
            class_="cliff" if each in inspection.cliffs else None,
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
    texts = {title: text for title, (text, _) in figures(facts, inspection).items() if text}
    stored = (
        tag(
            "p",
            "Stores ",
            tag("code", typed(each.buffer)),
            laid_out(each),
            f", because {each.reason}.",
        )
        for each in facts.stores
    )
    nodes = (
        tag("li", tag("b", found.operator_of.get(origin, "")), " ", origin)
        for origin in facts.launch.origins
    )
    cliff = inspection.cliffs.get(facts)
    return [
        tag("h3", tag("i", class_=kind_of(facts)), f"{facts.number} {facts.name}"),
        definitions(texts),
        *([tag("p", f"Far from its roofline: {cliff}.", class_="bad")] if cliff else []),
        *stored,
        tag("ul", nodes, class_="chips nodes"),
    ]
