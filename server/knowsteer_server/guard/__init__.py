"""The guard: a function from one stream of events to another."""
