"""Measures a running server over HTTP. It never imports torch."""
