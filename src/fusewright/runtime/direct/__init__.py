"""Launches one kernel on the caller's own arrays, outside any plan."""
