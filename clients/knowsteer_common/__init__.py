"""What the client, calibration and the server share. It is private, and never imports torch."""
