"""The engines. Each has an adapter that gives what `generation/engine.py` asks for."""
