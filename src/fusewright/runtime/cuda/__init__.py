"""Runs plans on an NVIDIA GPU, through its driver alone."""
