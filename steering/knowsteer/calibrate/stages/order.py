"""The stages, in the order in which they run."""

from importlib import import_module

from knowsteer.calibrate.stages.stage import Stage

_NAMES = """label latents meanings dose refusal recognition names uncertainty guard sentences claims
    keen epistemic"""
STAGES: list[Stage] = [import_module(f"{__package__}.{name}").STAGE for name in _NAMES.split()]
