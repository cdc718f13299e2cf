"""`fusewright check`: every instruction, copy and schedule of a chip, against the reference."""
