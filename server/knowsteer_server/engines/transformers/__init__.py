"""The embedded engine: a small step loop over a Transformers model."""
