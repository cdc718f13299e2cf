"""Builds graphs in the manner of NumPy: `reduce(Op.ADD, matmul(x, w) + bias, -1)`.

The names here spell the primitives. `fusewright.ops` holds the composites that are built from them.
"""

# ruff: noqa: F403
from fusewright.graph.builder.functions import *
from fusewright.graph.builder.gathers import *
from fusewright.graph.builder.reductions import *
from fusewright.graph.builder.shapes import *
from fusewright.graph.builder.tensor import *
from fusewright.graph.builder.updates import *
from fusewright.graph.builder.views import *
