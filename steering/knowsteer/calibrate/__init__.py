"""From a model to a profile. `pipeline.calibrate` runs the stages in order."""
