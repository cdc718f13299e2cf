"""Python's own control flow on run-time values: a rewrite of the source, onto the tracer."""
