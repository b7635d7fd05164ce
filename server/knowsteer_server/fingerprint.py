"""One short name for all that decides a server's numbers, so that a caller can tell a change."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from knowsteer.artifacts.catalog import Catalog

_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".jinja")
_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json")


def fingerprint_of(model: str, catalog: Catalog, *settings: Any) -> str:
    """A hub model goes by its name, with its commit in `settings`, and a folder by its files."""
    source = _files_of(Path(model)) if Path(model).is_dir() else model
    manifest = catalog.profile.manifest.model_dump_json(exclude={"provenance", "figures"})
    own = {name: each.describe() for name, each in sorted(catalog.own.items())}
    described = source, settings, manifest, own, sorted(catalog.own_presets.items())
    arrays = [catalog.profile.tensors[name] for name in sorted(catalog.profile.tensors)]
    arrays += [each.vector for name in own for each in catalog.own[name].vectors]
    arrays += [catalog.saes[name].decoder.numpy() for name in sorted(catalog.saes)]
    digest = hashlib.sha256(repr(described).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return f"ks-{digest.hexdigest()[:12]}"


def _files_of(folder: Path) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    paths = (p for p in sorted(folder.iterdir()) if p.suffix in _WEIGHTS or p.name in _SETTINGS)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, filter(Path.is_file, paths)))
