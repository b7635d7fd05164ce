"""Running the model on that data. Every pass is kept on disk."""
