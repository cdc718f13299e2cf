"""Short ways to trace and simulate the kernels of these tests."""

import re
import sys

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.language import tracer
from fusewright.language.memory import parameter
from fusewright.simulator import simulate

_WORDS = {
    ir.InitMbarrier: "init",
    ir.BulkCopy: "copy",
    ir.AwaitMbarrier: "await",
    ir.AsyncCopy: "async",
    ir.AwaitCopies: "land",
    ir.LoadMatrices: "read",
    ir.WgmmaBatch: "multiply",
    ir.AwaitWgmma: "finish",
}


def tracing(chip, *, warps=2, blocks=3):
    return tracer.tracing("probe", chip, blocks=blocks, threads=warps * chip.lanes)


def ints(name, size, access=Access.WRITE):
    return parameter(name, DType.I32, size, access)


def shared_ints(size, name="tile", **options):
    return lang.shared(name, DType.I32, size, **options)


def here():
    """The caller's line, as a traced statement names it."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def run(kernel, **given):
    """Gives every argument by name. Those not given start as 0, 1, 2 and so on."""
    arguments = {
        each.name: np.array(given.get(each.name, range(each.size))).astype(each.dtype.numpy)
        for each in kernel.parameters
    }
    simulate(kernel, list(arguments.values()))
    return arguments


def fault(kernel, pattern, **given):
    """The message of the fault that a kernel must have."""
    with pytest.raises(KernelError, match=f"^kernel probe: .*{pattern}") as caught:
        run(kernel, **given)
    return str(caught.value)


def outline(body):
    """The uses of shared memory, the barriers and the control flow around them."""
    words = []
    for statement in body:
        match statement:
            case ir.Load(memory=ir.Shared()):
                words.append("read")
            case ir.Store(memory=ir.Shared()):
                words.append("write")
            case ir.Barrier(warp_only=warp_only):
                words.append("WARP" if warp_only else "BLOCK")
            case ir.If(then=then, otherwise=otherwise):
                words.append(f"if({outline(then)}{' | ' * bool(otherwise)}{outline(otherwise)})")
            case ir.For():
                words.append(f"for({outline(statement.body)})")
            case _ if type(statement) in _WORDS:
                words.append(_WORDS[type(statement)])
    return " ".join(words)


def lines_in(message):
    return set(re.findall(r"\S+\.py:\d+", message))
