"""OpenAI's response bodies and stream chunks, built from deltas."""

import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from knowsteer_common.errors import RequestError
from knowsteer_server.asgi import DONE, Json, error_body, event
from knowsteer_server.engines.transformers.choices import Delta
from knowsteer_server.engines.transformers.engine import Token


class Reply:
    def __init__(
        self, model: str, tokenizer: Any, *, chat: bool, logprobs: bool, n_prompt: int
    ) -> None:
        self._tokenizer, self._chat, self._logprobs = tokenizer, chat, logprobs
        self._n_prompt, self._n_generated = n_prompt, 0
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, deltas: AsyncGenerator[Delta]) -> Json:
        parts = defaultdict(list)
        async for delta in deltas:
            parts[delta.index].append(delta)
        joined = [
            Delta(
                index,
                "".join(delta.text for delta in parts[index]),
                [token for delta in parts[index] for token in delta.tokens],
                sum(delta.n_generated for delta in parts[index]),
                parts[index][-1].finish_reason,
            )
            for index in sorted(parts)
        ]
        choices = [self._choice(delta, "message", role="assistant") for delta in joined]
        return {**self._head, "choices": choices, "usage": self._usage()}

    async def stream(
        self, deltas: AsyncGenerator[Delta], *, include_usage: bool
    ) -> AsyncGenerator[bytes]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._chat else {})
        opened = set()
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    if self._chat and delta.index not in opened:
                        opened.add(delta.index)
                        opening = {"role": "assistant", "content": ""}
                        choice = {"index": delta.index, "delta": opening, "finish_reason": None}
                        yield event({**head, "choices": [choice]})
                    yield event({**head, "choices": [self._choice(delta, "delta")]})
            if include_usage:
                yield event({**head, "choices": [], "usage": self._usage()})
        except RequestError as error:
            yield event(error_body(error))
        yield DONE

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._n_prompt,
            "completion_tokens": self._n_generated,
            "total_tokens": self._n_prompt + self._n_generated,
        }

    def _choice(self, delta: Delta, key: str, **extra: str) -> Json:
        self._n_generated += delta.n_generated
        text = {key: {**extra, "content": delta.text}} if self._chat else {"text": delta.text}
        logprobs = self._logprobs_of(delta) if self._logprobs else None
        return {
            "index": delta.index,
            **text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def _logprobs_of(self, delta: Delta) -> Json:
        tokens = [token for token, _ in delta.tokens]
        if self._chat:
            content = [
                self._entry(token.id, token.logprob)
                | {"top_logprobs": [self._entry(*other) for other in token.top]}
                for token in tokens
            ]
            return {"content": content}
        return {
            "tokens": [self._spell(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": [offset for _, offset in delta.tokens],
        }

    def _alternatives(self, token: Token) -> dict[str, float]:
        """Likeliest first. Of two tokens with one spelling, the likelier is kept."""
        spelled: dict[str, float] = {}
        for other, logprob in [*token.top, (token.id, token.logprob)]:
            spelled.setdefault(self._spell(other), logprob)
        return spelled

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spell(token)
        whole = "\N{REPLACEMENT CHARACTER}" not in text
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if whole else None}

    def _spell(self, token: int) -> str:
        """Decoded after another token, or SentencePiece would drop a leading space."""
        decode = self._tokenizer.backend_tokenizer.decode
        return str(decode([0, token], False).removeprefix(decode([0], False)))
