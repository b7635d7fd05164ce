"""Telling a choice's tool calls from its answer. One parser runs ahead of the guard, one behind."""

from collections.abc import Mapping, Sequence
from json import dumps
from typing import Any

from pydantic_core import from_json
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from knowsteer_server.generation.events import Json
from knowsteer_server.http.encoding import ToolCall


class CallFormat:
    """How a model writes a call of its own accord, as one of Transformers' response templates."""

    def __init__(self, template: Json) -> None:
        fields = {"tool_calls": template["fields"]["tool_calls"]}
        self._template = load_response_template(template | {"fields": fields})
        field = self._template.fields["tool_calls"]
        self.opening, self.closing = field.open_re, field.close_re

    @staticmethod
    def of(model: Any, tokenizer: Any, with_tools: str) -> "CallFormat | None":
        """`with_tools` is a prompt that offers a tool, and so says how to call it."""
        from transformers.cli.serving import utils  # It takes a while to import.

        template = utils.get_response_template(tokenizer, model)
        if not template and "<tool_call>" in with_tools and '"arguments"' in with_tools:
            template = _HERMES
        return CallFormat(template) if template and "tool_calls" in template["fields"] else None

    def calls_in(self, text: str, tools: Sequence[Json]) -> list[ToolCall]:
        """None are returned, unless all of them are whole."""
        parser = ResponseParser(self._template, "", tools=list(tools))
        try:
            parser.feed(text)
            found = parser.finalize()[0]["tool_calls"]
            return [_call(each["function"]) for each in _flat(found)]
        except (ValueError, TypeError, KeyError, RecursionError):
            return []


# Many models copy this format. Transformers knows it only by the names of some.
_HERMES = {
    "start_anchor": "assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "transform": {"function": "{content}"},
        }
    },
}


def _flat(found: Any) -> list[Any]:
    return [each for part in found for each in _flat(part)] if isinstance(found, list) else [found]


def _call(function: Mapping[str, Any]) -> ToolCall:
    name, arguments = function["name"], function.get("arguments", {})
    arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("a call has a name and an object")
    written = dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + written).encode()  # It raises on half a surrogate pair, which no response can hold.
    return ToolCall(name, written)


class _Calls:
    calls: list[ToolCall]

    def arguments(self) -> list[str]:
        return [call.arguments for call in self.calls]


class FreeCalls(_Calls):
    """For `tool_choice: "auto"`. A call that does not parse is part of the answer."""

    takes_reasoning, finish_reason = False, "tool_calls"

    def __init__(self, form: CallFormat, tools: Sequence[Json], *, several: bool) -> None:
        self._form, self._tools, self._several = form, tools, several
        self._unread = ""
        self.calls = []

    def content(self, text: str, tokens: list[int], *, finished: bool = False) -> str | None:
        form, unread, said = self._form, self._unread + text, ""
        while unread:
            opening = form.opening.search(unread, partial=not finished)
            start = opening.start() if opening else len(unread)
            said, unread = said + unread[:start], unread[start:]
            if not opening or opening.partial:
                break
            closing = form.closing and form.closing.search(unread, opening.end() - start)
            if not (closing or finished):
                break
            end = closing.end() if closing else len(unread)
            calls = form.calls_in(unread[:end], self._tools)
            said, unread = said + ("" if calls else unread[:end]), unread[end:]
            self.calls = [*self.calls, *calls][: None if self._several else 1]
        self._unread = unread
        return None if unread and not said else said


class ForcedCalls(_Calls):
    """A grammar makes all of the text the arguments of the tool `name`, or else a list of calls."""

    takes_reasoning = False

    def __init__(self, name: str | None) -> None:
        self._name, self._text = name, ""
        self.finish_reason = "stop" if name else "tool_calls"  # As OpenAI and vLLM have it.
        self.calls = []

    def content(self, text: str, tokens: list[int], *, finished: bool = False) -> str | None:
        self._text += text
        if finished and self._text:
            self.calls = [ToolCall(self._name, self._text)] if self._name else self._listed()
        return ""

    def _listed(self) -> list[ToolCall]:
        try:
            return list(map(_call, from_json(self._text)))
        except ValueError:  # It was cut short, which `finish_reason` says.
            return []
