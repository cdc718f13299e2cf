"""Launches users' own kernels: directly, under torch.compile, or as ONNX operators."""
