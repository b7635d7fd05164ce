"""How much the model doubts each claim of an answer, and the answer as a whole."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from math import prod, tanh
from typing import NamedTuple

from knowsteer.artifacts.profile import Claims, Head
from knowsteer.scoring.features import Context, Token, tokens_in
from knowsteer.scoring.spans import Span, find_spans
from knowsteer.scoring.support import Features
from knowsteer_common.refusal import classify
from knowsteer_common.sentences import sentences

_LONGEST_OPENING = 600  # Characters.
_COURTESY = re.compile(
    r"^\W*(?:hmm+|ah|oh|well|sure(?: thing)?|certainly|of course|okay|hello(?: there)?)\W*$"
    r"|\b(?:thanks?|sorry|apolog\w+|let(?:'s| me)|(?:good|great|interesting|your) question)\b"
    r"|\b(?:i|happy|glad)\b.*\b(?:help|assist)\b"
)


class Claim(NamedTuple):
    text: str
    start: int
    end: int
    risk: float | None  # None if it could not be read.


def log_odds(head: Head, features: Features) -> float:
    """A feature that this prompt lacks counts as 0."""
    return head.bias + sum(x * features.get(name, 0.0) for name, x in head.weights.items())


def sigmoid(x: float) -> float:
    return 0.5 + 0.5 * tanh(x / 2)


def opening_of(text: str) -> int:
    """Where the answer proper ends: with its first sentence that is more than a lead-in."""
    for start, end in islice(sentences(text[:_LONGEST_OPENING]), 3):
        if not leads_in(text[start:end]):
            return end
    return min(len(text), _LONGEST_OPENING)


def leads_in(sentence: str) -> bool:
    """Every clause must be a courtesy, since "Well, it is a comedy." answers."""
    clauses = filter(str.strip, re.split(r"[,;.!?]", sentence.lower()))
    return sentence.rstrip().endswith(":") or (
        all(map(_COURTESY.search, clauses)) and not any(find_spans(sentence.strip()))
    )


def _declines(text: str) -> bool:
    return classify(text).endswith("refusal")


class Doubts:
    def __init__(self, fitted: Claims, context: Context) -> None:
        self._context, self._claim, self._answer = context, fitted.claim, fitted.answer
        # A story's names are not wrong.
        self.factual = sigmoid(log_odds(fitted.factual, context.at_end._asdict()))
        if context.grounded:  # Only a profile with no `sentences` judges documents here.
            self._claim = fitted.claim_grounded or fitted.claim
            self._answer, self.factual = fitted.answer_grounded or fitted.answer, 1.0

    def claims(self, text: str, tokens: Sequence[Token], start: int = 0) -> list[Claim]:
        """Those from `start` on."""
        weighed = self._weighed(text, tokens, find_spans(text, start))
        return [
            Claim(text[a:b], a, b, round(self.factual * sigmoid(odds), 6))
            for (a, b, _), odds in weighed
        ]

    def of_answer(self, text: str, tokens: Sequence[Token]) -> float:
        """An answer stands or falls with its opening, and a description also with any claim."""
        if not text.strip():
            return 0.0
        if _declines(text):  # It risks only what it goes on to claim.
            others = (each for each in sentences(text) if not _declines(text[slice(*each)]))
            claims = (c for start, end in others for c in self.claims(text[:end], tokens, start))
            return max((claim.risk or 0.0 for claim in claims), default=0.0)
        short = sigmoid(log_odds(self._answer, self.answer_features(text, tokens)))
        every = self._weighed(text, tokens, find_spans(text))
        long = 1 - prod(1 - sigmoid(odds) for _, odds in every)
        describes = sigmoid(self._context.at_end.describes)
        return round(self.factual * (short + describes * max(long - short, 0)), 6)

    def answer_features(self, text: str, tokens: Sequence[Token]) -> Features:
        end = opening_of(text)
        risks = [odds for _, odds in self._weighed(text, tokens, find_spans(text, 0, end))]
        return self._context.of_answer(text[:end], tokens_in(tokens, 0, end), risks)

    def _weighed(
        self, text: str, tokens: Sequence[Token], spans: Iterable[Span]
    ) -> list[tuple[Span, float]]:
        """Each claim, with the log-odds that it is wrong if it is meant as a fact."""
        return [
            (span, log_odds(self._claim, self._context.of_claim(text, span, own)))
            for span in spans
            if not self._context.repeats_question(text[span.start : span.end])
            for own in [tokens_in(tokens, span.start, span.end)]
        ]
