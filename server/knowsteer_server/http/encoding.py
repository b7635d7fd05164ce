"""From streams of events to OpenAI's response: one body, or the chunks of a stream."""

import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from starlette.responses import Response

from knowsteer_server.generation.events import Delta, Events, Json, Start, merged, unstreamed
from knowsteer_server.http.fields import Fields, holder_of
from knowsteer_server.http.responses import DONE, EventStream, chunk, json_response


class Spelling(NamedTuple):
    text: str
    raw: bytes  # Unlike the text, it can hold a part of a character.


class Logprob(NamedTuple):
    token: Spelling
    logprob: float | None  # Nothing predicts a prompt's first token.
    top: list[tuple[Spelling, float]]  # Likeliest first.
    offset: int


class ToolCall(NamedTuple):
    name: str
    arguments: str  # As JSON.


class CallParser(Protocol):
    """It takes one choice's tool calls out of its text."""

    calls: list[ToolCall]  # So far.

    @property
    def finish_reason(self) -> str:
        """Of a choice that has made a call and then stopped."""

    def content(self, text: str, tokens: list[int], *, finished: bool = False) -> str | None:
        """What these add to `content`, or None if the parser cannot tell yet."""


@dataclass(frozen=True)
class Encoder:
    model: str
    chat: bool
    n: int
    stream: bool
    include_usage: bool
    parser: Callable[[], CallParser] | None = None
    n_cached: Callable[[], int] | None = None  # The prompt tokens that came from the cache.

    async def respond(self, streams: Sequence[Events]) -> Response:
        if self.stream:
            return await EventStream.opened(self.chunks(streams))
        body, choices = self._head(), []
        async for part in self._parts([unstreamed(events) for events in streams]):
            choices += part.pop("choices")
            body |= part
        return json_response(body | {"choices": sorted(choices, key=lambda c: c["index"])})

    async def chunks(self, streams: Sequence[Events]) -> AsyncGenerator[bytes]:
        head = self._head()
        async with aclosing(self._parts(streams)) as parts:
            async for part in parts:
                yield chunk(head | part)
        yield DONE

    def _head(self) -> Json:
        chat = "chat.completion.chunk" if self.stream else "chat.completion"
        return {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat if self.chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
        }

    async def _parts(self, streams: Sequence[Events]) -> AsyncGenerator[Json]:
        """What each chunk holds beside its head."""
        starts, fields, n_generated = dict[int, Start](), Fields(chat=self.chat), 0
        parsers = defaultdict[int, CallParser](self.parser)
        async with aclosing(merged(streams)) as events:
            async for prompt, event in events:
                if isinstance(event, Start):
                    starts[prompt] = event
                    continue
                n_generated += len(event.tokens)
                index = prompt * self.n + event.choice
                if self.chat and self.stream and index not in fields.opened:
                    opening = _opening(index, event)
                    fields.open(part := {"choices": [opening]}, opening, starts[prompt])
                    yield part
                choice = self._choice(index, event)
                if self.parser:
                    _take_calls(choice, event, parsers[index])
                fields.open(part := {"choices": [choice]}, choice, starts[prompt])
                fields.add(part, choice, event)
                yield part
        if self.include_usage or not self.stream:
            n_prompt = sum(start.n_tokens for start in starts.values())
            usage: Json = {"prompt_tokens": n_prompt, "completion_tokens": n_generated}
            if self.n_cached:
                usage["prompt_tokens_details"] = {"cached_tokens": self.n_cached()}
            yield {"choices": [], "usage": usage | {"total_tokens": n_prompt + n_generated}}

    def _choice(self, index: int, delta: Delta) -> Json:
        said: Json = {"content" if self.chat else "text": delta.text}
        if self.chat:
            said = {"delta": said} if self.stream else {"message": {"role": "assistant", **said}}
        listed = _chat_logprobs if self.chat else _completion_logprobs
        logprobs = None if delta.logprobs is None else listed(delta.logprobs)
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": delta.finish_reason}


def _take_calls(choice: Json, delta: Delta, parser: CallParser) -> None:
    """After an abstention, what the parser still holds has not been judged, and is dropped."""
    holder, n_sent = holder_of(choice), len(parser.calls)
    finished = delta.finish_reason is not None and not delta.abstains
    holder["content"] = parser.content(delta.text, delta.tokens, finished=finished) or ""
    for index, call in enumerate(parser.calls[n_sent:], n_sent):
        entry = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": call._asdict()}
        place = {"index": index} if "delta" in choice else {}
        holder.setdefault("tool_calls", []).append(place | entry)
    if parser.calls:
        holder["content"] = holder["content"] or None
        if finished and delta.finish_reason == "stop":
            choice["finish_reason"] = parser.finish_reason


def _opening(index: int, first: Delta) -> Json:
    """The `openai` package raises no events for what a choice's first chunk holds."""
    delta: Json = {"role": "assistant", "content": None if first.refusal else ""}
    if first.scores is not None:
        delta["token_scores"] = []
    return {"index": index, "delta": delta, "finish_reason": None}


def _chat_logprobs(logprobs: list[Logprob]) -> Json:
    def entry(token: Spelling, logprob: float | None) -> Json:
        return {"token": token.text, "logprob": logprob, "bytes": list(token.raw)}

    content = [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]}
        for each in logprobs
    ]
    return {"content": content}


def _completion_logprobs(logprobs: list[Logprob]) -> Json:
    def alternatives(each: Logprob) -> dict[str, float] | None:
        """Of two tokens with one spelling, the likelier is kept."""
        if each.logprob is None:
            return None
        spelled: dict[str, float] = {}
        for token, logprob in [*each.top, (each.token, each.logprob)]:
            spelled.setdefault(token.text, logprob)
        return spelled

    return {
        "tokens": [each.token.text for each in logprobs],
        "token_logprobs": [each.logprob for each in logprobs],
        "top_logprobs": [alternatives(each) for each in logprobs],
        "text_offset": [each.offset for each in logprobs],
    }
