"""Whether a chat is in the thinking mode that the profile was fitted in."""

import json
import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

from knowsteer.models.chat import closing_of
from knowsteer_server.generation.request import GenerationRequest

log = logging.getLogger(__name__)


def warnings_of(tokenizer: Any, request: GenerationRequest, prompt: Sequence[int]) -> list[str]:
    """A template shows its mode in how it opens the assistant's turn, whatever switched it."""
    manifest, body = request.catalog.profile.manifest, request.body
    if not (request.chat and (manifest.readouts or manifest.claims)):
        return []
    if body["messages"][-1].get("role") != "user" or body.get("add_generation_prompt") is False:
        return []
    fitted = json.dumps(manifest.provenance.get("chat_template_kwargs", {}))
    closing = _closing(tokenizer, fitted)
    ending = tokenizer.decode(prompt[-len(closing) - 8 :])
    return [] if "".join(ending.split()).endswith(closing) else [_warn_once(fitted)]


@cache
def _closing(tokenizer: Any, fitted: str) -> str:
    """Without white space, which some tokenizers do not decode as it was written."""
    return "".join(closing_of(tokenizer, **json.loads(fitted)).split())


@cache
def _warn_once(fitted: str) -> str:
    warning = (
        "This chat is not in the thinking mode that the profile was fitted in, so its scores and "
        f"the guard's threshold may not hold. The profile's chat_template_kwargs are {fitted}."
    )
    log.warning(warning)
    return warning
