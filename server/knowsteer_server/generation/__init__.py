"""One request, from its fields to its stream of events. Nothing here depends on an engine."""
