"""One pass of a call through the engine: the jobs that it runs, and what they read."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

import numpy as np

from knowsteer.models.text import Detokenizer, pieces_of
from knowsteer.scoring.finder import Name, Region, find_names
from knowsteer.scoring.scores import Reading, Row, Rows, Scorer, scorer_for
from knowsteer.steering.plan import Action, needs_layout, resolve
from knowsteer.steering.program import Programs, lower
from knowsteer.steering.prompt import Layout, MarkedChat, Message, message_text, raw_layout
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import EntitySpan, Item, Span
from knowsteer_server import guard
from knowsteer_server.asgi import Json
from knowsteer_server.call import Call
from knowsteer_server.service import Service
from knowsteer_server.transcript import Transcript

# float16 ends at 65,504, and the stream itself can reach 30,000.
_FLOAT16_PUSH = 30_000

# Set while an engine handles the request. None for an ordinary request.
current: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


@dataclass
class Job:
    """One prompt: what the engine must apply and read, and where the scores go."""

    programs: Programs | None
    reading: Reading | None
    rows: list[Rows]  # One for each choice, if anything is read.
    transcripts: list[Transcript]  # One for each choice, if its tokens are scored.
    receipt: list[Json]
    layout: Layout
    pieces: list[str]
    region: Region | None  # Where names are to be found.
    on_prompt_read: Callable[["Job", Rows], None]
    names: list[Name] | None = None
    findings: Json | None = None  # `knowledge` and `guard`, once the prompt has been read.

    def take_rows(self, choice: int, start: int, rows: list[Row]) -> None:
        if self.transcripts and self.transcripts[choice].finished:
            return  # An engine can run on past a stop string.
        self.rows[choice].extend(start, rows)
        if self.findings is None and self.rows[choice].end >= self.layout.n_tokens:
            self.on_prompt_read(self, self.rows[choice])


class Exchange:
    def __init__(
        self,
        service: Service,
        call: Call,
        *,
        names: Sequence[list[Name] | None] = (),
        findings: Json | None = None,
    ) -> None:
        """An earlier pass may have found each prompt's `names`, or settled its `findings`."""
        self._service, self.call, self._names, self._findings = service, call, names, findings
        spec, catalog = call.spec, service.catalog
        self._finds = spec.entities == "auto" and not names
        if self._finds and not catalog.profile.manifest.finder:
            raise RequestError(
                "entities",
                'the profile has no name finder for "auto". List the names, or fit one with '
                "`knowsteer calibrate --from PROFILE --stages names`.",
            )
        self._scorer: Scorer | None = None
        if call.reads:
            wanted = tuple(spec.scores) if isinstance(spec.scores, list) else None
            self._scorer = scorer_for(wanted, catalog, self._finds)
        self._locates = bool(spec.entities) or needs_layout(call.items, catalog)
        self.jobs: list[Job] = []
        self.fired = asyncio.Event()  # Set when the guard ends this pass.

        # For a chat, the engine renders `marked.messages` and stores their tokens here.
        self.marked: MarkedChat | None = None
        self.marked_tokens: list[int] = []
        self._searched: list[EntitySpan] = []
        if call.chat and self._locates:
            messages = _messages(call.body)
            service.check_characters("messages", sum(len(message_text(m)) for m in messages))
            self._searched = _last_user_message(messages) if self._finds else []
            self.marked = MarkedChat(messages, self._searched or self._entities())

    def _entities(self) -> Sequence[str | EntitySpan]:
        """Those of the next prompt, as far as they are known."""
        if (given := self.call.spec.entities) != "auto":
            return given
        return [name.span for name in self._names[len(self.jobs)] or []] if self._names else []

    def add_prompt(
        self, tokens: Sequence[int], n: int, max_tokens: int, detokenizer: Callable[[], Detokenizer]
    ) -> Job:
        """Resolve the request against its next prompt, which is to have `n` choices.

        `detokenizer` must spell a choice's tokens exactly as the engine does.
        """
        service, call = self._service, self.call
        spelled = self._locates or call.spec.prompt_scores
        pieces = pieces_of(service.tokenizer, tokens) if spelled else []
        layout, region = self._locate(pieces, len(tokens))
        actions = resolve(call.items, service.catalog, layout)
        _check_reach(call.items, len(tokens) + max_tokens - 2)
        if service.float16:
            _check_float16(actions)
        reading, rows, transcripts = None, [], []
        if scorer := self._scorer:
            needed = [region.first if region else len(tokens) - 1, *(t for _, t in layout.entities)]
            first = 0 if call.spec.prompt_scores else min(needed)
            reading, rows = Reading(first, scorer.wanted, self._finds), [*map(Rows, [first] * n)]
            if call.scores_tokens:
                transcripts = [Transcript(scorer, own, len(tokens), detokenizer()) for own in rows]
        job = Job(
            lower(actions, service.catalog.shape) if actions else None,
            reading,
            rows,
            transcripts,
            service.edit_receipts() + [action.receipt() for action in actions],
            layout,
            pieces,
            region,
            self._judge,
            self._names[len(self.jobs)] if self._names else None,
            self._findings,
        )
        self.jobs.append(job)
        return job

    def _locate(self, pieces: list[str], n_tokens: int) -> tuple[Layout, Region | None]:
        if self.marked:
            marked = "".join(pieces_of(self._service.tokenizer, self.marked_tokens))
            layout = self.marked.layout(pieces, marked)
            if not self._searched:
                return layout, None
            ((text, last),) = layout.entities
            region = Region.ending(pieces[: last + 1], text, self._searched[0].message)
            return replace(layout, entities=()), region
        if not self._locates:
            return Layout(n_tokens, n_tokens - 1), None
        # The prompt as the caller wrote it, unless it came as token ids.
        prompt = self.call.body.get("prompt")
        written = prompt[len(self.jobs)] if isinstance(prompt, list) else prompt
        written = written if isinstance(written, str) else None
        found = Region.ending(pieces, written or "".join(pieces)) if self._finds else None
        return raw_layout(pieces, self._entities(), written), found

    def _judge(self, job: Job, rows: Rows) -> None:
        scorer, asked = self._scorer, self.call.guard
        assert scorer
        if region := job.region:
            positions = range(region.first, region.first + len(region.edges) + 1)
            odds = [scorer.name_odds(rows, p if p < job.layout.n_tokens else -1) for p in positions]
            job.names = find_names(region, odds)
        entities = [{"text": t, **scorer.entity(rows, token)} for t, token in job.layout.entities]
        if job.names is not None:
            entities = [
                {
                    "text": name.text,
                    **name.span.model_dump(),
                    **scorer.entity(rows, name.last_token),
                }
                for name in job.names
            ]
        knowledge = {"risk": scorer.risk(rows, job.layout.n_tokens), "entities": entities}
        if self.call.spec.prompt_scores:
            knowledge["prompt_scores"] = [
                scorer.token(rows, index, {"index": index, "token": piece})
                for index, piece in enumerate(job.pieces)
            ]
        job.findings = {"knowledge": knowledge}
        if asked:
            verdict = guard.verdict(asked, knowledge, locked=self._service.policy.locked)
            job.findings["guard"] = verdict
            if verdict["triggered"] and asked.action != "flag":
                self.fired.set()

    def summary(self, prompt: int) -> Json:
        """The receipt, `knowledge` and `guard` of one prompt, once its first token is out."""
        if not self.jobs:  # Beam search on edited weights takes no job.
            return {"steering": self._service.edit_receipts()}
        job = self.jobs[prompt]
        if job.reading and job.findings is None:
            raise RuntimeError("The engine answered without the prompt's scores.")
        return {**(job.findings or {}), "steering": job.receipt}


def _messages(body: Json) -> list[Message]:
    messages = body.get("messages")
    if messages and isinstance(messages, list) and all(isinstance(m, dict) for m in messages):
        return messages
    raise RequestError("messages", "must be a list of one or more objects.")


def _last_user_message(messages: Sequence[Message]) -> list[EntitySpan]:
    """All of its text, unless it has none."""
    for index in reversed(range(len(messages))):
        if messages[index].get("role") == "user":
            text = message_text(messages[index])
            return [EntitySpan(message=index, start=0, end=len(text))] if text.strip() else []
    return []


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
