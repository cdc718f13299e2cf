"""The faults that the simulator tells apart. Any other is a plain `KernelError`."""

from fusewright.errors import KernelError


class RaceError(KernelError):
    """Two threads use one element, at least one writes it, and nothing orders them."""


class UninitialisedError(KernelError):
    """An element is read that nothing has written yet."""


class DeadlockError(KernelError):
    """No warp can go on."""
