"""From a request's messages or text to tokens. What cannot fit is refused before it costs much."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from json import dumps, loads
from typing import Any

from knowsteer.models.chat import chat_text, shows_of, tried
from knowsteer.models.documents import MARK, QUESTION, has_results
from knowsteer_common.errors import TOO_LONG, RequestError
from knowsteer_common.spec import Document
from knowsteer_server.engines.transformers.protocol import Chat
from knowsteer_server.generation.events import Json

_SLICE = 2**16  # Characters. A tokenizer can take a thousand bytes of memory for each.
_SEAM = 64  # Far more tokens than cutting a text can add.

_SCHEMA: Json = {"type": "object", "properties": {}, "required": []}
_TOOL = {"type": "function", "function": {"name": MARK, "description": "?", "parameters": _SCHEMA}}


class Templating:
    def __init__(self, tokenizer: Any, context: int, variables: Json) -> None:
        """`variables` are the chat template's, unless a request sets them."""
        self._tokenizer, self._context, self._variables = tokenizer, context, variables
        self._most_characters = context * max(map(len, tokenizer.get_vocab()))
        self._shows = lru_cache(16)(lambda variables: shows_of(tokenizer, loads(variables)))
        tokenizer.encode("")  # Its first call changes its settings, which threads must not.

    def chat_tokens(self, chat: Chat, documents: Sequence[Document]) -> list[int]:
        messages, options = chat.template_messages(), chat.template_options()
        sizes = {"messages": _size(messages), "tools": _size(options.get("tools"))}
        sizes["chat_template_kwargs"] = _size(chat.chat_template_kwargs)
        sizes["documents"] = _size([each.model_dump() for each in documents])
        largest = max(sizes, key=sizes.__getitem__)
        if sum(sizes.values()) > self._most_characters:
            raise self._too_long(largest)
        if documents or has_results(messages):
            shows = self._shows(dumps(self._variables | chat.chat_template_kwargs))
            messages, given = shows.prepared(messages, documents)
            options |= given
        text = chat_text(self._tokenizer, messages, **self._variables | options)
        return self.tokens(largest, text, add_special_tokens=False)

    def tokens(self, param: str, text: str, *, add_special_tokens: bool = True) -> list[int]:
        encode, at_least = self._tokenizer.encode, 0
        if len(text) > self._most_characters:
            raise self._too_long(param)
        for start in range(0, len(text) - _SLICE, _SLICE):
            at_least += len(encode(text[start : start + _SLICE])) - _SEAM
            if at_least > self._context:
                raise self._too_long(param)
        return list(encode(text, add_special_tokens=add_special_tokens))

    def _too_long(self, param: str) -> RequestError:
        cause = f"is longer than the context of {self._context} tokens."
        return RequestError(param, cause, code=TOO_LONG)

    @cached_property
    def with_tools(self) -> str | None:
        """A prompt that offers a tool, if the template has a place for that."""
        return tried(self._tokenizer, [QUESTION], **self._variables | {"tools": [_TOOL]})


def _size(value: Any) -> int:
    """About how many characters a template would write of it."""
    if isinstance(value, dict):
        return sum(len(key) + _size(each) for key, each in value.items()) + 1
    if isinstance(value, list):
        return sum(map(_size, value)) + 1
    return len(value) + 1 if isinstance(value, str) else 1
