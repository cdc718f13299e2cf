"""Runs a float32 graph in 16 bits, wherever that is safe.

A 16-bit node is computed in float32, but may be stored in its own type. So `ranges` says which
values might not survive that, `choice` gives each node a type, and `narrowing` rebuilds the graph.
"""
