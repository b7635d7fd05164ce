"""From a chat's body or chunks to a response of the Responses API, or to its events."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterable
from itertools import count
from typing import Any

from pydantic_core import from_json

from knowsteer_server.generation.events import Json
from knowsteer_server.http.fields import holder_of
from knowsteer_server.http.responses import chunk

# A response repeats these settings of its request. Each has its default here.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "metadata")),
    **dict.fromkeys(("reasoning", "text", "top_logprobs", "user", "previous_response_id")),
    **{"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
    **{"truncation": "disabled", "service_tier": "auto", "background": False},
}
# Each text of a chat's message, with the types of its item and its part, and the part's key.
_TEXTS = {
    "reasoning": ("reasoning", "reasoning_text", "text"),
    "content": ("message", "output_text", "text"),
    "refusal": ("message", "refusal", "refusal"),
}
# Any other key of a chat, or of its message, is passed on.
_OF_A_CHAT = {"id", "object", "created", "choices", "usage"}
_OF_A_MESSAGE = {*_TEXTS, "role", "tool_calls", "annotations", "audio", "function_call"}


class Output:
    """It takes a chat's chunks in turn. A whole chat counts as one chunk."""

    def __init__(self, request: Json) -> None:
        self._items: list[Json] = []
        self._response: Json = {
            "id": request.get("request_id") or _id("resp"),
            "object": "response",
            "status": "in_progress",
            "output": self._items,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **_REPEATED,
            **{name: request[name] for name in _REPEATED if request.get(name) is not None},
        }
        self._fields: Json = {}  # Ours, of the message.
        self._calls: dict[int, Json] = {}  # They follow the message, which may not have ended.
        self._open: str | None = None  # The key in `_TEXTS` of the part that is being written.
        self._said: list[str] = []  # Into that part.
        self._logprobs: list[Json] = []  # Of the tokens that have added no text yet.
        self._ending = "completed"
        self._events: list[bytes] | None = None  # Those of a stream that are still to be sent.
        self._numbers = count()

    def whole(self, chat: Json) -> Json:
        self._take(chat)
        self._finish()
        return self._response

    async def streamed(self, chunks: AsyncIterable[Any]) -> AsyncGenerator[bytes]:
        self._events = events = []
        async for sent in chunks:
            for line in (sent.encode() if isinstance(sent, str) else sent).split(b"\n\n"):
                if line.startswith(b":"):  # It keeps the connection alive.
                    events.append(line + b"\n\n")
                elif line.startswith(b'data: {"error"'):
                    self._fail(from_json(line[6:])["error"])
                elif line.startswith(b"data: {"):
                    self._take(from_json(line[6:]))
                elif line and not self._response["error"]:  # "[DONE]"
                    self._finish()
            if events:
                yield b"".join(events)
                events.clear()

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._events is not None:
            event = fields | {"type": kind, "sequence_number": next(self._numbers)}
            self._events.append(f"event: {kind}\n".encode() + chunk(event))

    def _take(self, chat: Json) -> None:
        response = self._response
        response |= {k: v for k, v in chat.items() if k not in _OF_A_CHAT and v is not None}
        if "created_at" not in response:
            response["created_at"] = chat["created"]
            self._emit("response.created", response=response)
            self._emit("response.in_progress", response=response)
        if chat.get("usage"):
            response["usage"] = _usage(chat["usage"])
        for choice in chat["choices"]:
            self._take_message(holder_of(choice), (choice.get("logprobs") or {}).get("content"))
            if choice.get("finish_reason") == "length":
                self._ending = "incomplete"

    def _take_message(self, message: Json, logprobs: list[Json] | None) -> None:
        ours = {name: value for name, value in message.items() if name not in _OF_A_MESSAGE}
        for name, value in ours.items():
            if isinstance(value, list):
                self._fields.setdefault(name, []).extend(value)
            else:
                self._fields[name] = value
        if thought := message.get("reasoning"):
            self._write("reasoning", thought)
        self._logprobs += logprobs or ()
        text = message.get("content") or ""
        if text or (self._open == "content" and (ours or logprobs)):
            self._write("content", text, logprobs=self._logprobs, **ours)
            self._part()["logprobs"] += self._logprobs
            self._logprobs = []
        if refusal := message.get("refusal"):
            self._write("refusal", refusal)
        for place, call in enumerate(message.get("tool_calls") or ()):
            blank = {"call_id": call.get("id"), "name": "", "arguments": ""}
            whole = self._calls.setdefault(call.get("index", place), blank)
            for key in ("name", "arguments"):
                whole[key] += (call.get("function") or {}).get(key) or ""

    def _write(self, name: str, text: str, **more: Any) -> None:
        if self._open != name:
            self._open_part(name)
        self._said.append(text)
        self._emit(f"response.{_TEXTS[name][1]}.delta", **self._place(), delta=text, **more)

    def _open_part(self, name: str) -> None:
        item_type, part_type, key = _TEXTS[name]
        self._close_part()
        if not self._items or self._items[-1]["type"] != item_type:
            self._close_item("completed")
            message, thought = {"role": "assistant"}, {"summary": list[Json]()}
            prefix, own = ("msg", message) if item_type == "message" else ("rs", thought)
            self._open_item({"id": _id(prefix), "type": item_type, "content": [], **own})
        lists: Json = {"annotations": [], "logprobs": []} if name == "content" else {}
        self._items[-1]["content"].append({"type": part_type, key: "", **lists})
        self._open = name
        self._emit("response.content_part.added", **self._place(), part=self._part())

    def _close_part(self) -> None:
        if self._open is None:
            return
        (_, part_type, key), part = _TEXTS[self._open], self._part()
        part[key], self._said, self._open = "".join(self._said), [], None
        done = {name: part[name] for name in (key, "logprobs") if name in part}
        self._emit(f"response.{part_type}.done", **self._place(), **done)
        self._emit("response.content_part.done", **self._place(), part=part)

    def _open_item(self, item: Json) -> None:
        self._items.append(item := item | {"status": "in_progress"})
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=item)

    def _close_item(self, status: str) -> None:
        if self._items:
            (item := self._items[-1])["status"] = status
            self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self) -> Json:
        part: Json = self._items[-1]["content"][-1]
        return part

    def _place(self) -> Json:
        item = self._items[-1]
        place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        return place | ({"content_index": len(item["content"]) - 1} if "content" in item else {})

    def _finish(self) -> None:
        """An agent's framework may keep only the items, so one of those repeats our fields."""
        response = self._response
        if not (self._items or self._calls):
            self._open_part("content")
        self._close_part()
        response |= self._fields
        repeated = self._fields | ({"guard": response["guard"]} if "guard" in response else {})
        if self._items and (self._items[-1]["type"] == "message" or not self._calls):
            self._items[-1] |= repeated
            repeated = {}
        for call in self._calls.values():
            self._close_item("completed")
            self._open_item({"id": _id("fc"), "type": "function_call", **call, "arguments": ""})
            self._items[-1] |= call | repeated
            stem, arguments, repeated = "response.function_call_arguments", call["arguments"], {}
            self._emit(f"{stem}.delta", **self._place(), delta=arguments)
            self._emit(f"{stem}.done", **self._place(), name=call["name"], arguments=arguments)
        self._close_item(self._ending)
        response["status"] = self._ending
        if self._ending == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        # As on vLLM, whatever the status. The `openai` package's helper raises on any other end.
        self._emit("response.completed", response=response)

    def _fail(self, error: Json) -> None:
        """The `openai` package raises on an event that has `error`, as it does in a chat."""
        message = error["message"]
        self._emit("error", error=error, message=message, code=error["type"], param=error["param"])
        self._response["status"] = "failed"
        self._response["error"] = {"code": "server_error", "message": message}
        self._emit("response.failed", response=self._response)


def _id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _usage(usage: Json) -> Json:
    details = usage.get("prompt_tokens_details") or {}
    cached, written = details.get("cached_tokens") or 0, details.get("created_cache_tokens") or 0
    thought = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": thought},
        "total_tokens": usage["total_tokens"],
    }
