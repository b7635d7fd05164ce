"""What the guard made of one response, for the verdict log and the request's span."""

import math
from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import fmean

from knowsteer.scoring.sentences import Sentence
from knowsteer_server.generation.answer import Answer
from knowsteer_server.generation.events import Delta, Events, Json, Start
from knowsteer_server.generation.planning import PromptPlan
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.metrics import OUTCOMES, outcome_of
from knowsteer_server.service import Service

UNFINISHED = "unfinished"  # The outcome of a choice that ended before its verdict.
# Only keys that are known to hold no text are taken.
_OF_A_VERDICT = (
    *("triggered", "reason", "action", "on", "score", "basis", "value", "threshold", "retries"),
    "abstained",
)
_OF_A_BODY = ("messages", "prompt", "tools")


@dataclass
class _Choice:
    start: Start | None = None
    last: Delta = field(default_factory=lambda: Delta(0, ""))
    said: list[str] = field(default_factory=list)


class Record:
    """It watches the streams as they leave the guard."""

    def __init__(self, service: Service, request: GenerationRequest) -> None:
        self._service, self._request = service, request
        self._with_text = service.config.verdict_log_text
        self._time = datetime.now(UTC)
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)

    async def watched(self, plan: PromptPlan, events: Events) -> Events:
        choices = [self._choices[plan.index * plan.prompt.n + i] for i in range(plan.prompt.n)]
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Start):
                    for choice in choices:
                        choice.start = event
                else:
                    choices[event.choice].last = event
                    if self._with_text:
                        choices[event.choice].said += event.text, event.words, event.refusal or ""
                yield event

    def line(self) -> Json:
        service, request = self._service, self._request
        choices = [self._choice(*each) for each in sorted(self._choices.items())]
        worst = max(choices, key=_rank, default={"outcome": UNFINISHED, "guard": None})
        line = {
            "time": self._time,
            "model": request.preset or request.body.get("model") or service.names[0],
            "profile": service.profile_name,
            "fingerprint": service.fingerprint,
            "outcome": worst["outcome"],
            "guard": worst["guard"],
            "choices": choices,
        }
        if self._with_text:
            line |= {name: request.body[name] for name in _OF_A_BODY if name in request.body}
            line["documents"] = request.spec.documents
        return line

    def _choice(self, index: int, choice: _Choice) -> Json:
        start, last = choice.start, choice.last
        verdict = last.closing.get("guard") or (start and start.guard) or None
        shown = {
            "index": index,
            "outcome": outcome_of(verdict, last) if verdict else UNFINISHED,
            "finish_reason": last.finish_reason,
            "guard": verdict and _without_text(verdict),
            "steered": bool((start and start.items) or last.closing.get("steered")),
            "risk": start and start.knowledge and start.knowledge["risk"],
            "logprob": last.answer and _mean_logprob(last.answer),
            **self._sentences(last.answer),
        }
        if self._with_text:
            shown["text"] = "".join(choice.said)
        return shown

    def _sentences(self, answer: Answer | None) -> Json:
        """A guard on another score reads no risks, unless the caller asks for them."""
        if not (answer and self._request.judges):
            return {"sentences": [], "withheld": []}
        sent = [
            {"start": max(each.start + answer.offset, 0), "end": each.end + answer.offset}
            | self._sentence(each, answer.text[each.start : each.end])
            for each in answer.sentences
        ]
        return {"sentences": sent, "withheld": [self._sentence(*each) for each in answer.withheld]}

    def _sentence(self, sentence: Sentence, text: str) -> Json:
        judged: Json = {"risk": sentence.risk, "basis": sentence.basis}
        return judged | {"text": text} if self._with_text else judged


def _without_text(verdict: Json) -> Json:
    kept = {key: verdict[key] for key in _OF_A_VERDICT if key in verdict}
    claim = verdict.get("claim") or {}
    return kept | {"tool_call": claim["tool_call"]} if "tool_call" in claim else kept


def _rank(choice: Json) -> tuple[int, float]:
    value = (choice["guard"] or {}).get("value")
    return (UNFINISHED, *OUTCOMES).index(choice["outcome"]), value or 0.0


def _mean_logprob(answer: Answer) -> float | None:
    """It is the baseline that `knowsteer eval detect` holds the risks against."""
    logprobs = [-token.surprise for token in answer.tokens if math.isfinite(token.surprise)]
    return fmean(logprobs) if logprobs and answer.judge else None
