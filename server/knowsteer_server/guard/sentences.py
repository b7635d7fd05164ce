"""Holding an answer's sentences to the guard's threshold, and the verdict that comes of it."""

from typing import NamedTuple

from knowsteer.scoring.claims import Claim
from knowsteer.scoring.features import tokens_in
from knowsteer.scoring.sentences import Sentence
from knowsteer_server.generation.answer import Answer
from knowsteer_server.generation.events import Json
from knowsteer_server.generation.guard_settings import CLAIMS, score_of
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.guard.verdict import verdict_of


class Finding(NamedTuple):
    value: float | None  # None if it could not be read.
    claim: Claim | None = None
    in_call: Json | None = None  # A claim in a tool call's arguments.


class Review:
    """One choice's sentences, as far as they have been judged."""

    def __init__(self, request: GenerationRequest) -> None:
        assert request.guard
        self._guard, self._score = request.guard, score_of(request.guard)
        self._tells = request.spec.guard is not None
        self._usual = request.catalog.profile.manifest.thresholds.get(CLAIMS)
        self.n_passed = 0  # Sentences.
        self.fired: Finding | None = None  # At the first sentence that failed.
        self._highest: float | None = None

    def _threshold(self, answer: Answer) -> float:
        """Unless one was given, it goes with the answer's basis."""
        given, judge = self._guard.max_risk, answer.judge
        found = given if given is not None else judge.threshold if judge else self._usual
        assert found is not None
        return found

    def judge_next(self, answer: Answer) -> bool | None:
        """Whether the next sentence passes, or None if it is not complete or there is none."""
        has_no_judge = self._score == CLAIMS and answer.judge is None
        if self.n_passed < len(answer.sentences) or answer.judge_next():
            sentence = answer.sentences[self.n_passed]
            unread = has_no_judge or not answer.is_read(sentence.end)
            passes = self._weigh(Finding(None) if unread else self._find(answer, sentence), answer)
            self.n_passed += passes
            return passes
        # A model whose numbers have overflowed can also end with no sentence at all.
        if answer.finished and (has_no_judge or answer.unread is not None):
            return self._weigh(Finding(None), answer)
        return None

    def judge_calls(self, answer: Answer) -> bool:
        """Whether the arguments of a finished choice's tool calls pass."""
        claims = answer.in_calls if self._score == CLAIMS else []
        riskiest = max(claims, key=lambda claim: claim["risk"] or 0.0, default=None)
        return not riskiest or self._weigh(Finding(riskiest["risk"], None, riskiest), answer)

    def judge_all(self, answer: Answer) -> None:
        """Those that are complete, up to the first that fails."""
        while not self.fired and self.judge_next(answer):
            pass
        if not self.fired:
            self.judge_calls(answer)

    def _weigh(self, finding: Finding, answer: Answer) -> bool:
        if finding.value is None or finding.value > self._threshold(answer):
            self.fired = self.fired or finding
            return False
        if self._highest is None or finding.value > self._highest:
            self._highest = finding.value
        return True

    def _find(self, answer: Answer, sentence: Sentence) -> Finding:
        if self._score == CLAIMS:
            return Finding(sentence.risk, sentence.riskiest_claim())
        # The white space before a sentence is its own.
        start = answer.sentences[self.n_passed - 1].end if self.n_passed else 0
        stop = len(tokens_in(answer.tokens, 0, sentence.end))
        own = answer.scores[stop - len(tokens_in(answer.tokens, start, sentence.end)) : stop]
        values = (scores[self._score] for scores in own)
        return Finding(max((value for value in values if value is not None), default=None))

    def verdict(self, answer: Answer, *, retries: int = 0, abstained: bool = False) -> Json:
        """The choice's `guard`."""
        fired, judge = self.fired, answer.judge if self._score == CLAIMS else None
        guard = self._guard.model_copy(update={"max_risk": self._threshold(answer)})
        return {
            **verdict_of(guard, fired.value if fired else self._highest, triggered=bool(fired)),
            "basis": judge.basis if judge else None,
            "entity": None,
            "claim": self._shown(fired, answer) if fired else None,
            "retries": retries,
            "abstained": abstained,
        }

    def _shown(self, fired: Finding, answer: Answer) -> Json | None:
        """A withheld claim has no place in `content`, and only whoever set the guard is told it."""
        guard, claim = self._guard, fired.in_call or (fired.claim and answer.shown(fired.claim))
        if not claim or guard.action == "flag" or (fired.in_call and not guard.drop_calls):
            return claim or None
        text = (fired.claim.text if fired.claim else claim["text"]) if self._tells else None
        return claim | {"text": text, "start": None, "end": None}
