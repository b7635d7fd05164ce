"""Finding the caller's entities, and the end of the caller's text, among a prompt's tokens.

A chat template may trim a message or repeat its words, so searching the rendered prompt is not
safe. Instead the messages are rendered a second time with a marker after each place of interest.
"""

import re
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from knowsteer_common.errors import RequestError
from knowsteer_common.spec import EntitySpan
from knowsteer_common.words import MID_WORD

Message = dict[str, Any]

_MARK = f"~{uuid.uuid4().hex[:6]}"


@dataclass(frozen=True)
class Mention:
    """An entity, and the character offset in a message at which it ends."""

    text: str
    message: int
    end: int


@dataclass(frozen=True)
class Layout:
    """Token positions in one prompt."""

    n_tokens: int
    prompt_end: int  # The first of the template's closing tokens, or else the last token.
    entities: tuple[tuple[str, int], ...] = ()  # Each entity's text and last token.


def find_mentions(texts: Sequence[str], entities: Sequence[str | EntitySpan]) -> list[Mention]:
    return [_find(texts, entity, f"entities[{i}]") for i, entity in enumerate(entities)]


def _find(texts: Sequence[str], entity: str | EntitySpan, param: str) -> Mention:
    if isinstance(entity, EntitySpan):
        if entity.message >= len(texts):
            raise RequestError(param, f"message must be 0 to {len(texts) - 1}.")
        text = texts[entity.message]
        if entity.end > len(text):
            raise RequestError(param, f"end is past the {len(text)} characters of that message.")
        name = text[entity.start : entity.end]
        if not name.strip():
            raise RequestError(param, "the span holds only white space.")
        return Mention(name, entity.message, entity.start + len(name.rstrip()))

    if not (name := entity.strip()):
        raise RequestError(param, "the name holds only white space.")
    for message in reversed(range(len(texts))):
        text, end = texts[message], len(texts[message])
        while (start := text.rfind(name, 0, end)) >= 0:
            end = start + len(name)
            if not (MID_WORD.match(text, start) or MID_WORD.match(text, end)):
                return Mention(entity, message, end)
            end -= 1
    raise RequestError(
        param, f"{entity!r} is not in the prompt's own text as whole words, in this letter case."
    )


def raw_layout(
    pieces: Sequence[str], entities: Sequence[str | EntitySpan], written: str | None = None
) -> Layout:
    """The layout of a prompt with no chat template.

    `pieces` is each token's text. `written` is the caller's text, which lacks any added BOS.
    """
    text = "".join(pieces)
    start = 0 if written is None else text.rfind(written)
    if start < 0 and any(isinstance(entity, EntitySpan) for entity in entities):
        raise RequestError(
            "entities", "the tokenizer rewrites this text, so give names, not spans."
        )
    start = max(start, 0)
    mentions = find_mentions([text[start:]], entities)
    return layout_at(pieces, [(m.text, start + m.end) for m in mentions], None)


def layout_at(
    pieces: Sequence[str], entity_ends: Sequence[tuple[str, int]], text_end: int | None
) -> Layout:
    """Turn character offsets in the joined pieces into token positions."""
    ends = list(accumulate(map(len, pieces)))
    last = len(pieces) - 1
    prompt_end = last if text_end is None else min(bisect_left(ends, text_end) + 1, last)
    entities = tuple((text, bisect_left(ends, end)) for text, end in entity_ends)
    return Layout(len(pieces), prompt_end, entities)


def _parts(message: Message) -> list[str]:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return [text if isinstance(text, str) else "" for text in texts]


def message_text(message: Message) -> str:
    """A message's own text. Content parts are joined by a newline, as vLLM joins them."""
    return "\n".join(_parts(message))


class MarkedChat:
    """Render `messages` as the real ones are rendered, then hand both results to `layout`."""

    def __init__(self, messages: Sequence[Message], entities: Sequence[str | EntitySpan]) -> None:
        texts = [message_text(message) for message in messages]
        self._mentions = find_mentions(texts, entities)
        self._trailing_space = texts[-1][len(texts[-1].rstrip()) :]
        places = [(m.message, m.end) for m in self._mentions]
        places.append((len(texts) - 1, len(texts[-1].rstrip())))
        self.messages = list(messages)
        # From the back, so that the earlier offsets stay true.
        for number, (index, end) in sorted(enumerate(places), key=lambda p: p[1], reverse=True):
            self.messages[index] = _insert(self.messages[index], end, f"{_MARK}{number}~")

    def layout(self, pieces: Sequence[str], marked_text: str) -> Layout:
        text, offsets = _unmarked(marked_text)
        if text != "".join(pieces) or len(offsets) <= len(self._mentions):
            raise RequestError(
                "messages",
                "entities and prompt_end cannot be located, because the chat template drops or "
                'rewrites that text. Leave entities out, and give "at" as {"start", "end"}.',
            )
        text_end = offsets[len(self._mentions)]
        if text.startswith(self._trailing_space, text_end):
            text_end += len(self._trailing_space)
        ends = [(mention.text, offsets[i]) for i, mention in enumerate(self._mentions)]
        return layout_at(pieces, ends, text_end)


class MarkedMessage:
    """As `MarkedChat`, to find the own tokens of the last message, or of one role's last."""

    def __init__(self, messages: Sequence[Message], role: str | None = None) -> None:
        self.messages = list(messages)
        own = [i for i, message in enumerate(messages) if role in (None, message.get("role"))]
        text = message_text(messages[own[-1]]) if own else ""
        self._is_empty = not text.strip()
        if not self._is_empty:
            marked = _insert(messages[own[-1]], len(text.rstrip()), f"{_MARK}1~")
            self.messages[own[-1]] = _insert(marked, len(text) - len(text.lstrip()), f"{_MARK}0~")

    def tokens(self, pieces: Sequence[str], marked_text: str) -> range:
        if self._is_empty:
            return range(0)
        text, offsets = _unmarked(marked_text)
        if text != "".join(pieces) or len(offsets) < 2:
            cause = "the last message cannot be read, since the prompt drops or rewrites its text."
            raise RequestError("messages", cause)
        return tokens_between(pieces, offsets[0], offsets[1])


def tokens_between(pieces: Sequence[str], start: int, end: int) -> range:
    """The tokens that spell these characters of the joined pieces, wholly or in part."""
    cuts = list(accumulate(map(len, pieces), initial=0))
    # The first bytes of a split character have no text, and so begin and end at one cut.
    first = min(bisect_left(cuts, start), bisect_right(cuts, start) - 1)
    return after_sink(range(first, bisect_left(cuts, end))) if start < end else range(0)


def after_sink(tokens: range) -> range:
    """A prompt's first token is an attention sink, whose stream is unlike any other's."""
    return range(max(tokens.start, 1), tokens.stop)


def _unmarked(marked_text: str) -> tuple[str, dict[int, int]]:
    """The text without its markers, and the offset of each by its number."""
    between = re.split(rf"{_MARK}(\d+)~", marked_text)
    offsets = zip(map(int, between[1::2]), accumulate(map(len, between[::2])), strict=False)
    return "".join(between[::2]), dict(offsets)


def _insert(message: Message, offset: int, marker: str) -> Message:
    content, texts = message.get("content"), _parts(message)
    for index, text in enumerate(texts):
        if offset <= len(text):
            marked = text[:offset] + marker + text[offset:]
            if not isinstance(content, list):
                return {**message, "content": marked}
            part = {"type": "text", "text": marked}
            return {**message, "content": [*content[:index], part, *content[index + 1 :]]}
        offset -= len(text) + 1
    return {**message, "content": marker}
