"""What quantising loses: in each layer alone, and in each output of the whole model."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from fusewright.calibration.editing import EditedModel
from fusewright.calibration.probes import Probes
from fusewright.calibration.quantizer import Calibrator
from fusewright.calibration.rewriting import QdqWriter
from fusewright.calibration.samples import Sample, SampleRunner
from fusewright.core.dtypes import Array


class Losses:
    """Each is the norm of an error over the norm of the float result, across all samples.

    A layer has a quantised twin in the float model, so no earlier layer's error is in its own.
    """

    def __init__(self, calibrator: Calibrator, quantized: EditedModel) -> None:
        self._probes = probes = Probes(calibrator.model)
        wiring, scalings = probes.wiring, calibrator.scalings()
        writer = QdqWriter(probes.model, wiring, calibrator.codes, calibrator.means)
        for layer in calibrator.layers:
            graph, scaling = wiring.homes[layer.key], scalings[layer.activation]
            (twin := graph.node.add()).CopyFrom(wiring.nodes[layer.key])
            twin.name = twin.output[0] = result = probes.model.fresh(layer.key)
            writer.weights(graph, twin, layer, scaling[0])
            writer.activation(graph, twin, layer.activation, scaling)
            exact, near = (probes.as_float(graph, each) for each in (layer.key, result))
            sides = probes.add(graph, "Sub", near, exact), exact
            sums = [probes.add(graph, "ReduceSumSquare", each, keepdims=0) for each in sides]
            probes.watch(layer.key, graph, sums, len(sums))
        self._runners = [SampleRunner(x, calibrator.target) for x in (probes.model, quantized)]
        self._layers = {layer.key: np.zeros(2) for layer in calibrator.layers}
        self._outputs = {each.name: np.zeros(2) for each in quantized.proto.graph.output}

    def observe(self, feeds: Sample) -> None:
        expected, found = (each.run(feeds) for each in self._runners)
        rows = self._probes.rows(expected)
        for key, sums in self._layers.items():
            sums += rows[key].sum(0)
        for name, sums in self._outputs.items():
            sums += _squares(np.asarray(found[name]), np.asarray(expected[name]))

    def of_layers(self) -> dict[str, float]:
        """By their keys."""
        return _relative(self._layers)

    def of_outputs(self) -> dict[str, float]:
        """NaN for one whose shape has changed, as a list of detections may."""
        return _relative(self._outputs)


def _squares(found: Array, expected: Array) -> tuple[float, float]:
    """What both have as the same mask or NaN is left out."""
    if found.shape != expected.shape:
        return math.nan, math.nan
    near, exact = found.astype(np.float64), expected.astype(np.float64)
    is_masked = ((near == exact) & (abs(exact) >= 65504)) | (np.isnan(near) & np.isnan(exact))
    near, exact = near[~is_masked], exact[~is_masked]
    with np.errstate(all="ignore"):
        return float(np.square(near - exact).sum()), float(np.square(exact).sum())


def _relative(sums: Mapping[str, Array]) -> dict[str, float]:
    with np.errstate(all="ignore"):
        return {key: float(np.sqrt(x[0] and x[0] / x[1])) for key, x in sums.items()}
