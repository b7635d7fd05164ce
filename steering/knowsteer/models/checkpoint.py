"""Writing an orthogonalized model as a normal Hugging Face checkpoint."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from knowsteer.artifacts.catalog import open_catalog
from knowsteer.models.loading import load_config, load_model, load_tokenizer
from knowsteer.models.weights import orthogonalize, removals_of, resolve_edits
from knowsteer_common.errors import KnowsteerError


def write_orthogonalized(
    name: str,
    directions: Sequence[str],
    out: Path,
    *,
    profile: str | None,
    saes: Mapping[str, str],
    folder: Path | None,
    dtype: str,
    as_published: bool,
) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise KnowsteerError(f"{out} is not an empty folder. Choose a new one.")
    edits = resolve_edits(directions, open_catalog(name, load_config(name), profile, saes, folder))
    model = load_model(name, dtype=dtype, device="cpu")
    orthogonalize(model, removals_of(edits), as_published=as_published)
    model.save_pretrained(out)
    load_tokenizer(name).save_pretrained(out)
    record = {"model": name, "as_published": as_published, "edits": [e.receipt() for e in edits]}
    (out / "orthogonalized.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
