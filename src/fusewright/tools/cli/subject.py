"""The model that a command works on, with its target and its feeds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx import ModelProto

from fusewright.core.dtypes import Array
from fusewright.core.system.writing import destination
from fusewright.errors import InputError
from fusewright.frontend.onnx.external import files_of
from fusewright.frontend.onnx.file import load_proto
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.frontend.onnx.sources import is_exported, source_of
from fusewright.runtime.device import Device
from fusewright.runtime.targets import Target, find_target
from fusewright.session.executable import Executable
from fusewright.session.interface import recipe_of
from fusewright.session.recipe import Recipe, StoredModel
from fusewright.session.saved.container import is_saved
from fusewright.session.saved.programs import open_saved
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.cli import display
from fusewright.tools.cli.files import possible_paths
from fusewright.tools.cli.inputs import gather_feeds


@dataclass(frozen=True)
class Subject:
    recipe: Recipe
    target: Target
    source: Path | None = None  # its ONNX file
    saved: Executable | None = None  # with the code of a saved program
    feeds: dict[str, Array] = field(default_factory=dict)

    @property
    def is_saved(self) -> bool:
        return isinstance(self.recipe.source, StoredModel)

    @property
    def onnx(self) -> Path | OnnxModel:
        return self.source or self.recipe.model

    @property
    def output_names(self) -> list[str]:
        """A saved program's model is not read for this, as that needs its custom operators."""
        graph = ModelProto.FromString(self.recipe.source.skeleton).graph
        return list(dict.fromkeys(each.name for each in graph.output))

    def open_device(self) -> Device:
        return self.saved.compiler.device if self.saved else self.target.open()

    def fed(self, inputs: Sequence[str] | None, shapes: Sequence[str] | None, seed: int) -> Subject:
        feeds, invented = gather_feeds(self.recipe, inputs or [], shapes or [], seed)
        for name in invented:
            array = feeds[name]
            how = "all ones" if array.size > 1 and (array == 1).all() else f"random, seed {seed}"
            display.say(f"Filled in input {name}: {array.dtype}{list(array.shape)}, {how}.")
        return replace(self, feeds=feeds)

    def compiled(self, device: Device | None) -> Compilation:
        with display.timed(self.readied):
            return Compilation(self.recipe, self.target, self.feeds, device, self.saved)

    @property
    def readied(self) -> str:
        return f"{'Prepared' if self.saved else 'Compiled'} for {self.target.chip.name}"


def check_destination(path: Path, model: Path, inputs: Sequence[str] | None = None) -> None:
    """Refuses, before any work, to write over a file that the command reads."""
    fed = (each for source in inputs or () for each in possible_paths(source))
    replaces = destination(path, spared=[model, *fed]).exists()
    # A pipe can be read only once.
    if replaces and model.is_file() and not (is_saved(model) or is_exported(model)):
        destination(path, spared=files_of(model, load_proto(model)))


def open_subject(
    path: Path, target: str, precision: str | None, *, tune: bool, simulate: bool = False
) -> Subject:
    if tune and simulate:
        raise InputError("--tune times kernels on a device, so it cannot go with --simulate")
    if not is_saved(path):
        found = find_target(target, simulate=simulate)
        recipe = recipe_of(source_of(path), None, precision, tune=tune)
        return Subject(recipe, found, None if is_exported(path) else path)
    if precision or tune:
        option = "--precision" if precision else "--tune"
        raise InputError(f"{path} is compiled already; give {option} to `fusewright compile`")
    recipe, executable, notes = open_saved(path, None if target == "auto" else target)
    if simulate or executable.compiler.target.simulate:
        return Subject(recipe, Target(executable.compiler.target.chip, simulate=True, named=True))
    for note in notes:
        if note != getattr(executable.compiler.target, "reason", None):  # a run raises that one
            display.say(f"Note: {note}.")
    return Subject(recipe, executable.compiler.target, saved=executable)
