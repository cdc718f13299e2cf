"""Whole programs, which is where the driver's graphs, scalars and stages come in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from fusewright.core.dtypes import Array, DType
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.runtime.targets import Target
from fusewright.session.program import Program
from fusewright.session.recipe import Recipe
from fusewright.session.stages import evaluate
from fusewright.tools.check.case import Case, Facts, judged
from fusewright.tools.check.graphs import Draws, onnx_model

_WIDTH = 64


@dataclass(frozen=True)
class ProgramTrial:
    """One program takes each number of rows of `x` in turn."""

    model: ModelProto
    x: Array
    lengths: tuple[int, ...]

    def facts(self) -> Facts:
        return {"lengths": list(self.lengths)}

    def run(self, target: Target) -> Facts:
        recipe = Recipe(OnnxModel(self.model), {"x": ((1, len(self.x)), *self.x.shape[1:])})
        program, got, wanted = Program(recipe.executable(target), recipe), {}, {}
        for length in self.lengths:
            name, feeds = f"y of {length} rows", {"x": self.x[:length]}
            got[name] = np.asarray(program.run(feeds)["y"])
            wanted[name] = evaluate(recipe.graphs, feeds)["y"]
        return judged(got, wanted)


def program_cases() -> Iterator[Case]:
    yield Case("program/sizes-that-vary", _block)
    yield Case("program/loop", _recurrence)


def _varying(nodes: str, x: Array, weights: Mapping[str, Array], *lengths: int) -> ProgramTrial:
    model = onnx_model(nodes, {"x": x}, **weights)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return ProgramTrial(model, x, lengths)


def _block() -> ProgramTrial:
    draw = Draws(DType.F16)
    nodes = """
        normal = LayerNormalization(x, scale)
        wide = MatMul(normal, up)
        active = Gelu(wide)
        narrow = MatMul(active, down)
        y = Add(x, narrow)
    """
    up, down = draw(_WIDTH, 4 * _WIDTH, scale=0.1), draw(4 * _WIDTH, _WIDTH, scale=0.1)
    weights = {"scale": draw(_WIDTH), "up": up, "down": down}
    return _varying(nodes, draw(150, _WIDTH), weights, 150, 33, 70, 1)


def _recurrence() -> ProgramTrial:
    draw = Draws()
    weights = {name: draw(1, 4 * _WIDTH, _WIDTH, scale=0.1) for name in ("w", "r")}
    return _varying(f"y = LSTM<hidden_size = {_WIDTH}>(x, w, r)", draw(7, 2, _WIDTH), weights, 7, 5)
