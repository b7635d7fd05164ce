"""Everything that a request can name on one model: layers, directions, readouts and SAEs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from knowsteer.architecture import shape_of
from knowsteer.errors import KnowsteerError, RequestError, listing
from knowsteer.profile import Profile, find_profile
from knowsteer.sae import Sae
from knowsteer.sae_loading import load_sae
from knowsteer.shape import ModelShape


@dataclass(frozen=True)
class Catalog:
    profile: Profile
    saes: dict[str, Sae] = field(default_factory=dict)

    @property
    def shape(self) -> ModelShape:
        return self.profile.manifest.shape

    def sae(self, name: str, latent: int, param: str) -> Sae:
        """The loaded SAE of this name, if it has this latent."""
        if name not in self.saes:
            raise RequestError(
                param,
                f"no SAE is named {name!r}. Loaded SAEs: {listing(self.saes)}. "
                "Load one at start with --sae.",
            )
        sae = self.saes[name]
        if latent >= sae.n_latents:
            raise RequestError(
                param, f"SAE {name!r} has latents 0 to {sae.n_latents - 1}; got {latent}."
            )
        return sae

    def how_to_calibrate(self) -> str:
        return (
            f"Run `knowsteer calibrate {self.profile.manifest.model} --out DIR`, "
            "then serve with `--profile DIR`."
        )


def open_catalog(
    model: str, config: Any, profile: str | Path | None, saes: Mapping[str, str | Path]
) -> Catalog:
    """Load the profile and SAEs for the model of this name and Transformers config."""
    shape = shape_of(config)
    for name in saes:
        if not re.fullmatch(r"[\w.-]+", name):
            raise KnowsteerError(f"Name an SAE with letters, digits, _, . and -; got {name!r}.")
    return Catalog(
        find_profile(model, shape, profile),
        {name: load_sae(str(source), shape) for name, source in saes.items()},
    )
