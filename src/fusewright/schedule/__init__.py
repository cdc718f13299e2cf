"""A loop nest and a config become a kernel. Internal."""
