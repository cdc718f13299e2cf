"""Types, scalars, indices, extents and layouts: the words that all else is written in."""
