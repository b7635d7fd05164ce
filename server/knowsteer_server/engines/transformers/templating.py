"""From a request's messages or text to tokens. What cannot fit is refused before it costs much."""

from functools import cached_property
from itertools import groupby
from json import dumps
from typing import Any

from knowsteer.models.chat import chat_text
from knowsteer.steering.prompt import message_text
from knowsteer_common.errors import TOO_LONG, RequestError
from knowsteer_server.engines.transformers.protocol import Chat
from knowsteer_server.generation.events import Json

_SLICE = 2**16  # Characters. A tokenizer can take a thousand bytes of memory for each.
_SEAM = 64  # Far more tokens than cutting a text can add.

_MARK = "knowsteer_trial"
_QUESTION = {"role": "user", "content": "?"}
_SCHEMA: Json = {"type": "object", "properties": {}, "required": []}
_TOOL = {"type": "function", "function": {"name": _MARK, "description": "?", "parameters": _SCHEMA}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
_HISTORY = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _MARK, "tool_call_id": _CALL["id"]},
]


class Templating:
    def __init__(self, tokenizer: Any, context: int, variables: Json) -> None:
        """`variables` are the chat template's, unless a request sets them."""
        self._tokenizer, self._context, self._variables = tokenizer, context, variables
        self._most_characters = context * max(map(len, tokenizer.get_vocab()))
        tokenizer.encode("")  # Its first call changes its settings, which threads must not.

    def chat_tokens(self, chat: Chat) -> list[int]:
        messages, options = chat.template_messages(), chat.template_options()
        sizes = {"messages": _size(messages), "tools": _size(options.get("tools"))}
        sizes["chat_template_kwargs"] = _size(chat.chat_template_kwargs)
        largest = max(sizes, key=sizes.__getitem__)
        if sum(sizes.values()) > self._most_characters:
            raise self._too_long(largest)
        if any(message["role"] == "tool" for message in messages) and not self._shows_results:
            messages = _in_words(messages)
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
        return self._trial([_QUESTION], tools=[_TOOL])

    @cached_property
    def _shows_results(self) -> bool:
        return self._trial(_HISTORY) is not None

    def _trial(self, messages: list[Any], **options: Any) -> str | None:
        try:
            text = chat_text(self._tokenizer, messages, **self._variables | options)
        except RequestError:
            return None
        return text if _MARK in text else None


def _size(value: Any) -> int:
    """About how many characters a template would write of it."""
    if isinstance(value, dict):
        return sum(len(key) + _size(each) for key, each in value.items()) + 1
    if isinstance(value, list):
        return sum(map(_size, value)) + 1
    return len(value) + 1 if isinstance(value, str) else 1


def _in_words(messages: list[Json]) -> list[Json]:
    """For a template that drops or refuses tool results. The user says them, in one turn."""

    def worded(message: Json) -> str:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        lines = [message_text(message), *(dumps(call, ensure_ascii=False) for call in calls)]
        return "\n".join(filter(None, lines))

    turns = groupby(messages, lambda each: "user" if each["role"] == "tool" else each["role"])
    return [{"role": role, "content": "\n\n".join(map(worded, turn))} for role, turn in turns]
