"""The public `quantize`, and the steps that the command line takes one at a time."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from onnx import ModelProto

from fusewright.calibration import ranges
from fusewright.calibration.codes import FORMATS, NARROW_OPSET
from fusewright.calibration.editing import EditedModel, Wiring, label_of
from fusewright.calibration.layers import WeightedLayer, fold_norms, layers_of
from fusewright.calibration.means import ChannelMeans, is_correctable
from fusewright.calibration.opsets import with_opset
from fusewright.calibration.placement import place
from fusewright.calibration.probes import Probes
from fusewright.calibration.reading import read_model
from fusewright.calibration.rewriting import QdqWriter, Scaling
from fusewright.calibration.samples import Sample, SampleRunner, about
from fusewright.core.dtypes import DType
from fusewright.errors import InputError, ModelError
from fusewright.runtime.targets import find_target

METHOD, PERCENTILE = "max", 99.999


def quantize(
    model: Any,
    samples: Iterable[Sample],
    dtype: str = "int8",
    *,
    method: str = METHOD,
    percentile: float | None = None,
    skip: Iterable[str] = (),
    quantize_results: bool = False,
    target: str = "auto",
) -> ModelProto:
    """Runs the samples through a model, and gives a copy of it in ONNX's QDQ form.

    `model` and `target` are as for `compile`. Each sample is a dict of feeds, and is read once.
    `dtype` is "int8" or "fp8". Weights get a scale for each output channel, and `method` chooses
    each activation's range: "max" holds every value, "percentile" that share of them, and "mse"
    has the least squared error. `skip` names nodes to leave in float, and may have wildcards.
    `quantize_results` also quantises what each convolution gives, before its residual and its
    activation, without which ONNX Runtime runs such a convolution in float.
    """
    if isinstance(samples, Mapping | str | bytes) or not isinstance(samples, Iterable):
        raise InputError(
            f"samples are a list or an iterator of feeds, each a dict by input name, "
            f"not a {type(samples).__name__}"
        )
    calibrator = Calibrator(model, dtype, method, percentile, skip, quantize_results, target)
    for number, feeds in enumerate(samples if isinstance(samples, Sequence) else ()):
        with about(f"sample {number}"):
            calibrator.runner.check(feeds)
    for number, feeds in enumerate(samples):
        with about(f"sample {number}"):
            calibrator.observe(feeds)
    quantized = calibrator.quantized()
    if note := calibrator.unreached():
        warnings.warn(note, stacklevel=2)
    return quantized.whole()


class Calibrator:
    def __init__(
        self,
        model: Any,
        dtype: str,
        method: str,
        percentile: float | None,
        skip: Iterable[str],
        results: bool,
        target: str,
    ) -> None:
        for name, given, choices in (
            ("dtype", dtype, [*FORMATS]),
            ("method", method, ranges.METHODS),
        ):
            if not (isinstance(given, str) and given in choices):
                raise InputError(f"{name} is one of {', '.join(map(repr, choices))}, not {given!r}")
        share = PERCENTILE if percentile is None else percentile
        if not (isinstance(share, int | float | np.number) and 50 <= share <= 100):
            raise InputError(f"percentile is from 50 to 100, such as 99.99, not {percentile!r}")
        if percentile is not None and method != "percentile":
            raise InputError(f"percentile goes with the method 'percentile', not with {method!r}")
        self.codes, self._method, self._percentile = FORMATS[dtype], method, float(share)
        self.target, self.model = find_target(target), read_model(model)
        is_narrow = any(each.dtype is not DType.F32 for each in layers_of(Wiring(self.model)))
        self.model = with_opset(self.model, max(self.codes.opset, NARROW_OPSET * is_narrow))
        skipped = _matching(skip, [*map(label_of, Wiring(self.model).nodes.values())])
        fold_norms(self.model, skipped)
        wiring = Wiring(self.model)
        self._layers = _chosen(layers_of(wiring), skipped)
        for layer in self._layers:
            _check_weight(layer, wiring)
        self._groups = place(wiring, self._layers, skipped, results)
        self._histograms: dict[str, ranges.Histogram] = {}
        self._probes = Probes(self.model)
        del self._probes.model.proto.graph.output[:]
        for group in self._groups:
            ranges.watch_values(self._probes, group.measured, method)
        self.means = {
            each.key: ChannelMeans(self._probes, each)
            for each in self._layers
            if is_correctable(each, wiring.nodes[each.key])
        }
        self.runner, self._count = SampleRunner(self._probes.model, self.target), 0

    def observe(self, feeds: Sample) -> None:
        self.runner.check(feeds)
        found = self._probes.rows(self.runner.run(feeds))
        for name in (each.measured for each in self._groups):
            if not ((rows := found[name]) < np.inf).all():
                readers = (each.label for each in self._layers if each.activation == name)
                cure = f", or skip the layer {label!r}" if (label := next(readers, "")) else ""
                raise InputError(
                    f"it makes the tensor {name!r} NaN or infinite, which 8 bits cannot hold; "
                    f"leave the sample out{cure}"
                )
            for row in rows[rows[:, 0] > -np.inf]:  # or else the tensor is empty
                self._histograms.setdefault(name, ranges.Histogram()).add(row)
        for means in self.means.values():
            for row in found[means.subject]:
                means.add(row)
        self._count += 1

    def scalings(self) -> dict[str, Scaling]:
        """For each tensor that the samples have reached."""
        found: dict[str, Scaling] = {}
        for group in self._groups:
            if histogram := self._histograms.get(group.measured):
                ends = histogram.range(self._method, self._percentile, self.codes)
                found |= dict.fromkeys(group.readers, self.codes.for_range(*ends, group.dtype))
        return found

    @property
    def layers(self) -> list[WeightedLayer]:
        """Those that are quantised."""
        return [each for each in self._layers if each.activation in self._histograms]

    def unreached(self) -> str | None:
        left = [each.label for each in self._layers if each.activation not in self._histograms]
        more = f" and {len(left) - 1} more" if len(left) > 1 else ""
        return f"left in float, since no sample gets there: {left[0]!r}{more}" if left else None

    def quantized(self) -> EditedModel:
        if not self._count:
            raise InputError("there are no samples; give some real inputs, at best a few hundred")
        if not self.layers:
            raise InputError("no sample gives any layer a value; give some that are not empty")
        model, scalings = self.model.copy(), self.scalings()
        wiring = Wiring(model)
        writer = QdqWriter(model, wiring, self.codes, self.means)
        for layer in self.layers:
            step = scalings[layer.activation][0]
            writer.weights(wiring.homes[layer.key], wiring.nodes[layer.key], layer, step)
        for group in self._groups:
            for name, keys in group.readers.items():
                for key in keys if name in scalings else ():
                    writer.activation(wiring.homes[key], wiring.nodes[key], name, scalings[name])
        model.tidy()
        return model


def _check_weight(layer: WeightedLayer, wiring: Wiring) -> None:
    if not np.isfinite(wiring.value(layer.weight)).all():
        raise ModelError(
            f"the weight {layer.weight!r} has NaN or infinity, which 8 bits cannot hold; "
            f"skip the layer {layer.label!r}"
        )


def _matching(skip: Iterable[str], labels: Sequence[str]) -> set[str]:
    found = set()
    for pattern in skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]:
        if not isinstance(pattern, str):
            raise InputError(f"skip takes the names of nodes, not {pattern!r}")
        named = {pattern} if pattern in labels else {x for x in labels if fnmatchcase(x, pattern)}
        if not named:
            nearest = " or ".join(map(repr, difflib.get_close_matches(pattern, labels, 3, 0.4)))
            hint = f"; did you mean {nearest}?" if nearest else ""
            raise InputError(f"the model has no node {pattern!r} to skip{hint}")
        found |= named
    return found


def _chosen(layers: Sequence[WeightedLayer], skipped: set[str]) -> list[WeightedLayer]:
    if not layers:
        raise ModelError(
            "the model has no Conv, ConvTranspose, Gemm or MatMul with a weight in float32, f16 or "
            "bf16, so there is nothing to quantise; if it is quantised already, give its original"
        )
    if not (chosen := [each for each in layers if each.label not in skipped]):
        raise InputError("every layer is skipped, so there is nothing to quantise")
    return chosen
