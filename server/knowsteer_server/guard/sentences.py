"""Judging an answer a sentence at a time, and the verdict that comes of it."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from knowsteer.scoring.claims import Claim
from knowsteer.scoring.spans import sentence_end, settled
from knowsteer_common.spec import Guard
from knowsteer_server.generation.answer import Answer
from knowsteer_server.generation.events import Json
from knowsteer_server.guard.defaults import CLAIMS, score_of

LONGEST_SENTENCE = 400  # Characters. Text with no sentence end is judged in parts, up to this long.


class Finding(NamedTuple):
    value: float | None
    claim: Claim | None = None


class Review:
    """One choice's sentences, as far as they have been judged."""

    def __init__(self, guard: Guard, *, locked: bool) -> None:
        self._guard, self._locked, self._score = guard, locked, score_of(guard)
        self.passed = 0  # The answer's characters before this offset have passed.
        self.fired: Finding | None = None  # At the first sentence that failed.
        self._highest: float | None = None

    def judge_next(self, answer: Answer, *, finished: bool) -> bool | None:
        """Whether the next sentence passes, or None if it is not complete or there is none."""
        if not (sentence := _next_sentence(answer.text, self.passed, finished)):
            return None
        text, end = sentence
        finding = self._find(answer, text, end)
        assert self._guard.max_risk is not None
        if self._locked if finding.value is None else finding.value > self._guard.max_risk:
            self.fired = self.fired or finding
            return False
        if finding.value is not None and (self._highest is None or finding.value > self._highest):
            self._highest = finding.value
        self.passed = end
        return True

    def judge_all(self, answer: Answer, *, finished: bool) -> None:
        """Those that are complete, up to the first that fails."""
        while not self.fired and self.judge_next(answer, finished=finished):
            pass

    def _find(self, answer: Answer, text: str, end: int) -> Finding:
        if self._score == CLAIMS:
            assert answer.judge
            return Finding(*answer.judge.sentence(text, answer.tokens, self.passed, end))
        first = bisect_right(answer.tokens, self.passed, key=lambda token: token.end)
        last = bisect_left(answer.tokens, end, key=lambda token: token.start)
        values = (scores[self._score] for scores in answer.scores[first:last])
        return Finding(max((value for value in values if value is not None), default=None))

    def verdict(self, answer: Answer, *, retries: int = 0, abstained: bool = False) -> Json:
        """The choice's `guard`."""
        guard, fired = self._guard, self.fired
        return {
            "triggered": fired is not None,
            "action": guard.action,
            "on": "answer",
            "score": self._score,
            "value": fired.value if fired else self._highest,
            "threshold": guard.max_risk,
            "entity": None,
            "claim": self._shown(fired.claim, answer.offset) if fired and fired.claim else None,
            "retries": retries,
            "abstained": abstained,
        }

    def _shown(self, claim: Claim, offset: int) -> Json:
        """A withheld claim has no place in `content`.

        It is named only to a caller who could have had it anyway, by asking for `flag`.
        """
        if self._guard.action == "flag":
            return claim._asdict() | {"start": offset + claim.start, "end": offset + claim.end}
        text = None if self._locked else claim.text
        return {"text": text, "start": None, "end": None, "risk": claim.risk}


def _next_sentence(text: str, start: int, finished: bool) -> tuple[str, int] | None:
    """The text to judge it in, and its end. Neither depends on how much more has come."""
    limit = start + LONGEST_SENTENCE
    seen = text[:limit]
    if end := sentence_end(seen, start):
        return seen, end
    if len(text) > limit:
        cut = max(settled(seen, start), seen.rfind(", ", start) + 1)
        return seen, cut if cut > start + LONGEST_SENTENCE // 2 else limit
    return (text, len(text)) if finished and text[start:].strip() else None
