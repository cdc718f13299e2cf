"""Lowers kernel IR to LLVM IR: all that the targets share."""
