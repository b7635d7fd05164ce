"""The numbers from which a claim or an answer is judged. Fitting and serving share this code."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from math import log1p
from statistics import fmean
from typing import NamedTuple

from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.spans import Span
from knowsteer.scoring.support import OF_A_CLAIM, OF_A_SENTENCE, Features
from knowsteer.scoring.vocabulary import NEGATIONS
from knowsteer.scoring.words import Words, content, words_of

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


class Probed(NamedTuple):
    """The probes' log-odds at one position, and the entropy. A probe that is lacking gives 0."""

    # These five are read at the prompt's last token.
    documents: float  # The prompt has documents.
    answerable: float  # They hold the answer.
    asks: float  # It asks for a fact.
    describes: float  # It asks for many facts, as a biography has.
    question: float  # The answer will be wrong.
    # These five are read in the answer.
    ahead: float  # The next token is in a wrong claim.
    emitted: float  # This token is.
    reply: float  # This token is in a wrong answer.
    unsupported: float  # This token is in a sentence that the documents do not support.
    changed: float  # They do not support this very token.
    entropy: float


_A_PAGE = 200  # Different words. Longer evidence is no likelier to be a document.
_OF_TOKENS = {"unsupported", "changed"}
# By head of a profile: the features that it may weigh.
FEATURES = {
    "claims": {
        "answerable": _OF_PROMPT,
        "factual": set(Probed._fields),
        **dict.fromkeys(("claim", "claim_grounded"), _OF_CLAIM),
        **dict.fromkeys(("answer", "answer_grounded"), _OF_ANSWER),
    },
    "sentences": {
        "grounded": {"documents", "words", "overlap", "has_values"},
        "sentence": OF_A_SENTENCE | _OF_TOKENS,
        "claim": {*OF_A_CLAIM, *_OF_TOKENS, "sentence"},
    },
}


class Token(NamedTuple):
    """One token of an answer."""

    start: int  # In characters of the answer.
    end: int
    surprise: float  # Minus its log-probability, before any temperature or penalty.
    before: Probed | None  # At the position that predicted it.
    own: Probed | None  # A last token that was never fed back has none.


def tokens_in(tokens: Sequence[Token], start: int, end: int) -> Sequence[Token]:
    """Those with any of these characters, and those before them that hold part of the first."""
    first = bisect_right(tokens, start, key=lambda token: max(token.end, token.start + 1))
    return tokens[first : bisect_left(tokens, end, key=lambda token: token.start)]


def of_tokens(tokens: Sequence[Token]) -> Features:
    """What the probes on documents read in a sentence or a claim."""
    read = [each.own for each in tokens if each.own] or [t.before for t in tokens if t.before]
    if not read:
        return {}
    return {
        "unsupported": fmean(each.unsupported for each in read),
        "changed": max(each.changed for each in read),
    }


def of_evidence(evidence: Evidence, odds: float) -> Features:
    """What shows whether a prompt has documents. `odds` are those of the probe on its end."""
    asked, given = content(evidence.question), content(evidence.words)
    return {
        "documents": odds,
        "words": log1p(min(len(given), _A_PAGE)),
        "overlap": len(asked & given) / max(len(asked), 1),
        "has_values": bool(evidence.values),
    }


class Context:
    """One prompt, as its answers' features need it."""

    def __init__(self, evidence: Evidence, at_end: Probed, grounded: bool) -> None:
        self.evidence, self.at_end = evidence, at_end
        self._asked = content(evidence.question)
        # Whether the answer should come from the prompt, and whether it might.
        self.grounded, self.has_context = grounded, grounded or evidence.has_turns

    def repeats_question(self, text: str) -> bool:
        evidence, words = self.evidence, content(words_of(text)) or words_of(text)
        if " or " in evidence.asked:  # "A or B?" holds its own answer.
            return False
        # With no documents, what else the user said is only more of the question.
        return words <= (evidence.question | (frozenset() if self.grounded else evidence.words))

    @cached_property
    def of_prompt(self) -> Features:
        features = {name: getattr(self.at_end, name) for name in ("question", "describes")}
        if not self.has_context:
            return features
        given, nearest = self.evidence.words, [*self._near, Words()][0]
        negated = self.evidence.question.isdisjoint(NEGATIONS), nearest.isdisjoint(NEGATIONS)
        return features | {
            "answerable": self.at_end.answerable,
            "overlap": _share(self._asked, given),
            "nearest_overlap": _share(self._asked, nearest),
            "missing": min(len(self._asked - given), 3),
            "missing_number": any(word[0].isdigit() for word in self._asked - given),
            "negation": negated[0] != negated[1],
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

    def _support(self, text: str) -> Features:
        """How much of it the documents have, and have beside the question's own words."""
        if not self.grounded:
            return {}
        words = content(words_of(text)) - self._asked
        beside = (_share(self._asked, each) for each in self._near if words and words <= each)
        return {
            "in_documents": _share(words, self.evidence.words),
            "all_in_documents": words <= self.evidence.words,
            "beside_question": max(beside, default=0.0),
        }

    @cached_property
    def _near(self) -> list[Words]:
        """A few statements only, so that a claim costs the same however long the documents are."""
        statements = (each.words for each in self.evidence.passages)
        return sorted(statements, key=lambda each: -len(each & self._asked))[:16]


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
