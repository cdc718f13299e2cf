"""Estimates a GPU kernel's time from its IR alone, whatever schedule made it."""
