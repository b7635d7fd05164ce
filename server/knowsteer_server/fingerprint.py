"""One short name for all that decides a server's numbers, so that a caller can tell a change."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from knowsteer.artifacts.catalog import Catalog

_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".jinja")
_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json")


def fingerprint_of(source: str | list[str], catalog: Catalog, *settings: Any) -> str:
    manifest = catalog.profile.manifest.model_dump_json(exclude={"provenance", "figures"})
    own = {name: each.describe() for name, each in sorted(catalog.own.items())}
    described = source, settings, manifest, own, sorted(catalog.own_presets.items())
    arrays = [catalog.profile.tensors[name] for name in sorted(catalog.profile.tensors)]
    arrays += [each.vector for name in own for each in catalog.own[name].vectors]
    of_saes = [getattr(sae, f.name) for _, sae in sorted(catalog.saes.items()) for f in fields(sae)]
    arrays += [value.numpy() for value in of_saes if isinstance(value, Tensor)]
    plain = [value for value in of_saes if not isinstance(value, Tensor)]
    digest = hashlib.sha256(repr((described, plain)).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return f"ks-{digest.hexdigest()[:12]}"


def source_of(model: str) -> str | list[str]:
    """A hub model goes by its name, with its commit in the settings, and a folder by its files."""
    if not (folder := Path(model)).is_dir():
        return model

    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    paths = (p for p in sorted(folder.iterdir()) if p.suffix in _WEIGHTS or p.name in _SETTINGS)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, filter(Path.is_file, paths)))
