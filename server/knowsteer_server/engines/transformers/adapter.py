"""The embedded engine, as the server's routes see it."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from starlette.requests import Request
from starlette.responses import Response

from knowsteer.models.chat import render_chat
from knowsteer.models.loading import end_tokens
from knowsteer.models.sampling import Sampler
from knowsteer.models.text import Detokenizer, continuing
from knowsteer.scoring.scores import Reading, Rows
from knowsteer.steering.program import Programs
from knowsteer.steering.prompt import Message
from knowsteer_common.errors import TOO_LONG, RequestError
from knowsteer_server.engines.transformers import engine as steps
from knowsteer_server.engines.transformers.choices import Choice
from knowsteer_server.engines.transformers.protocol import MAX_CHOICES, Chat, Completion
from knowsteer_server.generation.engine import Branch, check_answer_fits
from knowsteer_server.generation.events import Delta, Events, Json
from knowsteer_server.generation.request import GenerationRequest, as_batch
from knowsteer_server.http.encoding import Encoder
from knowsteer_server.service import Service


class EmbeddedEngine:
    def __init__(
        self,
        service: Service,
        model: Any,
        loop: steps.StepLoop,
        context: int,
        template_defaults: Json | None = None,
    ) -> None:
        self._service, self.loop, self.context = service, loop, context
        self._template_defaults = template_defaults or {}
        self.tokenizer = service.tokenizer
        self.end_tokens = end_tokens(model, self.tokenizer)
        self._vocabulary = model.config.get_text_config().vocab_size
        self._most_characters = context * max(map(len, self.tokenizer.get_vocab()))
        self._created = int(time.time())
        self.tokenizer.encode("")  # Its first call changes its settings, which threads must not.

    async def models(self) -> list[Json]:
        card = {"object": "model", "created": self._created, "owned_by": "knowsteer"}
        return [{"id": name, **card} for name in self._service.names]

    @asynccontextmanager
    async def render(
        self, request: GenerationRequest, http: Request | None
    ) -> AsyncIterator["_Rendered"]:
        yield await asyncio.to_thread(self._render, request)

    def _render(self, request: GenerationRequest) -> "_Rendered":
        names = self._service.names
        fields = Chat.parse(request.body) if request.chat else Completion.parse(request.body)
        if fields.model and fields.model not in names:
            raise self._service.unknown_model(fields.model)
        if not self.loop.alive():
            raise RequestError(None, "The engine has stopped. See the server's log.", status=503)
        if isinstance(fields, Chat):
            prompts = [self._prompt(fields, self.chat_tokens(fields), None)]
        else:
            batch = as_batch(fields.prompt)
            if len(batch) * fields.n > MAX_CHOICES:
                raise RequestError("prompt", f"prompts times n must be at most {MAX_CHOICES}.")
            prompts = [self._prompt(fields, self._text_tokens(each), each) for each in batch]
        prompts = [replace(prompt, judged=request.judges) for prompt in prompts]
        model, usage = request.preset or fields.model or names[0], fields.stream_options
        encoder = Encoder(model, request.chat, fields.n, fields.stream, bool(usage.include_usage))
        return _Rendered(prompts, encoder)

    def chat_tokens(self, chat: Chat) -> list[int]:
        self._check_length("messages", sum(len(p.text) for m in chat.messages for p in m.content))
        messages = [m.model_dump(exclude_none=True, exclude={"tool_calls"}) for m in chat.messages]
        options = self._template_defaults | chat.template_options()
        return render_chat(self.tokenizer, messages, **options)

    def _text_tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._check_length("prompt", len(prompt))
            return list(self.tokenizer.encode(prompt))
        if not isinstance(prompt, list) or any(type(token) is not int for token in prompt):
            raise RequestError(
                "prompt", "must be a text, a list of token ids, or a list of either."
            )
        if not all(0 <= token < self._vocabulary for token in prompt):
            raise RequestError("prompt", f"token ids run from 0 to {self._vocabulary - 1}.")
        return prompt

    def _check_length(self, param: str, n_characters: int) -> None:
        """Refuse a text that cannot fit, before seconds are spent on tokenizing it."""
        if n_characters > self._most_characters:
            cause = f"is longer than the context of {self.context} tokens."
            raise RequestError(param, cause, code=TOO_LONG)

    def _prompt(self, fields: Chat | Completion, tokens: list[int], given: Any) -> "_Prompt":
        param = "messages" if isinstance(fields, Chat) else "prompt"
        room, (limit, max_tokens) = self.context - len(tokens), fields.token_limit()
        if not tokens:
            raise RequestError(param, "needs at least one token.")
        if room < 1:
            cause = f"must leave room for one more token in a context of {self.context}"
            raise RequestError(param, f"{cause}; got {len(tokens)}.", code=TOO_LONG)
        if max_tokens is not None and max_tokens > room:
            cause = (
                f"at most {room} fit after a prompt of {len(tokens)} tokens in a context of "
                f"{self.context}; got {max_tokens}."
            )
            raise RequestError(limit, cause, code=TOO_LONG)
        echo = None
        if isinstance(fields, Completion) and fields.echo:
            echo = given if isinstance(given, str) else self.tokenizer.decode(tokens)
        most = room if max_tokens is None else max_tokens
        return _Prompt(self, fields, tokens, fields.n, most, fields.n_logprobs(), echo)


@dataclass
class _Prompt:
    engine: EmbeddedEngine
    fields: Chat | Completion
    tokens: list[int]
    n: int
    max_tokens: int
    n_logprobs: int | None
    echo: str | None  # The prompt's text, if the response is to begin with it.
    judged: bool = False  # Whether claims are, which takes each token's log-probability.
    offset: int = 0  # The length of the text that a branch has said.

    def branch(self, branch: Branch) -> "_Prompt":
        sampling = branch.sampling(self.fields.seed, self.fields.temperature)
        return replace(
            self,
            fields=self.fields.model_copy(update=sampling),
            tokens=[*self.tokens, *branch.said],
            n=1,
            max_tokens=self.max_tokens - len(branch.said),
            offset=branch.length,
        )

    async def read(self, answer: Sequence[int], reading: Reading) -> Delta:
        whole = replace(self, tokens=[*self.tokens, *answer], max_tokens=0, n_logprobs=0, echo="")
        check_answer_fits(len(whole.tokens), self.engine.context)
        (echoed,) = [delta async for delta in whole.generate(None, reading)]
        surprises = [-each.logprob for each in (echoed.logprobs or [])[len(self.tokens) :]]
        return Delta(0, "", list(answer), rows=echoed.rows, surprises=surprises)

    def parser(self) -> None:
        return None

    def detokenizer(self) -> Detokenizer:
        return continuing(self.engine.tokenizer, self.tokens)

    async def tokens_of(self, messages: Sequence[Message]) -> list[int]:
        body = self.fields.model_dump(exclude={"messages"}) | {"messages": messages}
        return await asyncio.to_thread(lambda: self.engine.chat_tokens(Chat.parse(body)))

    async def generate(
        self, programs: Programs | None, reading: Reading | None, *, prompt_only: bool = False
    ) -> AsyncGenerator[Delta]:
        engine, fields = self.engine, self.fields
        n, max_tokens, echo = (1, 1, None) if prompt_only else (self.n, self.max_tokens, self.echo)
        events: asyncio.Queue[tuple[int, steps.Event]] = asyncio.Queue()
        call_soon = asyncio.get_running_loop().call_soon_threadsafe

        def emit(index: int, event: steps.Event) -> None:
            call_soon(events.put_nowait, (index, event))

        choices = [self._choice(index, reading) for index in range(n)]
        sequences = [
            steps.Sequence(
                tokens=list(self.tokens),
                max_length=len(self.tokens) + max(max_tokens, 1),
                end_tokens=frozenset() if fields.ignore_eos else engine.end_tokens,
                sampler=self._sampler(index),
                top_logprobs=(self.n_logprobs or 0) if self.judged else self.n_logprobs,
                programs=programs,
                reading=reading,
                emit=partial(emit, index),
                echo=None if echo is None else steps.PromptTokens([]),
            )
            for index in range(n)
        ]
        try:
            for sequence in sequences:
                engine.loop.submit(sequence)
            unfinished = set(range(n))
            while unfinished:
                index, event = await events.get()
                choice, delta = choices[index], None
                if index not in unfinished:
                    continue  # The loop ran on past a stop string.
                match event:
                    case Exception():
                        raise RequestError(
                            None,
                            f"The engine failed: {event}",
                            status=500,
                            code="logits_not_finite"
                            if isinstance(event, FloatingPointError)
                            else None,
                        )
                    case steps.ScoreRows() if choice.rows:
                        choice.rows.extend(event.start, event.rows)
                    case steps.PromptTokens():
                        delta = await asyncio.to_thread(choice.echo, str(echo), self.tokens, event)
                        delta.finish_reason = None if max_tokens else "length"
                    case steps.Token():
                        delta = choice.take(event)
                if delta:
                    if delta.finish_reason:
                        sequences[index].done = True
                        unfinished.remove(index)
                    yield delta
        finally:
            for sequence in sequences:
                sequence.done = True

    def _choice(self, index: int, reading: Reading | None) -> Choice:
        fields = self.fields
        return Choice(
            index,
            self.detokenizer(),
            fields.stop,
            reading and Rows(reading.first),
            None if self.n_logprobs is None else self.engine.tokenizer,
            as_ids=isinstance(fields, Completion) and fields.return_tokens_as_token_ids,
            offset=self.offset,
        )

    def _sampler(self, choice: int) -> Sampler:
        fields, generator = self.fields, torch.Generator()
        generator.manual_seed(generator.seed() if fields.seed is None else fields.seed + choice)
        return Sampler(fields.temperature, fields.top_p, fields.top_k, generator)


@dataclass(frozen=True)
class _Rendered:
    prompts: Sequence[_Prompt]
    encoder: Encoder

    async def respond(self, streams: Sequence[Events]) -> Response:
        return await self.encoder.respond(streams)
