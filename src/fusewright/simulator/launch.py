"""Runs one launch of a kernel, a batch of blocks at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.simulator.banks import Banks
from fusewright.simulator.batch import Batch, LaunchState
from fusewright.simulator.faults import DeadlockError
from fusewright.simulator.memory import global_storage
from fusewright.simulator.ordering import Ordering
from fusewright.simulator.scheduler import Scheduler
from fusewright.simulator.survey import survey

_BATCH_BYTES = 128 << 20
_BATCH_LANES = 1 << 14  # enough to hide Python's overhead; more only leaves the cache
_HISTORY_BYTES = 40  # for each cell of shared memory
_READER_BYTES = 16  # more for each warp, where there are clocks


@dataclass(frozen=True)
class Report:
    # Extra shared-memory wavefronts over the whole launch, for each source line that has any.
    bank_conflicts: Mapping[str, int]
    # The parameters read before GridDependencyWait. A kernel that has none reads nothing early.
    early_reads: frozenset[ir.Parameter]


def simulate(
    kernel: ir.Kernel,
    arguments: Sequence[Array],
    initialised: Sequence[Array | None] | None = None,
    *,
    banks: int = 32,
    bank_bytes: int = 4,
    scalars: Sequence[float] = (),
) -> Report:
    """Runs a kernel on flat arrays, in place, and raises `KernelError` at its first fault.

    `initialised[i]` says which elements of argument `i` have been written, and stores update it.
    """
    written = [None] * len(arguments) if initialised is None else initialised

    def run(batch_size: int) -> Report:
        facts = survey(kernel)
        ordering = Ordering(kernel, has_clocks=facts.has_clocks)
        parameters = {
            parameter: global_storage(parameter, facts, ordering, data, known)
            for parameter, data, known in zip(kernel.parameters, arguments, written, strict=True)
        }
        numbers = dict(zip(kernel.scalars, scalars, strict=True))
        launch = LaunchState(kernel, facts, ordering, parameters, Banks(banks, bank_bytes), numbers)
        for start in range(0, kernel.blocks, batch_size):
            Scheduler(Batch(launch, range(start, min(start + batch_size, kernel.blocks)))).run()
        return Report(dict(launch.banks.conflicts), frozenset(launch.early_reads))

    try:
        _check_arguments(kernel, arguments, written)
        backups = _back_up(kernel, arguments, written)
        try:
            return run(_batch_size(kernel))
        except DeadlockError:
            # A batch moves in lockstep, so blocks whose warps swap roles can hold each other up.
            for array, backup in backups:
                array[:] = backup
        return run(1)
    except KernelError as fault:
        raise KernelError(f"kernel {kernel.name}: {fault}") from None


def _batch_size(kernel: ir.Kernel) -> int:
    facts = survey(kernel)
    cells = sum(array.size // facts.granules.get(array, 1) for array in kernel.shared)
    history = _HISTORY_BYTES + _READER_BYTES * kernel.threads // kernel.lanes * facts.has_clocks
    block_bytes = kernel.threads * facts.live_bytes + kernel.shared_bytes + cells * history
    return max(1, min(_BATCH_BYTES // (block_bytes + 1), _BATCH_LANES // kernel.lanes))


def _back_up(
    kernel: ir.Kernel, arguments: Sequence[Array], initialised: Sequence[Array | None]
) -> list[tuple[Array, Array]]:
    """Copies what a kernel may change, if it could deadlock."""
    if not (survey(kernel).has_clocks or any(isinstance(a, ir.Mbarriers) for a in kernel.shared)):
        return []
    return [
        (array, array.copy())
        for parameter, *arrays in zip(kernel.parameters, arguments, initialised, strict=True)
        if parameter in survey(kernel).changed
        for array in arrays
        if array is not None
    ]


def _check_arguments(
    kernel: ir.Kernel, arguments: Sequence[Array], initialised: Sequence[Array | None]
) -> None:
    for given in (arguments, initialised):
        if len(given) != len(kernel.parameters):
            raise KernelError(f"expected {len(kernel.parameters)} arguments, got {len(given)}")
    for parameter, data, written in zip(kernel.parameters, arguments, initialised, strict=True):
        size = min(data.size, parameter.size) if parameter.varies else parameter.size
        for array, dtype in ((data, parameter.dtype.numpy), (written, np.dtype(bool))):
            if array is not None and (array.dtype, array.shape) != (dtype, (size,)):
                raise KernelError(
                    f"{parameter.name} needs a flat array of {parameter.size} {dtype}, "
                    f"got {array.dtype} of shape {array.shape}"
                )
