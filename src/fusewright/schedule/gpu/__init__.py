"""Schedules on matrix instructions: the matmul, attention and the matvec."""
