"""The page of `inspect --html`: one file, whose own policy lets it load nothing else."""

from __future__ import annotations

import base64
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from importlib import resources

from fusewright.tools.analysis.inspection import Inspection
from fusewright.tools.analysis.survey import Survey
from fusewright.tools.cli.display import amount, counted, microseconds
from fusewright.tools.cli.inspect_report import STAGES, about_estimates, about_model
from fusewright.tools.cli.page.graph import KINDS, draw_graph, kind_of
from fusewright.tools.cli.page.kernels import TABS, kernel_table, kernel_templates
from fusewright.tools.cli.page.markup import Content, Markup, definitions, tag
from fusewright.tools.cli.page.plot import roofline_figure


def render(title: str, found: Survey, inspection: Inspection | None) -> str:
    style, script = (
        Markup(resources.files(__name__).joinpath(name).read_text("utf-8"))
        for name in ("page.css", "page.js")
    )
    allowed = f"style-src {_hash(style)}; script-src {_hash(script)}; img-src data:"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=f"default-src 'none'; {allowed}"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{title} · Fusewright"),
        tag("style", style),
    )
    heading = tag("header", tag("h1", title), tag("p", about_model(found), _options(inspection)))
    if inspection and inspection.kernels:
        rest: Content = _compiled(found, inspection), tag("script", script)
    else:
        rest = _problems(found), _model(found)
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', heading, rest), lang='en')}\n"


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _options(inspection: Inspection | None) -> str:
    if inspection is None:
        return ""
    chip, precision = inspection.compilation.target.chip, inspection.compilation.recipe.precision
    return f" · compiled for {chip.name}{f' in {precision}' if precision else ''}"


def _card(title: str, *content: Content, id: str | None = None) -> Markup:
    return tag("section", tag("h2", title), content, id=id)


def _problems(found: Survey) -> Markup:
    if not found.has_problems:
        return _card("No kernels", tag("p", "A run of this model launches nothing."))
    missing = sorted(found.unsupported_operators.items())
    items = [tag("li", tag("b", name), ": ", ", ".join(nodes)) for name, nodes in missing]
    items += (tag("li", problem) for problem in found.other_problems)
    return _card("Not supported, so there are no kernels", tag("ul", items), id="problems")


def _model(found: Survey, fed: Mapping[str, str] | None = None) -> Markup:
    def values(title: str, types: Mapping[str, str]) -> Content:
        rows = (tag("tr", tag("td", name), tag("td", kind)) for name, kind in types.items())
        return tag("h3", title), tag("table", tag("tbody", rows), class_="values")

    def as_fed(name: str, kind: str) -> str:
        return kind if not fed or fed[name] in kind else f"{kind}, here {fed[name]}"

    inputs = {name: as_fed(name, kind) for name, kind in found.inputs.items()}
    operators = (
        tag("li", tag("b", name), f" {count}", class_="bad" * (name in found.unsupported_operators))
        for name, count in found.operators.items()
    )
    parts = values("Inputs", inputs), values("Outputs", found.outputs), tag("h3", "Operators")
    return _card("Model", tag("div", parts, tag("ul", operators, class_="chips")), id="model")


def _compiled(found: Survey, inspection: Inspection) -> Iterator[Content]:
    kernels, compilation = inspection.kernels, inspection.compilation
    totals = {
        "Launches": f"{inspection.launches:,}",
        "Distinct kernels": f"{len(inspection.codes):,}",
        "Read and written": amount(inspection.traffic, "B"),
        "Arithmetic": amount(inspection.flops, "FLOP"),
    }
    if inspection.outlooks:
        totals["Estimated"] = f"{microseconds(inspection.estimated_seconds)} µs"
        totals["Far from the roofline"] = f"{sum(each.count for each in inspection.cliffs):,}"
    if inspection.roofline:
        seconds = sum(each.seconds * each.count for each in inspection.kernels)
        totals["Kernels, each timed alone"] = f"{microseconds(seconds)} µs"
    yield definitions(totals, id="totals")
    used = {kind_of(each) for each in kernels}
    kinds = (tag("li", tag("i", class_=k), k) for k in (*KINDS, "other") if k in used)
    plot = _card("Roofline", tag("ul", kinds, class_="legend"), roofline_figure(inspection))
    fed = {name: str(list(array.shape)) for name, array in compilation.feeds.items()}
    yield tag("div", plot, _model(found, fed), id="overview")
    yield _explorer(found, inspection)
    note = tag(
        "p", " ".join([inspection.registers[1], *about_estimates(inspection)]), class_="note"
    )
    yield _card("Kernels", tag("div", kernel_table(inspection, found), class_="wide"), note)
    yield kernel_templates(inspection, found)


def _explorer(found: Survey, inspection: Inspection) -> Markup:
    has_stages = inspection.compilation.has_stages
    graphs: list[Content] = [tag("p", STAGES, class_="note")] if has_stages else []
    for stage, group in itertools.groupby(inspection.kernels, lambda each: each.stage):
        kernels = list(group)
        if has_stages:
            graphs.append(tag("h3", f"Stage {stage}, run {counted(kernels[0].count, 'time')}"))
        graphs.append(draw_graph(kernels, found, inspection.cliffs))
    hint = "Find a node or kernel; Enter goes to the next"
    search = tag("input", type="search", id="search", placeholder=hint, aria_label=hint)
    tabs = (tag("button", title, data_level=level.value) for level, title in TABS.items())
    chosen = tag("div", id="about"), tag("nav", tabs), tag("pre", id="code", tabindex=0)
    zoom = tag("label", tag("input", type="checkbox", id="zoom"), " Actual size")
    graph = _card(
        "Fused graph",
        tag("div", search, zoom, id="tools"),
        tag("div", graphs, id="graph", tabindex=0),
    )
    return tag("div", graph, tag("section", chosen), id="explorer")
