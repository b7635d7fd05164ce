"""Runs Transformers models on packed tokens. The embedded engine and calibration share it."""
