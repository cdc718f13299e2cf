"""Model files become graphs. Internal."""
