"""Running the model, in this process or through a server. Every pass is kept on disk."""
