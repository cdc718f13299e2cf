"""What `fusewright verify`, `inspect` and `bench` find out about a model. Internal."""
