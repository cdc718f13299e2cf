"""What every imported graph goes through, whichever front end made it."""

from fusewright.graph.capacity import at_capacity
from fusewright.graph.divisors import check_divisors
from fusewright.graph.nodes import Graph
from fusewright.graph.overflows import expose_overflows


def finished(graph: Graph) -> Graph:
    return at_capacity(check_divisors(expose_overflows(graph)))
