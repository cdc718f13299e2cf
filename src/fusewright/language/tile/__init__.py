"""The tile library: tensors, pipelines, tiled copies and tiled products."""
