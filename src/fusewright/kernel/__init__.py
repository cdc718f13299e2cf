"""The kernel IR, its passes and its simulator. Internal."""
