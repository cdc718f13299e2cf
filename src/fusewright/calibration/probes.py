"""A model that also gives a few numbers about its inner values, which its kernels reduce."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from fusewright.calibration.editing import EditedModel, Wiring, bodies_of, kind_of
from fusewright.core.dtypes import Array


class Probes:
    """A probe gives a row of numbers each time that its graph runs: never, once, or in a loop."""

    def __init__(self, model: EditedModel) -> None:
        self.model = model.copy()
        self.wiring = Wiring(self.model)
        self._outputs: dict[Hashable, str] = {}
        self._owners = {  # the wiring keeps each body's object alive
            id(body): (node, self.wiring.homes[key])
            for key, node in self.wiring.nodes.items()
            for body in bodies_of(node)
        }
        self._one_row = self.model.constant("one_row", [1, -1])
        self._has_run = self.model.constant("has_run", np.ones((1, 1), np.float32))

    def __contains__(self, subject: Hashable) -> bool:
        return subject in self._outputs

    def add(self, graph: GraphProto, kind: str, *inputs: str, **given: Any) -> str:
        return self.model.add(graph, kind, inputs, f"calibration/{kind}", **given)

    def as_float(self, graph: GraphProto, name: str) -> str:
        return self.add(graph, "Cast", name, to=TensorProto.FLOAT)

    def as_row(self, graph: GraphProto, name: str) -> str:
        return self.add(graph, "Reshape", name, self._one_row)

    def watch(self, subject: Hashable, graph: GraphProto, parts: Sequence[str], count: int) -> None:
        """`parts` are float32, and have `count` elements in all."""
        pieces = (self.as_row(graph, each) for each in parts)
        rows, width = self.add(graph, "Concat", self._has_run, *pieces, axis=1), 1 + count
        while id(graph) in self._owners:
            owner, outer = self._owners[id(graph)]
            self._lift(rows, width, graph, owner)
            flat = self.model.constant("all_rows", [-1, width])
            rows, graph = self.add(outer, "Reshape", owner.output[-1], flat), outer
        _give(graph, rows, width)
        self._outputs[subject] = rows

    def _lift(self, rows: str, width: int, body: GraphProto, owner: NodeProto) -> None:
        """Makes the rows of a body the last result of its node. A loop stacks them."""
        results = len(body.output) - (kind_of(owner) == "Loop")
        owner.output.extend([*[""] * (results - len(owner.output)), self.model.fresh(rows)])
        _give(body, rows, width)
        for other in (each for each in bodies_of(owner) if each is not body):
            blank = self.model.constant("no_row", np.zeros((1, width), np.float32))
            _give(other, self.add(other, "Identity", blank), width)
        for each in owner.attribute:
            if each.name in ("scan_output_axes", "scan_output_directions"):
                each.ints.append(0)

    def rows(self, outputs: Mapping[str, Any]) -> dict[Hashable, Array]:
        """Those of one run, by subject."""
        found = {key: np.asarray(outputs[name], np.float64) for key, name in self._outputs.items()}
        return {key: rows[rows[:, 0] > 0, 1:] for key, rows in found.items()}


def _give(graph: GraphProto, rows: str, width: int) -> None:
    graph.output.append(helper.make_tensor_value_info(rows, TensorProto.FLOAT, [None, width]))
