"""What a calibration is given or downloads, and the prompts that are made from it."""
