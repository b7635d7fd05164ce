"""The numbers from which a claim or an answer is judged. Fitting and serving share this code."""

from collections.abc import Sequence
from functools import cached_property
from math import log1p
from statistics import fmean
from typing import NamedTuple

from knowsteer.scoring.sources import Sources, Words, content, words_of
from knowsteer.scoring.spans import Span

Features = dict[str, float]

_OF_PROMPT = {
    *("question", "describes", "answerable", "overlap", "nearest_overlap"),
    *("missing", "missing_number", "negation"),
}
_OF_TEXT = {
    *("surprise", "top_surprise", "entropy", "mean_entropy", "first_entropy"),
    *("in_documents", "all_in_documents", "beside_question"),
}
_OF_CLAIM = {*_OF_PROMPT, *_OF_TEXT, "emitted", "mean_emitted", "ahead", "claim_reply", "number"}
_OF_ANSWER = {
    *_OF_PROMPT,
    *(f"answer_{name}" for name in _OF_TEXT),
    *("reply", "last_reply", "no_claim", "first_claim", "safest_claim", "riskiest_claim"),
}


class Evidence(NamedTuple):
    """The probes' log-odds at one position, in the order of `ClaimProbes`, and the entropy."""

    # These five are read at the prompt's last token.
    documents: float  # The prompt has documents.
    answerable: float  # They hold the answer.
    asks: float  # It asks for a fact.
    describes: float  # It asks for many facts, as a biography has.
    question: float  # The answer will be wrong.
    # These three are read in the answer.
    ahead: float  # The next token is in a wrong claim.
    emitted: float  # This token is.
    reply: float  # This token is in a wrong answer.
    entropy: float


# By head of a profile: the features that it may weigh.
FEATURES = {
    "answerable": _OF_PROMPT,
    "factual": set(Evidence._fields),
    **dict.fromkeys(("claim", "claim_grounded"), _OF_CLAIM),
    **dict.fromkeys(("answer", "answer_grounded"), _OF_ANSWER),
}


class Token(NamedTuple):
    """One token of an answer."""

    start: int  # In characters of the answer.
    end: int
    surprise: float  # Minus its log-probability, before any temperature or penalty.
    before: Evidence | None  # At the position that predicted it.
    own: Evidence | None  # A last token that was never fed back has none.


class Context:
    """One prompt, as its answers' features need it."""

    def __init__(self, sources: Sources, at_end: Evidence) -> None:
        self._sources, self.at_end = sources, at_end
        self._asked = content(sources.question)
        self._given: Words = frozenset().union(*sources.statements)
        # Whether the answer should come from the prompt, and whether it might.
        self.grounded = bool(sources.statements) and at_end.documents > 0
        self.has_context = self.grounded or sources.has_turns

    def repeats_question(self, text: str) -> bool:
        words = content(words_of(text)) or words_of(text)
        if self._sources.offers_choice:
            return False
        # With no documents, the message's other sentences are only more of the question.
        return words <= (self._sources.question | (frozenset() if self.grounded else self._given))

    @cached_property
    def of_prompt(self) -> Features:
        features = {name: getattr(self.at_end, name) for name in ("question", "describes")}
        if not self.has_context:
            return features
        return features | {
            "answerable": self.at_end.answerable,
            "overlap": _share(self._asked, self._given),
            "nearest_overlap": _share(self._asked, self._sources.nearest()),
            "missing": min(len(self._asked - self._given), 3),
            "missing_number": any(word[0].isdigit() for word in self._asked - self._given),
            "negation": self._sources.negates_alone(),
        }

    def of_claim(self, text: str, span: Span, tokens: Sequence[Token]) -> Features:
        """`tokens` are the span's own."""
        ahead = [token.before.ahead for token in tokens if token.before] or [0.0]
        emitted = [token.own.emitted for token in tokens if token.own] or ahead
        reply = [token.own.reply for token in tokens if token.own] or [self.at_end.question]
        return {
            **self.of_prompt,
            **_doubt(tokens),
            **self._support(text[span.start : span.end]),
            "emitted": max(emitted),
            "mean_emitted": fmean(emitted),
            "ahead": fmean(ahead),
            "claim_reply": fmean(reply),
            "number": span.kind in ("number", "date"),
        }

    def of_answer(self, text: str, tokens: Sequence[Token], risks: Sequence[float]) -> Features:
        """`text` is the answer's opening, and `risks` are the log-odds of its claims."""
        reply = [token.own.reply for token in tokens if token.own] or [self.at_end.question]
        return {
            **self.of_prompt,
            **{f"answer_{name}": x for name, x in (_doubt(tokens) | self._support(text)).items()},
            "reply": fmean(reply),
            "last_reply": reply[-1],
            "no_claim": not risks,
            "first_claim": risks[0] if risks else 0.0,
            "safest_claim": min(risks, default=0.0),
            "riskiest_claim": max(risks, default=0.0),
        }

    def departs(self, text: str) -> bool:
        """Whether there are documents, and they have no word of it."""
        return self.grounded and self._given.isdisjoint(words_of(text) - self._asked)

    def _support(self, text: str) -> Features:
        """How much of it the documents have, and have beside the question's own words."""
        if not self.grounded:
            return {}
        words = content(words_of(text)) - self._asked
        beside = (_share(self._asked, each) for each in self._near if words and words <= each)
        return {
            "in_documents": _share(words, self._given),
            "all_in_documents": words <= self._given,
            "beside_question": max(beside, default=0.0),
        }

    @cached_property
    def _near(self) -> list[Words]:
        """A few statements only, so that a claim costs the same however long the documents are."""
        return sorted(self._sources.statements, key=lambda each: -len(each & self._asked))[:16]


def _share(words: Words, among: Words) -> float:
    return len(words & among) / len(words) if words else 1.0


def _doubt(tokens: Sequence[Token]) -> Features:
    entropies = [token.before.entropy for token in tokens if token.before] or [0.0]
    surprises = [token.surprise for token in tokens] or [0.0]
    return {
        "surprise": log1p(sum(surprises)),
        "top_surprise": log1p(max(surprises)),
        "entropy": max(entropies),
        "mean_entropy": fmean(entropies),
        "first_entropy": entropies[0],
    }
