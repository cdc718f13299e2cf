"""Calibration: from a float model and samples of its inputs to a QDQ model."""
