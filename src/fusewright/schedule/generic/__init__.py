"""Schedules that take any nest, on any chip."""
