"""What is stored about a model: profiles, directions and SAEs, and the catalog of them all."""
