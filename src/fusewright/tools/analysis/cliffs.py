"""Each launch's estimated time beside its roofline, for which no GPU has to be present."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.fusion.groups import Group, OpaqueGroup
from fusewright.plan.estimate.model import Estimate, estimate
from fusewright.plan.launches import Launch
from fusewright.target.chip import Chip
from fusewright.tools.analysis.kernels import blocks_of, flops_in, unit_of
from fusewright.tools.analysis.roofline import nominal_roofline

# Good kernels take up to three times a roofline of the maker's figures. A small one takes some
# microseconds whatever it does.
FAR, SLACK_SECONDS = 4, 10e-6


@dataclass(frozen=True)
class Outlook:
    estimate: Estimate
    least_seconds: float  # by the maker's figures

    @property
    def is_cliff(self) -> bool:
        return self.estimate.seconds > FAR * self.least_seconds + SLACK_SECONDS

    @property
    def figures(self) -> dict[str, object]:
        more = {"roofline_seconds": self.least_seconds, "is_cliff": self.is_cliff}
        return self.estimate._asdict() | more

    def __str__(self) -> str:
        seconds, least = self.estimate.seconds, self.least_seconds
        times = f"about {seconds * 1e6:,.0f} us for a roofline of {least * 1e6:,.1f}"
        guessed = ", with a guess at what data decides" * self.estimate.depends_on_data
        return f"{times}, mostly for {self.estimate.limit}{guessed}"


def outlook(launch: Launch, group: Group | OpaqueGroup, chip: Chip) -> Outlook:
    """At its plan's likely sizes, on a GPU."""
    unit = unit_of(launch.kernel)
    roofs = nominal_roofline(chip, [unit])
    least = max(launch.traffic / roofs.bandwidth, flops_in(group) / roofs.peaks[unit])
    return Outlook(estimate(launch.kernel, chip, blocks_of(launch), launch.traffic), least)
