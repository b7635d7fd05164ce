"""The papers' analyses. Each module's `run` returns its figures and its charts."""
