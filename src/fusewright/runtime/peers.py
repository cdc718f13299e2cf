"""The other ranks of a device, with which it takes a plan's collective steps."""

from __future__ import annotations

from typing import Protocol

from fusewright.errors import DeviceError
from fusewright.plan.launches import Launch, Plan


class Peers(Protocol):
    is_capturable: bool  # its steps only queue work on a stream, and so can be part of a graph

    def exchange(self, step: Launch, operand: int, result: int, stream: int) -> None:
        """Takes the addresses of the step's two buffers, which may be the same."""

    def check(self) -> None:
        """Raises DeviceError if a queued step may have been cut short."""


def peers_for(plan: Plan, peers: Peers | None) -> Peers | None:
    """None if the plan has no use for them."""
    step = next((each for each in plan.launches if each.collective), None)
    if step and peers is None:
        raise DeviceError(f"the plan has the step {step.kernel.name}, but its device has no ranks")
    return peers if step else None
