"""Runs plans on the processor's cores."""
