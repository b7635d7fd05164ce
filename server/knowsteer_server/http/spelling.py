"""Refusing near misses of our fields. vLLM would ignore them, and answer unguarded or unsteered."""

import re
from functools import lru_cache

from rapidfuzz.distance import OSA

from knowsteer_common.errors import RequestError
from knowsteer_common.spec import FIELDS
from knowsteer_server.generation.events import Json

MAX_FIELDS = 256
_BEGINNINGS = "entit steer score promptscore claim guard document grounded"
_STEMS = dict(zip(_BEGINNINGS.split(), FIELDS, strict=True))
_WRAPPERS = ("extra_body", "vllm_xargs")  # A client unwraps the first, and a bare POST does not.


def check_spelling(body: Json) -> None:
    if len(body) > MAX_FIELDS:
        raise RequestError(None, f"A body may have {MAX_FIELDS} fields; got {len(body)}.")
    for key, value in body.items():
        if value is not None and (meant := _meant_by(key[:100])):
            raise RequestError(key, f"is not a field. Did you mean {meant}?")
        if key in _WRAPPERS and isinstance(value, dict) and (ours := value.keys() & FIELDS):
            raise RequestError(f"{key}.{min(ours)}", "goes at the top of the body.")


@lru_cache(1024)
def _meant_by(key: str) -> str | None:
    if key in FIELDS:
        return None
    bare = re.sub("[^a-z]", "", key.lower())
    if bare == "maxrisk":
        return "guard.max_risk"
    for stem, field in _STEMS.items():
        most = 1 if len(field) <= 6 else 2  # Edits. "store" is two from "scores".
        if bare.startswith(stem) or OSA.distance(bare, field.replace("_", "")) <= most:
            return field
    return None
