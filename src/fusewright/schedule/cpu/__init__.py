"""The CPU's own schedules: vectors, register tiles, and panels that stay in a core's cache."""
