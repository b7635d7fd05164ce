"""Judging an answer: the risk of each of its claims, and of the whole."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import islice
from math import prod, tanh
from typing import NamedTuple

from knowsteer.artifacts.profile import Claims, Head
from knowsteer.scoring.features import Context, Evidence, Features, Token
from knowsteer.scoring.sources import Sources
from knowsteer.scoring.spans import Span, find_spans, sentences
from knowsteer_common.refusal import classify

__all__ = ["Claim", "Evidence", "Judge", "Token"]
_LONGEST_OPENING = 600  # Characters.
# A summary asks for no fact, but what it adds to its source may be one, or only a heading or a sum.
_MEANT_AS_FACT = 0.5
_COURTESY = re.compile(
    r"^\W*(?:hmm+|ah|oh|well|sure(?: thing)?|certainly|of course|okay|hello(?: there)?)\W*$"
    r"|\b(?:thanks?|sorry|apolog\w+|let(?:'s| me)|(?:good|great|interesting|your) question)\b"
    r"|\b(?:i|happy|glad)\b.*\b(?:help|assist)\b"
)


class Claim(NamedTuple):
    text: str
    start: int
    end: int
    risk: float


def log_odds(head: Head, features: Features) -> float:
    """A feature that this prompt lacks counts as 0."""
    return head.bias + sum(x * features.get(name, 0.0) for name, x in head.weights.items())


def sigmoid(x: float) -> float:
    return 0.5 + 0.5 * tanh(x / 2)


def tokens_in(tokens: Sequence[Token], start: int, end: int) -> Sequence[Token]:
    """Those with any of these characters, and those before them that hold part of the first."""
    first = bisect_right(tokens, start, key=lambda token: max(token.end, token.start + 1))
    return tokens[first : bisect_left(tokens, end, key=lambda token: token.start)]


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


class Judge:
    """For the answers to one prompt. It keeps nothing of them."""

    def __init__(self, fitted: Claims, sources: Sources, at_end: Evidence) -> None:
        self.context = context = Context(sources, at_end)
        self._claim = fitted.claim_grounded if context.grounded else fitted.claim
        self._answer = fitted.answer_grounded if context.grounded else fitted.answer
        # A story's names are not wrong.
        self._factual = sigmoid(log_odds(fitted.factual, at_end._asdict()))
        self.answerable: float | None = None
        if context.has_context:
            self.answerable = round(sigmoid(log_odds(fitted.answerable, context.of_prompt)), 6)

    def claims(
        self, text: str, tokens: Sequence[Token], start: int = 0, end: int | None = None
    ) -> list[Claim]:
        """Those that begin in this range of the answer."""
        found = []
        for span, odds in self._weighed(text, tokens, start, end):
            said = text[span.start : span.end]
            factual = max(self._factual, _MEANT_AS_FACT * self.context.departs(said))
            found.append(Claim(said, span.start, span.end, round(factual * sigmoid(odds), 6)))
        return found

    def answer_risk(self, text: str, tokens: Sequence[Token]) -> float:
        """An answer stands or falls with its opening, and a description also with any claim."""
        if not text.strip():
            return 0.0
        if _declines(text):  # It risks only what it goes on to claim.
            others = (each for each in sentences(text) if not _declines(text[slice(*each)]))
            risks = (claim.risk for each in others for claim in self.claims(text, tokens, *each))
            return max(risks, default=0.0)
        short = sigmoid(log_odds(self._answer, self.answer_features(text, tokens)))
        long = 1 - prod(1 - sigmoid(odds) for _, odds in self._weighed(text, tokens))
        describes = sigmoid(self.context.at_end.describes)
        return round(self._factual * (short + describes * max(long - short, 0)), 6)

    def sentence(
        self, text: str, tokens: Sequence[Token], start: int, end: int
    ) -> tuple[float, Claim | None]:
        """Its risk, with the claim that has it. An opening with no claim is judged as an answer."""
        if claims := self.claims(text, tokens, start, end):
            riskiest = max(claims, key=lambda claim: claim.risk)
            return riskiest.risk, riskiest
        opens = end <= _LONGEST_OPENING and opening_of(text[:end]) == end
        if opens and not leads_in(text[start:end]):
            return self.answer_risk(text[:end], tokens_in(tokens, 0, end)), None
        return 0.0, None

    def answer_features(self, text: str, tokens: Sequence[Token]) -> Features:
        end = opening_of(text)
        risks = [odds for _, odds in self._weighed(text, tokens, 0, end)]
        return self.context.of_answer(text[:end], tokens_in(tokens, 0, end), risks)

    def _weighed(
        self, text: str, tokens: Sequence[Token], start: int = 0, end: int | None = None
    ) -> list[tuple[Span, float]]:
        """Each claim, with the log-odds that it is wrong if it is meant as a fact."""
        return [
            (span, log_odds(self._claim, self.context.of_claim(text, span, own)))
            for span in find_spans(text, start, end)
            if not self.context.repeats_question(text[span.start : span.end])
            for own in [tokens_in(tokens, span.start, span.end)]
        ]
