"""Finding places in a prompt that is already tokens, by the text that its chat template writes."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from knowsteer.models.chat import chat_text, closing_of
from knowsteer.models.text import pieces_of
from knowsteer.steering.prompt import (
    Layout,
    after_sink,
    find_mentions,
    layout_at,
    raw_layout,
    tokens_between,
)
from knowsteer_common.errors import KnowsteerError, RequestError
from knowsteer_common.spec import EntitySpan

_MARKER = "~message~"


def layout_of(tokenizer: Any, tokens: list[int], entities: Sequence[str | EntitySpan]) -> Layout:
    if not all(isinstance(entity, str) for entity in entities):
        raise RequestError("entities", "a model sees no messages, so give names, not spans.")
    pieces = pieces_of(tokenizer, tokens)
    text, closing = "".join(pieces), closing_of(tokenizer)
    if not closing or not text.endswith(closing):
        return raw_layout(pieces, entities)
    own = text.removesuffix(closing)
    mentions = find_mentions([own], entities)
    return layout_at(pieces, [(m.text, m.end) for m in mentions], len(own))


def last_user_tokens(tokenizer: Any, tokens: list[int]) -> range:
    """The own tokens of the last user message. A prompt with no turns is one message."""
    pieces = pieces_of(tokenizer, tokens)
    text, (opening, ending) = "".join(pieces), _around_user(tokenizer)
    if not (opening and opening in text):
        if (closing := closing_of(tokenizer)).strip() and text.endswith(closing):
            raise KnowsteerError("`when` cannot tell where the user's message begins in this chat.")
        return after_sink(range(len(tokens)))
    before, _, rest = text.rpartition(opening)
    own, start = rest.partition(ending)[0] if ending.strip() else rest, len(before + opening)
    return tokens_between(pieces, start + len(own) - len(own.lstrip()), start + len(own.rstrip()))


def _around_user(tokenizer: Any) -> tuple[str, str]:
    """What the template writes before and after a user's message, whichever turn that is."""
    if not tokenizer.chat_template:
        return "", ""
    user = {"role": "user", "content": _MARKER}
    later = [user, {"role": "assistant", "content": "~"}, user]
    texts = chat_text(tokenizer, [user]), chat_text(tokenizer, later, add_generation_prompt=False)
    (before, _, after), (later_before, _, later_after) = (t.rpartition(_MARKER) for t in texts)
    return _shared_start(before[::-1], later_before[::-1])[::-1], _shared_start(after, later_after)


def _shared_start(one: str, other: str) -> str:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return "".join(character for character, _ in same)
