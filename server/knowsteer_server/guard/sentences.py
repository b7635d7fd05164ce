"""Judging an answer a sentence at a time, and the verdict that comes of it."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from knowsteer.scoring.claims import Claim
from knowsteer.scoring.spans import sentence_end, settled
from knowsteer_server.generation.answer import Answer
from knowsteer_server.generation.events import Json
from knowsteer_server.generation.guard_settings import CLAIMS, score_of
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.guard.verdict import verdict_of

LONGEST_SENTENCE = 400  # Characters. Text with no sentence end is judged in parts, up to this long.


class Finding(NamedTuple):
    value: float | None  # None if it could not be read.
    claim: Claim | None = None


class Review:
    """One choice's sentences, as far as they have been judged."""

    def __init__(self, request: GenerationRequest) -> None:
        assert request.guard
        self._guard, self._score = request.guard, score_of(request.guard)
        self._tells = request.spec.guard is not None
        self.passed = 0  # The answer's characters before this offset have passed.
        self.fired: Finding | None = None  # At the first sentence that failed.
        self._highest: float | None = None

    def judge_next(self, answer: Answer, *, finished: bool) -> bool | None:
        """Whether the next sentence passes, or None if it is not complete or there is none."""
        sentence = _next_sentence(answer.text, self.passed, finished)
        while sentence and sentence[1] <= -answer.offset:  # The caller wrote all of it.
            self.passed = sentence[1]
            sentence = _next_sentence(answer.text, self.passed, finished)
        if self._is_unread(answer, sentence[1] if sentence else None, finished):
            finding = Finding(None)
        elif sentence:
            finding = self._find(answer, *sentence)
        else:
            return None
        assert self._guard.max_risk is not None
        if not sentence or finding.value is None or finding.value > self._guard.max_risk:
            self.fired = self.fired or finding
            return False
        if self._highest is None or finding.value > self._highest:
            self._highest = finding.value
        self.passed = sentence[1]
        return True

    def judge_all(self, answer: Answer, *, finished: bool) -> None:
        """Those that are complete, up to the first that fails."""
        while not self.fired and self.judge_next(answer, finished=finished):
            pass

    def _is_unread(self, answer: Answer, end: int | None, finished: bool) -> bool:
        """A model whose numbers have overflowed can also end with no sentence at all."""
        has_no_judge = self._score == CLAIMS and answer.judge is None
        if end is None:
            return finished and (has_no_judge or answer.unread is not None)
        return has_no_judge or not answer.is_read(end)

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
            **verdict_of(guard, fired.value if fired else self._highest, triggered=bool(fired)),
            "entity": None,
            "claim": self._shown(fired.claim, answer) if fired and fired.claim else None,
            "retries": retries,
            "abstained": abstained,
        }

    def _shown(self, claim: Claim, answer: Answer) -> Json:
        """A withheld claim has no place in `content`, and only whoever set the guard is told it."""
        if self._guard.action == "flag":
            return answer.shown(claim)
        text = claim.text if self._tells else None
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
