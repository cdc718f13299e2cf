"""A few tensor primitives, and their reference evaluation. Internal."""
