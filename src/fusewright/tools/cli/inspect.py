"""The `inspect` command."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from onnx import ModelProto

from fusewright.core.system.writing import replacing
from fusewright.errors import UnsupportedError
from fusewright.frontend.onnx.sources import source_of
from fusewright.runtime.targets import find_target
from fusewright.session.saved.container import is_saved
from fusewright.session.saved.programs import read_recipe
from fusewright.tools.analysis.dimensions import dimension_facts
from fusewright.tools.analysis.inspection import Inspection, Level, listings
from fusewright.tools.analysis.survey import Survey, survey
from fusewright.tools.cli import display, inspect_report, page
from fusewright.tools.cli.options import Inputs, Model, Precision, Seed, Shapes, TargetName, Tune
from fusewright.tools.cli.subject import Subject, check_destination, open_subject

_REPEATS = 10  # of a kernel that is timed for the page


def inspect(
    model: Model,
    inputs: Inputs = None,
    shapes: Shapes = None,
    target: TargetName = "auto",
    precision: Precision = None,
    tune: Tune = False,
    ir: Annotated[
        Level | None, typer.Option(help="Print only the IR at this level of the compiler.")
    ] = None,
    kernel: Annotated[
        str | None,
        typer.Option(metavar="WHICH", help="Only the kernel of this number, name or node."),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a page with the graph, a roofline and the code."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, and nothing else.")
    ] = False,
    seed: Seed = 0,
) -> None:
    """List a model's inputs, operators and unsupported parts, and the kernels that it becomes."""
    if ir and html:
        raise typer.BadParameter("the page of --html has the IR at every level, so leave out --ir")
    if ir and as_json:
        raise typer.BadParameter("--ir prints text, so leave out --json")
    if html:
        check_destination(html, model, inputs)

    def inspected() -> Inspection:
        opened = open_subject(model, target, precision, tune=tune)
        subject = replace(opened, saved=None).fed(inputs, shapes, seed)  # saved kernels keep no IR
        return _inspect(subject, is_timed=html is not None)

    if ir:
        with display.aside(True):
            whole = inspected()
        inspect_report.print_listings(list(listings(whole, kernel, ir)), ir)
        return
    if target != "auto":
        find_target(target)
    with display.aside(as_json):
        found, inspection = survey(_proto(model)), None
        if not as_json:
            inspect_report.print_survey(model, found)
        if not found.has_problems:
            try:
                inspection = inspected()
            except UnsupportedError as error:
                found = replace(found, other_problems=[str(error)])
        if not as_json:
            _print(found, inspection, kernel)
        if html:
            text = page.render(model.name, found, inspection).encode()
            with replacing(html) as file:
                file.write(text)
            display.say(f"Wrote {html}.")
    if as_json:
        report = {"model": str(model)} | inspect_report.as_json(found, inspection, kernel)
        print(json.dumps(report, indent=2, allow_nan=False))


def _print(found: Survey, inspection: Inspection | None, wanted: str | None) -> None:
    if not inspection:
        inspect_report.print_problems(found)
        return
    inspect_report.print_kernels(inspection, inspection.select(wanted), found)
    made = inspection.compilation
    if made.has_stages or made.executable.askers or made.recipe.signature.static_shapes is None:
        inspect_report.print_dimensions(dimension_facts(made.recipe, made.target, made.feeds))


def _proto(path: Path) -> ModelProto:
    if is_saved(path):
        saved: ModelProto = ModelProto.FromString(read_recipe(path).model.skeleton)
        return saved
    return source_of(path).proto()


def _inspect(subject: Subject, *, is_timed: bool) -> Inspection:
    """A chip that is absent has no device, even if this machine's GPU could run its code."""
    tunes = subject.recipe.tune
    has_device = (tunes and not subject.is_saved) or (
        (tunes or is_timed) and subject.target.is_present
    )
    compilation = subject.compiled(subject.open_device() if has_device else None)
    if not (is_timed and has_device):
        return Inspection(compilation)
    inspection = Inspection(compilation, _REPEATS)
    inspection.measure_roofline()
    return inspection
