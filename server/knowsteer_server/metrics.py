"""Prometheus metrics. Every label's values are fixed when the server starts."""

import asyncio
from collections.abc import Container, Sequence
from contextlib import aclosing
from functools import partial
from itertools import product
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from knowsteer.scoring.scores import PER_ENTITY
from knowsteer_common.spec import Action, Op
from knowsteer_server.generation.events import Delta, Events, Json, Start

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
OUTCOMES = ("not_judged", "passed", "flagged", "mended", "abstained")  # The worst is last.
_TENTHS = [tenth / 10 for tenth in range(1, 11)]


def outcome_of(verdict: Json, last: Delta) -> str:
    """Of either guard. One that found nothing to judge has let the answer through unchecked."""
    if not verdict["triggered"]:
        sentences = last.answer.sentences if last.answer and verdict.get("basis") else []
        is_exempt = {each.basis for each in sentences} == {"none"}  # As fiction or small talk.
        return "not_judged" if is_exempt or verdict["value"] is None else "passed"
    if last.abstains:
        return "abstained"
    if verdict["on"] == "prompt":
        return "mended" if verdict["action"] == "steer" else "flagged"
    return "mended" if verdict["retries"] or last.receipt is not None else "flagged"


class Metrics:
    def __init__(self, directions: Container[str] = ()) -> None:
        """Only these directions are labels, since callers can define any number of others."""
        self._directions = directions
        self.registry = registry = CollectorRegistry()

        def make(kind: Any, name: str, text: str, *labels: str, **more: Any) -> Any:
            return kind(f"knowsteer_{name}", text, labels, registry=registry, **more)

        self.requests = make(Counter, "requests", "POST requests that ended.", "route", "status")
        self.seconds = make(
            Histogram, "request_seconds", "Time to a 200's last byte.", "route", buckets=_SECONDS
        )
        self.first_byte = make(
            Histogram, "first_byte_seconds", "Time to its first.", "route", buckets=_SECONDS
        )
        gauge = partial(make, Gauge, multiprocess_mode="livesum")
        self.in_flight = gauge("in_flight", "Choices that run or wait.")
        self.max_queue = gauge("max_queue", "The most choices that may run or wait.")
        self.waiting = gauge("queue_depth", "Choices that wait for the engine.")
        self.slots = gauge("slots_in_use", "Vectors that the running plans hold.")
        self.room = gauge("slots", "Vectors that the bank can hold.")
        self.steps = make(Counter, "steps", "Forward passes of the embedded engine.")
        self._steering = make(Counter, "steering", "Steering items applied.", "op", "direction")
        self._guard = make(Counter, "guard", "Prompts judged.", "action", "triggered")
        self.answers = make(Counter, "answer_guard", "Answers guarded.", "action", "outcome")
        self._unreadable = make(
            Counter, "guard_unreadable", "Guards that fired for want of a reading.", "on"
        )
        self._retries = make(Counter, "guard_retries", "Sentences that were sampled again.")
        self.discarded = make(Counter, "guard_discarded_tokens", "Tokens made and not sent.")
        self.hold_seconds = make(
            Histogram, "guard_hold_seconds", "Time for which text was held.", buckets=_SECONDS
        )
        self.lost_lines = make(Counter, "verdict_log_lost_lines", "Verdicts that were not logged.")
        scores = make(Histogram, "score", "Scores that were served.", "score", buckets=_TENTHS)
        names = ("risk", "answerable", "claim", "answer_risk", "epistemic", *PER_ENTITY)
        self.scores = {name: scores.labels(name) for name in names}
        # A series that begins above zero would hide its first rise from `rate`.
        for labels in product(("flag", "abstain", "steer"), ("true", "false")):
            self._guard.labels(*labels)
        for labels in product(get_args(Action), OUTCOMES):
            self.answers.labels(*labels)
        for on in ("prompt", "answer"):
            self._unreadable.labels(on)
        for labels in product(get_args(Op), ("sae", "vector", "random")):
            self._steering.labels(*labels)

    async def share_gauges(self) -> None:
        """Another process can add up only stored values, so store those that functions give."""
        while True:
            for gauge in (self.in_flight, self.waiting, self.slots):
                gauge.set(gauge.collect()[0].samples[0].value)
            await asyncio.sleep(0.25)

    async def counted(self, events: Events) -> Events:
        """The same stream, with its steering and its scores counted."""
        note_epistemic = self.scores["epistemic"].observe
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Start):
                    self.count(event)
                else:
                    for entry in event.scores or ():
                        if (epistemic := entry.get("epistemic")) is not None:
                            note_epistemic(epistemic)
                    if event.claims or event.closing:
                        self._count_answer(event)
                yield event

    def _count_answer(self, delta: Delta) -> None:
        self.count_claims(delta.claims or (), delta.closing.get("answer_risk"))
        if verdict := delta.closing.get("guard"):
            self.answers.labels(verdict["action"], outcome_of(verdict, delta)).inc()
            self._retries.inc(verdict["retries"])
            self._unreadable.labels("answer").inc(verdict["reason"] == "unreadable")

    def count_claims(self, claims: Sequence[Json], answer_risk: float | None) -> None:
        for claim in claims:
            if claim["risk"] is not None:
                self.scores["claim"].observe(claim["risk"])
        if answer_risk is not None:
            self.scores["answer_risk"].observe(answer_risk)

    def count(self, start: Start) -> None:
        for item in start.items:
            source = "sae" if item.sae else "vector" if item.random is None else "random"
            label = item.direction if item.direction in self._directions else source
            self._steering.labels(item.op, label).inc()
        if knowledge := start.knowledge:
            values = [(name, each[name]) for each in knowledge["entities"] for name in PER_ENTITY]
            values += [(name, knowledge[name]) for name in ("risk", "answerable")]
            for name, value in values:
                if value is not None:
                    self.scores[name].observe(value)
        if guard := start.guard:
            self._guard.labels(guard["action"], str(guard["triggered"]).lower()).inc()
            self._unreadable.labels("prompt").inc(guard["reason"] == "unreadable")
