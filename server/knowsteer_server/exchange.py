"""One request that uses knowsteer's fields, from its JSON to the jobs that an engine runs."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from knowsteer.errors import RequestError
from knowsteer.plan import Action, needs_layout, resolve
from knowsteer.program import Programs, lower
from knowsteer.prompt import Layout, MarkedChat, Message, message_text, raw_layout
from knowsteer.scores import Reading, scorer_for
from knowsteer.spec import FIELDS, Item, Span, parse_spec
from knowsteer.text import Detokenizer, pieces_of
from knowsteer_server.service import Service
from knowsteer_server.transcript import Transcript

# float16 ends at 65,504, and the stream itself can reach 30,000.
_FLOAT16_PUSH = 30_000

# Set by the middleware while an engine handles the request. None for an ordinary request.
current: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


@dataclass(frozen=True)
class Job:
    """One prompt: what the engine must apply and read, and where the scores go."""

    programs: Programs | None
    reading: Reading | None
    transcripts: list[Transcript]  # One for each choice, if the request is scored.
    receipt: list[dict[str, Any]]
    layout: Layout
    pieces: list[str]


class Exchange:
    @staticmethod
    def open(service: Service, body: dict[str, Any], *, chat: bool) -> "Exchange | None":
        """None if the request uses nothing of ours, and nothing was edited at load."""
        _, preset = service.split_preset(body.get("model"))
        used = any(body.get(field) is not None for field in FIELDS)
        if used or preset is not None or service.edits:
            return Exchange(service, body, chat=chat)
        return None

    def __init__(self, service: Service, body: dict[str, Any], *, chat: bool) -> None:
        self._service, self.chat = service, chat
        self._spec = spec = parse_spec({field: body.get(field) for field in FIELDS})
        model, preset = service.split_preset(body.get("model"))
        self._items = [*(preset or []), *spec.steering]
        self.preset_name = None if preset is None else body["model"]
        self.body = {key: value for key, value in body.items() if key not in FIELDS}
        if preset is not None:
            self.body["model"] = model

        self._scorer = None
        if spec.scores is not False or spec.prompt_scores:
            wanted = tuple(spec.scores) if isinstance(spec.scores, list) else None
            self._scorer = scorer_for(wanted, service.catalog)
        self.scored = self._scorer is not None
        self._refuse_conflicts()
        self._locates = bool(spec.entities) or needs_layout(self._items, service.catalog)
        self.jobs: list[Job] = []

        # For a chat, the engine renders `marked.messages` and stores their tokens here.
        self.marked: MarkedChat | None = None
        self.marked_tokens: list[int] = []
        if chat and self._locates:
            messages = _messages(body)
            service.check_characters("messages", sum(len(message_text(m)) for m in messages))
            self.marked = MarkedChat(messages, spec.entities)

    def _refuse_conflicts(self) -> None:
        body = self.body
        if body.get("use_beam_search") and (self._items or self._scorer or not self._service.edits):
            raise RequestError("use_beam_search", "beam search cannot be steered or scored.")
        if self._scorer and body.get("echo"):
            raise RequestError("echo", "cannot be combined with scores. Use prompt_scores.")
        if self._scorer and body.get("include_reasoning") is False:
            raise RequestError("include_reasoning", "must be true, since scores show every token.")

    def add_prompt(
        self, tokens: Sequence[int], n: int, max_tokens: int, detokenizer: Callable[[], Detokenizer]
    ) -> Job:
        """Resolve the request against its next prompt, which is to have `n` choices.

        `detokenizer` must spell a choice's tokens exactly as the engine does.
        """
        service, tokenizer = self._service, self._service.tokenizer
        pieces = pieces_of(tokenizer, tokens) if self._locates or self._spec.prompt_scores else []
        if self.marked:
            layout = self.marked.layout(pieces, "".join(pieces_of(tokenizer, self.marked_tokens)))
        elif self._locates:
            layout = raw_layout(pieces, self._spec.entities, self._next_text())
        else:
            layout = Layout(len(tokens), len(tokens) - 1)

        actions = resolve(self._items, service.catalog, layout)
        _check_reach(self._items, len(tokens) + max_tokens - 2)
        if service.float16:
            _check_float16(actions)
        reading, transcripts = None, []
        if scorer := self._scorer:
            needed = [len(tokens) - 1, *(token for _, token in layout.entities)]
            reading = Reading(0 if self._spec.prompt_scores else min(needed), scorer.wanted)
            transcripts = [
                Transcript(scorer, reading.first, len(tokens), detokenizer()) for _ in range(n)
            ]
        programs = lower(actions, service.catalog.shape) if actions else None
        receipt = service.edit_receipts() + [action.receipt() for action in actions]
        self.jobs.append(Job(programs, reading, transcripts, receipt, layout, pieces))
        return self.jobs[-1]

    def _next_text(self) -> str | None:
        """The next raw prompt as the caller wrote it, unless it came as token ids."""
        prompt = self.body.get("prompt")
        written = prompt[len(self.jobs)] if isinstance(prompt, list) else prompt
        return written if isinstance(written, str) else None

    def summary(self, prompt: int) -> dict[str, Any]:
        """The receipt and `knowledge` of one prompt, once its first token is out."""
        if not self.jobs:  # Beam search on edited weights takes no job.
            return {"steering": self._service.edit_receipts()}
        job, scorer = self.jobs[prompt], self._scorer
        if scorer is None:
            return {"steering": job.receipt}
        rows = max((transcript.rows for transcript in job.transcripts), key=lambda r: r.end)
        if rows.end < job.layout.n_tokens:
            raise RuntimeError("The engine answered without the prompt's scores.")
        knowledge = {
            "risk": scorer.risk(rows, job.layout.n_tokens),
            "entities": [
                {"text": text, **scorer.entity(rows, token)} for text, token in job.layout.entities
            ],
        }
        if self._spec.prompt_scores:
            knowledge["prompt_scores"] = [
                scorer.token(rows, index, {"index": index, "token": piece})
                for index, piece in enumerate(job.pieces)
            ]
        return {"knowledge": knowledge, "steering": job.receipt}


def _messages(body: dict[str, Any]) -> list[Message]:
    messages = body.get("messages")
    if messages and isinstance(messages, list) and all(isinstance(m, dict) for m in messages):
        return messages
    raise RequestError("messages", "must be a list of one or more objects.")


def _check_reach(items: Sequence[Item], last: int) -> None:
    """`last` is the last position that can be fed to the model. A span past it would do nothing."""
    for index, item in enumerate(items):
        if isinstance(item.at, Span) and item.at.start > last:
            raise RequestError(
                f"steering[{index}].at",
                f"starts at {item.at.start}, but the prompt and max_tokens reach only 0 to {last}.",
            )


def _check_float16(actions: Sequence[Action]) -> None:
    push = sum(np.abs(a.size * a.vector).max() * len(a.layers) for a in actions)
    if push > _FLOAT16_PUSH:
        raise RequestError(
            "steering",
            f"these items add up to {push:.0f} in one coordinate, and the limit in float16 is "
            f"{_FLOAT16_PUSH}. Use a smaller alpha, or serve with --dtype bfloat16.",
        )
