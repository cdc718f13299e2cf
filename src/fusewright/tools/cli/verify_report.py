"""What `verify` says."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import ModelProto

from fusewright.core.dtypes import Array
from fusewright.session.recipe import Recipe
from fusewright.tools.analysis.judging import Outcome
from fusewright.tools.analysis.localising import CheckedLaunch, Localiser
from fusewright.tools.analysis.survey import survey
from fusewright.tools.analysis.verification import Verification, all_agree
from fusewright.tools.cli.display import listing, say, table
from fusewright.tools.tolerance import Comparison

REFERENCE = "the float64 reference"

_WORDS = {
    Outcome.UNCHECKED: "has no reference",
    Outcome.RIGHT: "ok",
    Outcome.SENSITIVE: "sensitive",
    Outcome.WRONG: "WRONG",
}


def _detail(comparison: Comparison) -> str:
    allowed = "" if comparison.tolerance is None else f" (tolerance {comparison.tolerance:g})"
    if comparison.problem:
        return comparison.problem + (allowed if comparison.error is not None else "")
    if comparison.error is None:
        return "equal"
    return f"relative error {comparison.error:.1e}{allowed}"


def print_outputs(run: Verification, outputs: Mapping[str, Comparison], what: str) -> None:
    if run.failure:
        say(f"The run failed: {run.failure}")
        return
    say(f"Compared the outputs {what}:")
    rows = []
    for name, value in run.outputs.items():
        each, kind = outputs.get(name), f"{value.dtype}{list(value.shape)}"
        verdict = (
            ("DIFFERS" if each.problem else "ok", _detail(each)) if each else ("not given", "")
        )
        rows.append([name, kind, *verdict])
    table(rows, "<<<<")


def blame_oracle(run: Verification, oracle: str, want: Mapping[str, Array]) -> bool:
    """Lets the reference decide between the target and another oracle, and says how it did."""
    if run.failure:
        return False
    is_right = all_agree(run.compare(run.outputs, run.reference))
    theirs = {n: c for n, c in run.compare(want, run.reference).items() if c.problem}
    if is_right and not theirs:
        say(f"Both the target and {oracle} agree with {REFERENCE}, and their errors add up.")
    elif is_right:
        say(f"The target agrees with {REFERENCE}. What differs from it is {oracle}:")
    else:
        others = f" So does what is given by {oracle}:" if theirs else ""
        say(f"The target differs from {REFERENCE} too.{others}")
    table([[name, _detail(each)] for name, each in theirs.items()], "<<")
    return is_right


def print_steps(kernels: Localiser) -> None:
    say(f"Compared each kernel with {REFERENCE}, on the values that it read:")
    rows = []
    for step in kernels.worst.values():
        detail = _found_in(step) if step.outcome is not Outcome.UNCHECKED else ""
        rows.append([str(step.number), step.launch.kernel.name, _WORDS[step.outcome], detail])
    table(rows, "><<<")


def explain(kernels: Localiser, recipe: Recipe, oracle: str) -> str:
    """Prints the cause of a mismatch, and gives it in short."""
    if step := kernels.first.get(Outcome.WRONG):
        _print_step("The first kernel that goes wrong is", step, recipe)
        return f"{_title(step)} is the first that goes wrong"
    if kernels.is_wrong_together:
        say("Each kernel is right when it is launched alone, but not in the whole run.")
        return "the launches disturb each other: the memory plan or their overlap is wrong"
    say("No kernel is further from the reference than rounding explains, on the values it read.")
    right = [each for each in kernels.worst.values() if each.comparison.error]
    if step := kernels.first.get(Outcome.SENSITIVE):
        _print_step("The first in which the last bits of an operand matter is", step, recipe)
    elif step := max(right, key=lambda each: each.comparison.error or 0, default=None):
        _print_step("The largest error is that of", step, recipe)
    if step := kernels.first.get(Outcome.UNCHECKED):
        say(f"Some could not be checked, from {_title(step)} on.")
    cure = "leave out --precision" if recipe.precision else "try real inputs"
    return (
        f"the outputs differ from {oracle}, as the model amplifies rounding; "
        f"{cure}, or raise --tolerance"
    )


def _found_in(step: CheckedLaunch) -> str:
    return (f"in {step.store.buffer.name}: " if step.store else "") + _detail(step.comparison)


def _title(step: CheckedLaunch) -> str:
    return f"kernel {step.number} ({step.launch.kernel.name})"


def _print_step(lead: str, step: CheckedLaunch, recipe: Recipe) -> None:
    kinds = survey(ModelProto.FromString(recipe.model.skeleton))
    again = f", on launch {step.trip + 1} of its loop" if step.trip else ""
    say(f"{lead} {_title(step)}{again}:")
    say(f"  {_found_in(step)}")
    origins = (step.store or step.launch).origins
    listing("  nodes: ", map(kinds.labelled, origins or ["none; it only copies"]))
