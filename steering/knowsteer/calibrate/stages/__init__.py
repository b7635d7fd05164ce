"""Each stage takes the materials and the profile so far, and returns a Part to add to it."""
