"""The embedded engine, as the server's routes see it."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from starlette.requests import Request
from starlette.responses import Response

from knowsteer.models.loading import end_tokens
from knowsteer.models.sampling import Adjustment, Penalties, Sampler
from knowsteer.models.text import Detokenizer, continuing
from knowsteer.scoring.scores import Reading, Rows
from knowsteer.steering.program import Programs
from knowsteer.steering.prompt import Message
from knowsteer_common.errors import TOO_LONG, RequestError
from knowsteer_common.spec import Document
from knowsteer_server.config import EmbeddedConfig
from knowsteer_server.engines.transformers import sequence as steps
from knowsteer_server.engines.transformers.choices import Choice
from knowsteer_server.engines.transformers.engine import StepLoop
from knowsteer_server.engines.transformers.forms import Form, Forms
from knowsteer_server.engines.transformers.protocol import MAX_CHOICES, Chat, Completion
from knowsteer_server.engines.transformers.templating import Templating
from knowsteer_server.generation.answer import Parser
from knowsteer_server.generation.engine import Branch, check_answer_fits
from knowsteer_server.generation.events import Delta, Events, Json
from knowsteer_server.generation.request import GenerationRequest, as_batch
from knowsteer_server.http.encoding import Encoder
from knowsteer_server.service import Service


class EmbeddedEngine:
    def __init__(
        self, service: Service, model: Any, loop: StepLoop, context: int, own: EmbeddedConfig
    ) -> None:
        self._service, self.loop, self.context = service, loop, context
        self._counts_cached = own.enable_prompt_tokens_details
        self.tokenizer = service.tokenizer
        self.end_tokens = end_tokens(model, self.tokenizer)
        self._vocabulary = model.config.get_text_config().vocab_size
        variables = service.template_defaults(own.default_chat_template_kwargs)
        self.templating = Templating(self.tokenizer, context, variables)
        self._forms = Forms(model, self.tokenizer, self.templating)
        self._created = int(time.time())

    async def models(self) -> list[Json]:
        card = {"object": "model", "created": self._created, "owned_by": "knowsteer"}
        return [{"id": name, **card} for name in self._service.names]

    @asynccontextmanager
    async def render(
        self, request: GenerationRequest, http: Request | None
    ) -> AsyncIterator["_Rendered"]:
        yield await asyncio.to_thread(self._render, request)

    def _render(self, request: GenerationRequest) -> "_Rendered":
        names, documents = self._service.names, request.spec.documents
        fields = Chat.parse(request.body) if request.chat else Completion.parse(request.body)
        if fields.model and fields.model not in names:
            raise self._service.unknown_model(fields.model)
        if not self.loop.alive():
            raise RequestError(None, "The engine has stopped. See the server's log.", status=503)
        if isinstance(fields, Chat):
            tokens = self.templating.chat_tokens(fields, documents)
            prompts = [self._prompt(fields, tokens, None)]
        else:
            batch = as_batch(fields.prompt)
            if len(batch) * fields.n > MAX_CHOICES:
                raise RequestError("prompt", f"prompts times n must be at most {MAX_CHOICES}.")
            prompts = [self._prompt(fields, self._text_tokens(each), each) for each in batch]
        self._check_ids("logit_bias", fields.logit_bias)
        form = self._forms.of(fields)
        prompts = [
            replace(prompt, form=form, judged=request.judges, documents=documents)
            for prompt in prompts
        ]
        encoder = Encoder(
            request.preset or fields.model or names[0],
            request.chat,
            fields.n,
            fields.stream,
            bool(fields.stream_options.include_usage),
            form.parser,
            (lambda: sum(sum(p.hits[:1]) for p in prompts)) if self._counts_cached else None,
        )
        return _Rendered(prompts, encoder)

    def _text_tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.templating.tokens("prompt", prompt)
        if not isinstance(prompt, list) or any(type(token) is not int for token in prompt):
            raise RequestError(
                "prompt", "must be a text, a list of token ids, or a list of either."
            )
        self._check_ids("prompt", prompt)
        return prompt

    def _check_ids(self, param: str, tokens: Iterable[int]) -> None:
        if not all(0 <= token < self._vocabulary for token in tokens):
            raise RequestError(param, f"token ids run from 0 to {self._vocabulary - 1}.")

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
    documents: Sequence[Document] = ()
    offset: int = 0  # The length of the text that a branch has said.
    form: Form = field(default_factory=Form)
    hits: list[int] = field(default_factory=list)  # The tokens that each run had from the cache.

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
        whole = replace(self, tokens=[*self.tokens, *answer], max_tokens=0, n_logprobs=0)
        check_answer_fits(len(whole.tokens), self.engine.context)
        rows, surprises = Rows(reading.first), list[float]()
        echo = partial(steps.PromptTokens, len(self.tokens) - 1)
        async with aclosing(whole._events(1, 1, None, reading, echo)) as events:
            async for _, _, event in events:
                if isinstance(event, steps.ScoreRows):
                    rows.extend(event.start, event.rows)
                elif isinstance(event, steps.PromptTokens):
                    surprises = [-token.logprob for token in event.tokens]
                    break
        return Delta(0, "", list(answer), rows=rows, surprises=surprises)

    def parser(self) -> Parser | None:
        return self.form.parser() if self.form.parser else None

    def detokenizer(self) -> Detokenizer:
        return continuing(self.engine.tokenizer, self.tokens, skip_special=self.form.skip_special)

    async def tokens_of(self, messages: Sequence[Message]) -> list[int]:
        def tokens() -> list[int]:
            parsed = Chat.parse({"messages": messages}).messages
            chat = cast(Chat, self.fields).model_copy(update={"messages": parsed})
            return self.engine.templating.chat_tokens(chat, self.documents)

        return await asyncio.to_thread(tokens)

    async def generate(
        self, programs: Programs | None, reading: Reading | None, *, prompt_only: bool = False
    ) -> AsyncGenerator[Delta]:
        n, max_tokens, echo = (1, 1, None) if prompt_only else (self.n, self.max_tokens, self.echo)
        choices, unfinished = [self._choice(index, reading) for index in range(n)], set(range(n))
        echoes = None if echo is None else steps.PromptTokens
        async with aclosing(self._events(n, max_tokens, programs, reading, echoes)) as events:
            while unfinished:
                index, sequence, event = await anext(events)
                choice, delta = choices[index], None
                if index not in unfinished:
                    continue  # The loop ran on past a stop string.
                match event:
                    case steps.ScoreRows() if choice.rows:
                        choice.rows.extend(event.start, event.rows)
                    case steps.PromptTokens():
                        delta = await asyncio.to_thread(choice.echo, str(echo), self.tokens, event)
                        delta.finish_reason = None if max_tokens else "length"
                    case steps.Token():
                        delta = choice.take(event)
                if delta:
                    if delta.finish_reason:
                        sequence.done = True
                        unfinished.remove(index)
                    yield delta

    async def _events(
        self,
        n: int,
        max_tokens: int,
        programs: Programs | None,
        reading: Reading | None,
        echo: Callable[[], steps.PromptTokens] | None,
    ) -> AsyncGenerator[tuple[int, steps.Sequence, steps.Event]]:
        """What the step loop says of each of `n` choices, until this is closed."""
        engine, fields = self.engine, self.fields
        events: asyncio.Queue[tuple[int, steps.Event]] = asyncio.Queue()
        call_soon = asyncio.get_running_loop().call_soon_threadsafe

        def emit(index: int, event: steps.Event) -> None:
            call_soon(events.put_nowait, (index, event))

        endless = fields.ignore_eos and not self.form.grammar  # Nothing can follow a whole value.
        sequences = [
            steps.Sequence(
                tokens=list(self.tokens),
                max_length=len(self.tokens) + max(max_tokens, 1),
                end_tokens=frozenset() if endless else engine.end_tokens,
                sampler=self._sampler(index),
                top_logprobs=(self.n_logprobs or 0) if self.judged else self.n_logprobs,
                programs=programs,
                reading=reading,
                emit=partial(emit, index),
                echo=echo() if echo else None,
                salt=fields.cache_salt,
            )
            for index in range(n)
        ]
        try:
            for sequence in sequences:
                engine.loop.submit(sequence)
            while True:
                index, event = await events.get()
                if isinstance(event, RequestError):
                    raise event
                if isinstance(event, Exception):
                    raise RequestError(None, f"The engine failed: {event}", status=500)
                yield index, sequences[index], event
        finally:
            self.hits.append(sequences[0].n_cached)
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
        adjustments: list[Adjustment] = []
        penalties = fields.repetition_penalty, fields.frequency_penalty, fields.presence_penalty
        if fields.logit_bias or penalties != (1, 0, 0):
            adjustments.append(Penalties(torch.tensor(self.tokens), fields.logit_bias, *penalties))
        if self.form.grammar:
            adjustments.append(self.form.grammar.copy())
        cuts = fields.top_p, fields.top_k, fields.min_p
        return Sampler(fields.temperature, *cuts, generator, adjustments)


@dataclass(frozen=True)
class _Rendered:
    prompts: Sequence[_Prompt]
    encoder: Encoder

    async def respond(self, streams: Sequence[Events]) -> Response:
        return await self.encoder.respond(streams)
