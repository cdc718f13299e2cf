"""The roofline plot: operations a second against operations a byte, both on log scales."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from fusewright.tools.analysis.inspection import Inspection
from fusewright.tools.analysis.kernels import KernelFacts
from fusewright.tools.analysis.roofline import Roofline, nominal_roofline
from fusewright.tools.cli.display import amount, counted, microseconds
from fusewright.tools.cli.page.graph import kind_of
from fusewright.tools.cli.page.markup import Markup, tag

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 704, 14, 356


@dataclass(frozen=True)
class _Scale:
    low: float  # as powers of ten
    high: float
    start: float
    stop: float

    @staticmethod
    def around(values: Sequence[float], start: float, stop: float) -> _Scale:
        return _Scale(math.log10(min(values)) - 0.4, math.log10(max(values)) + 0.4, start, stop)

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.stop - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        steps = (1, 3) if self.high - self.low < 3 else (1,)
        powers = range(math.floor(self.low), math.ceil(self.high))
        values = (step * 10.0**power for power in powers for step in steps)
        return [value for value in values if self.low <= math.log10(value) <= self.high]


def roofline_figure(inspection: Inspection) -> Markup:
    chip, kernels = inspection.compilation.target.chip, inspection.kernels
    roofs = inspection.roofline or nominal_roofline(chip, (each.unit for each in kernels))
    if inspection.roofline:
        seconds = {each: each.seconds for each in kernels}
    else:
        seconds = {kernel: each.estimate.seconds for kernel, each in inspection.outlooks.items()}
    shown = {each: time for each, time in seconds.items() if each.flops and time > 0}
    if roofs.nominal_for:
        caption = (
            f"Nothing is measured, as no {chip.name} is here. The roofs are round figures for the "
            f"{roofs.nominal_for}, and each kernel is drawn at its estimated time."
        )
    else:
        device = inspection.compilation.device.name
        caption = f"The roofs and the kernels are measured on {device}. A larger dot takes longer."
    if left_out := len(kernels) - len(shown):
        caption += f" Left out for doing no arithmetic: {counted(left_out, 'launch')}."
    return tag("figure", _plot(shown, roofs, inspection.cliffs), tag("figcaption", caption))


def _plot(
    seconds: dict[KernelFacts, float], roofs: Roofline, cliffs: Container[KernelFacts]
) -> Markup:
    points = {k: (k.flops / k.launch.traffic, k.flops / time) for k, time in seconds.items()}
    peaks = list(roofs.peaks.values())
    intensities = [1.0, *(p / roofs.bandwidth for p in peaks), *(x for x, _ in points.values())]
    across = _Scale.around(intensities, _LEFT, _RIGHT)
    rates = [min(intensities) * roofs.bandwidth, *peaks, *(y for _, y in points.values())]
    up, longest = _Scale.around(rates, _BOTTOM, _TOP), max(seconds.values(), default=1)
    dots = (
        tag(
            "circle",
            tag("title", _about(kernel, seconds[kernel], roofs)),
            cx=across(points[kernel][0]),
            cy=up(points[kernel][1]),
            r=round(4 + 8 * math.sqrt(seconds[kernel] / longest), 1),
            class_=f"dot {kind_of(kernel)}{' hollow' * bool(roofs.nominal_for)}"
            + " cliff" * (kernel in cliffs),
            data_kernel=kernel.number,
        )
        for kernel in sorted(seconds, key=seconds.__getitem__, reverse=True)
    )
    parts = _axes(across, up), _roofs(roofs, across, up), dots
    return tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", aria_label="The roofline plot")


def _about(kernel: KernelFacts, seconds: float, roofs: Roofline) -> str:
    time = f"{'about ' * bool(roofs.nominal_for)}{microseconds(seconds)} µs"
    return f"{kernel.number} {kernel.name}: {time}, {amount(kernel.flops / seconds, 'FLOP/s')}"


def _axes(across: _Scale, up: _Scale) -> Iterator[Markup]:
    for value in across.ticks:
        yield tag("path", d=f"M{across(value)} {_TOP}V{_BOTTOM}", class_="grid")
        yield tag("text", amount(value), x=across(value), y=_BOTTOM + 16, text_anchor="middle")
    for value in up.ticks:
        yield tag("path", d=f"M{_LEFT} {up(value)}H{_RIGHT}", class_="grid")
        yield tag("text", amount(value), x=_LEFT - 6, y=up(value) + 4, text_anchor="end")
    yield tag("path", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}", class_="axis")
    yield tag("text", "FLOPs a byte", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 6, text_anchor="middle")
    upright = f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    yield tag("text", "FLOPs a second", transform=upright, text_anchor="middle")


def _roofs(roofs: Roofline, across: _Scale, up: _Scale) -> Iterator[Markup]:
    least, top = 10**across.low, max(roofs.peaks.values(), default=roofs.bandwidth)
    x0, y0 = across(least), up(least * roofs.bandwidth)
    x1, y1 = across(top / roofs.bandwidth), up(top)
    yield tag("path", d=f"M{x0} {y0}L{x1} {y1}", class_="roof")
    angle = math.degrees(math.atan2(y1 - y0, x1 - x0))
    along = f"translate({(x0 + x1) / 2:.0f} {(y0 + y1) / 2:.0f}) rotate({angle:.0f})"
    bandwidth = amount(roofs.bandwidth, "B/s")
    yield tag("text", bandwidth, transform=along, y=-14, text_anchor="middle", class_="label")
    rates: dict[float, list[str]] = {}
    for unit, peak in roofs.peaks.items():
        rates.setdefault(peak, []).append(str(unit))
    for peak, units in rates.items():
        yield tag("path", d=f"M{across(peak / roofs.bandwidth)} {up(peak)}H{_RIGHT}", class_="roof")
        label = f"{', '.join(units)}: {amount(peak, 'FLOP/s')}"
        yield tag("text", label, x=_RIGHT, y=up(peak) - 14, text_anchor="end", class_="label")
