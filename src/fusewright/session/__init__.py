"""Programs: plans by size, host steps, saved files, and launches of users' kernels."""
