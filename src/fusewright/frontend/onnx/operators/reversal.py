"""ReverseSequence."""

from fusewright.core.extents import same
from fusewright.errors import ModelError
from fusewright.frontend.onnx.call import Call, operator
from fusewright.graph.builder import Proxy, arrange, gather_elements, position, where
from fusewright.graph.builder.tensor import positions


@operator("ReverseSequence")
def _reverse_sequence(call: Call) -> Proxy:
    x, lengths = call.input(0), call.input(1)
    batch, time = call.integer("batch_axis", 1), call.integer("time_axis", 0)
    if {batch, time} != {0, 1}:
        raise ModelError(f"batch_axis and time_axis must be 0 and 1, not {batch} and {time}")
    fits = x.rank > 1 and lengths.rank == 1 and same(lengths.size, x.shape[batch])
    if not (fits and lengths.dtype.is_signed):
        raise ModelError(f"the lengths {lengths} do not fit {x}")
    # A negative length is out of range too, and must not count from the end.
    checked = position(where(lengths < 0, x.shape[time] + 1, lengths), x.shape[time] + 1)
    steps, ends = positions(x.shape, time), arrange(checked, x.shape, [batch])
    return gather_elements(x, where(steps < ends, ends - 1 - steps, steps), time)
