"""Saved programs. Internal; docs/compatibility.md describes the format.

The lasting part of a file is the ONNX model and the options that it was compiled with. The
compiled part only saves time, and only the build that wrote it reads it.
"""
