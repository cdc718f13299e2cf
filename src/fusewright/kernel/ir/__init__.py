"""The kernel IR: what one thread does, as typed operations in structured control flow.

A kernel runs as `blocks` blocks of `threads` threads, in warps of `lanes`. On a CPU both
`threads` and `lanes` are 1. A value is defined once, and is visible to the end of the body that
defines it; state that outlives a body is kept in a `Register`.
"""

# ruff: noqa: F403
from fusewright.kernel.ir.control import *
from fusewright.kernel.ir.copies import *
from fusewright.kernel.ir.kernels import *
from fusewright.kernel.ir.memory import *
from fusewright.kernel.ir.values import *
from fusewright.kernel.ir.warps import *
