"""Probes, directions and SAEs, from activations."""
