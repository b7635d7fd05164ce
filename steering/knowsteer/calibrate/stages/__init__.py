"""Each stage takes plain inputs, and returns a StageResult to add to the profile."""
