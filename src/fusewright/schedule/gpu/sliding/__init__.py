"""Pools and depthwise convolutions on a GPU. Internal."""
