"""Loading a model, finding its blocks, editing its weights, and running it on packed tokens."""
