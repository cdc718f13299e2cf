"""Turns a graph with run-time extents into one for their capacities, which fusion can take.

Every tensor gets the largest shape that it can have. An element past a live extent is *dead*: it
may hold anything or be left unwritten, but it never reaches a live result and never faults.
`parameters` brings the live extents in, `facts` finds what is known along an axis, and `lowering`
rebuilds the graph.
"""
