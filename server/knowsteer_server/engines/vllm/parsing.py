"""Telling an answer from reasoning and tool calls, as vLLM's handler will when it gets them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from knowsteer_server.generation.events import Json


class ContentParser:
    """A second copy of the handler's parser. It runs ahead, so that the guard can judge first."""

    def __init__(self, handler: Any, fields: Any, prompt: list[int]) -> None:
        self._fields, self._prompt = fields.model_copy(update={"include_reasoning": True}), prompt
        variables = handler._effective_chat_template_kwargs(fields)
        self._make = partial(handler._make_parser, fields, handler.renderer.tokenizer, variables)
        self._parser, self._auto_tools = self._make(), handler.enable_auto_tools
        self.takes_reasoning = self._parser.reasoning_parser is not None
        self._text, self._tokens, self._content = "", list[int](), ""
        self._arguments: defaultdict[int, str] = defaultdict(str)  # By call.

    def content(self, text: str, tokens: list[int], *, finished: bool = False) -> str | None:
        parsed = self._parser.parse_delta(
            text, tokens, self._fields, self._prompt, finished=finished
        )
        content = None if parsed is None else parsed.content or ""
        for call in parsed.tool_calls if parsed else ():
            self._arguments[call.index] += (call.function and call.function.arguments) or ""
        if self._fields.stream:
            return content
        self._text, self._content = self._text + text, self._content + (content or "")
        self._tokens += tokens
        return (content or "") + self._fallen_back() if finished else content

    def arguments(self) -> list[str]:
        return list(self._arguments.values())

    def _fallen_back(self) -> str:
        """A whole reply is parsed anew, and there a broken tool call, for one, becomes content."""
        parse = self._make().parse
        _, whole, calls = parse(self._text, self._fields, self._auto_tools, self._tokens)
        self._arguments.clear()
        self._arguments.update(enumerate(call.arguments for call in calls or ()))
        if (whole or "").strip() in self._content:
            return ""
        return str(whole.lstrip().removeprefix(self._content.lstrip()))


def placed(found: Sequence[Json], said: str, content: str) -> list[Json]:
    """Sentences or claims of the content that was `said`, at their offsets in this `content`.

    Some parsers trim the white space of a whole answer, or drop what follows a tool call, and do
    neither to a stream.
    """
    moved = []
    for each in found:
        if (expected := each["start"]) is None or content.startswith(said[: each["end"]]):
            moved.append(each)
            continue
        text = said[expected : each["end"]]
        near = content.find(text, expected), content.rfind(text, 0, each["end"])
        if starts := [start for start in near if start >= 0]:
            _, start = min((abs(start - expected), start) for start in starts)
            moved.append(each | {"start": start, "end": start + len(text)})
    return moved
