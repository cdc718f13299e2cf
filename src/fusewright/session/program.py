"""The public surface: `compile` and `load`, and the `Program` that they give."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fusewright.errors import InputError, ModelError
from fusewright.runtime.targets import find_target
from fusewright.session.executable import Executable
from fusewright.session.interface import TensorInfo, inputs_of, outputs_of, recipe_of
from fusewright.session.recipe import Recipe
from fusewright.session.saved import container, programs
from fusewright.session.signature import Shapes


@dataclass(frozen=True)
class CompiledKernel:
    name: str
    assembly: str = field(repr=False)
    binary: bytes = field(repr=False)


class Program:
    """A compiled model, as `compile` or `load` gives it."""

    def __init__(self, executable: Executable, recipe: Recipe | None = None) -> None:
        self._executable, self._recipe = executable, recipe

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Gives the outputs by name, which no later run overwrites. Any thread may call it.

        NumPy arrays in give NumPy arrays out. If any input is on the GPU (through DLPack), the
        outputs stay there, and the call does not wait for them.
        """
        plan, tensors = self._executable.prepare(feeds)
        return plan.run(tensors)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """Those that `run` must be fed, in the model's order, with what `shapes` says of them."""
        return inputs_of(self._executable.signature)

    @cached_property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """What the model does not declare is inferred. Nothing is compiled for that."""
        if self._recipe is None:
            raise InputError("only a program that `compile` or `load` gave lists its outputs")
        return outputs_of(self._recipe)

    @property
    def kernels(self) -> tuple[CompiledKernel, ...]:
        """Every launch of one run, in order. Where shapes vary, those of the latest run."""
        plans = self._executable.latest.ran
        codes = (each.code[launch.kernel] for each in plans for launch in each.plan.launches)
        return tuple(CompiledKernel(code.name, code.assembly, code.binary) for code in codes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, its options and its kernels so far to one file, whole or not at all."""
        if self._recipe is None:
            raise InputError("only a program that `compile` or `load` gave can be saved")
        programs.save(container.path_of(path), self._recipe, self._executable)

    def __repr__(self) -> str:
        return f"<fusewright.Program for {self._executable.compiler.target.chip.name}>"


def compile(
    model: Any,
    target: str = "auto",
    *,
    shapes: Shapes | None = None,
    precision: str | None = None,
    tune: bool = False,
    simulate: bool = False,
) -> Program:
    """Compiles an ONNX model or a program of torch.export, each as a path, bytes or an object.

    `target` is "auto", "cpu", "cuda", "hip", a GPU by its number, such as "cuda:1", or a chip such
    as "sm_90" or "x86-64-v3", which only `run` needs.
    `shapes` pins dynamic dimensions, by input name; without it the model is compiled for the
    shapes that `run` meets. `precision` is "f16" or "bf16", and runs a float32 model in that type,
    with the same inputs and outputs; or "tf32", which lets a GPU round the operands of float32
    products for its tensor cores. `tune` times several configs of each kernel on the device,
    and remembers the winners. `simulate` runs the kernels in the simulator, which checks them.
    """
    # Importing ONNX takes longer than loading a saved program, so only this does it.
    from fusewright.frontend.onnx.sources import source_of

    found = find_target(target, simulate=simulate)
    try:
        recipe = recipe_of(source_of(model), shapes, precision, tune=tune)
    except ModelError:
        if isinstance(model, str | os.PathLike) and container.is_saved(model):
            problem = f"{model} is a saved program, not an ONNX model; open it with `load`"
            raise InputError(problem) from None
        raise
    return Program(recipe.executable(found), recipe)


def load(path: str | os.PathLike[str], target: str | None = None) -> Program:
    """Opens what `Program.save` wrote, in that release or any later one.

    The file is executable code: load only what you trust. A warning says if it had to be compiled
    again, or cannot run here. `target` is as for `compile`, and replaces the one that was saved.
    """
    opened = programs.open_saved(container.path_of(path), target)
    for note in opened.notes:
        warnings.warn(note, stacklevel=2)
    return Program(opened.executable, opened.recipe)


def executable_of(program: Program) -> Executable:
    """Internal: the way to a program's plan, and to that plan on its device."""
    return program._executable
