"""Judging an answer a sentence at a time, against the documents or against the model's memory."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from knowsteer.artifacts.profile import Manifest, Sentences
from knowsteer.scoring.claims import Claim, Doubts, leads_in, log_odds, opening_of, sigmoid
from knowsteer.scoring.evidence import Evidence, Passage
from knowsteer.scoring.features import Context, Probed, Token, of_evidence, of_tokens, tokens_in
from knowsteer.scoring.spans import Span, find_spans, in_arguments
from knowsteer.scoring.support import Features, Support
from knowsteer.scoring.words import Words, holds_whole, words_of
from knowsteer_common.sentences import trimmed

Basis = Literal["documents", "memory", "none"]


class Sentence(NamedTuple):
    start: int
    end: int
    risk: float | None = None  # None if it could not be read.
    basis: Basis | None = None
    sources: Sequence[Passage] = ()
    claims: Sequence[Claim] = ()

    def riskiest_claim(self) -> Claim | None:
        return max(self.claims, key=lambda claim: claim.risk or 0.0, default=None)

    def shown(self, offset: int) -> dict[str, Any]:
        place = {"start": max(self.start + offset, 0), "end": self.end + offset}
        sources = [passage.source() for passage in self.sources]
        return place | {"risk": self.risk, "basis": self.basis, "sources": sources}


def is_grounded(fitted: Sentences | None, evidence: Evidence, at_end: Probed) -> bool:
    if evidence.grounded is not None or not evidence.passages:
        return bool(evidence.grounded)
    odds = at_end.documents
    return (log_odds(fitted.grounded, of_evidence(evidence, odds)) if fitted else odds) > 0


def sentence_features(support: Support, tokens: Sequence[Token], start: int) -> Features:
    """The probes would take "24 months" for a change of "2 years", so they skip such tokens."""
    skipped = support.restated()
    read = [each for each in tokens if not any(each.end - 1 - start in x for x in skipped)]
    return support.features | of_tokens(read or tokens)


def claim_features(support: Support, span: Span, tokens: Sequence[Token], odds: float) -> Features:
    """`odds` are those of its sentence."""
    return support.of_claim(span) | of_tokens(tokens) | {"sentence": odds}


def _with_sources(sentence: Sentence, support: Support, threshold: float | None) -> Sentence:
    supported = (sentence.risk or 0.0) <= max(threshold or 0.0, 0.5)
    return sentence._replace(sources=support.sources() if supported else ())


class AgainstDocuments(NamedTuple):
    fitted: Sentences
    context: Context
    threshold: float | None

    def sentence(self, text: str, tokens: Sequence[Token], start: int) -> Sentence:
        """That which runs from `start` to the text's end."""
        support = Support(self.context.evidence, text[start:], text[:start])
        if support.is_empty:
            return Sentence(start, len(text), 0.0, "documents")
        own = tokens_in(tokens, start, len(text))
        odds, claims = log_odds(self.fitted.sentence, sentence_features(support, own, start)), []
        risk = round(sigmoid(odds), 6)
        for span in find_spans(text, start):
            if not self.context.repeats_question(said := text[span.start : span.end]):
                read = claim_features(support, span.moved(-start), tokens_in(own, *span[:2]), odds)
                chance = round(sigmoid(log_odds(self.fitted.claim, read)), 6)
                claims.append(Claim(said, span.start, span.end, min(chance, risk)))
        judged = Sentence(start, len(text), risk, "documents", (), claims)
        return _with_sources(judged, support, self.threshold)


class Judge:
    """For the answers to one prompt. It keeps nothing of them.

    `earlier` has the risk of each claim that the model made in an earlier turn, by its words.
    """

    def __init__(
        self,
        manifest: Manifest,
        evidence: Evidence,
        at_end: Probed,
        earlier: Mapping[Words, float] | None = None,
    ) -> None:
        assert manifest.claims
        self._earlier = {} if earlier is None else earlier
        self.context = context = Context(
            evidence, at_end, is_grounded(manifest.sentences, evidence, at_end)
        )
        self.doubts = Doubts(manifest.claims, context)
        self.basis: Basis = "documents" if context.grounded else "memory"
        if not context.grounded and self.doubts.factual < 0.5:
            self.basis = "none"
        fitted = manifest.sentences if context.grounded else None
        self.threshold = manifest.thresholds.get("documents" if fitted else "claims")
        self._documents = fitted and AgainstDocuments(fitted, context, self.threshold)
        self.answerable: float | None = None
        if context.has_context:
            odds = log_odds(manifest.claims.answerable, context.of_prompt)
            self.answerable = round(sigmoid(odds), 6)

    def sentence(self, text: str, tokens: Sequence[Token], start: int, end: int) -> Sentence:
        """Nothing after `end` plays a part."""
        text, (start, end) = text[:end], trimmed(text, start, end)
        if self._documents:
            return self._documents.sentence(text, tokens, start)
        judged = self._by_claims(text, tokens, start)
        if not self.context.grounded:
            return judged
        support = Support(self.context.evidence, text[start:], text[:start])
        return _with_sources(judged, support, self.threshold)

    def _by_claims(self, text: str, tokens: Sequence[Token], start: int) -> Sentence:
        """With no claim, a sentence is as doubtful as the opening that it goes on from."""
        judged = Sentence(start, len(text), 0.0, self.basis)
        if claims := [*map(self._recalled, self.doubts.claims(text, tokens, start))]:
            return judged._replace(risk=max(claim.risk or 0.0 for claim in claims), claims=claims)
        if leads_in(text[start:]):
            return judged if self.context.grounded else judged._replace(basis="none")
        if (opening := opening_of(text)) > start:
            return judged._replace(risk=self.doubts.of_answer(text, tokens))
        return judged._replace(risk=self._opening_risk(text[:opening], tokens))

    def _opening_risk(self, opening: str, tokens: Sequence[Token]) -> float:
        risks = [claim.risk or 0.0 for claim in self.doubts.claims(opening, tokens)]
        return max(risks) if risks else self.doubts.of_answer(opening, tokens)

    def _recalled(self, claim: Claim) -> Claim:
        """A model does not doubt what it copies from itself, so the first doubt stands."""
        words = words_of(claim.text)
        risks = (risk for said, risk in self._earlier.items() if said <= words or words <= said)
        return claim._replace(risk=max([claim.risk or 0.0, *risks]))

    def answer_risk(self, text: str, tokens: Sequence[Token], judged: Sequence[Sentence]) -> float:
        """Under documents, that of its riskiest sentence."""
        if self.context.grounded:
            return max((each.risk or 0.0 for each in judged), default=0.0)
        own = self.doubts.claims(text, tokens) if self._earlier else []
        copied = [again.risk or 0.0 for each in own if (again := self._recalled(each)) != each]
        return max([self.doubts.of_answer(text, tokens), *copied])

    def in_arguments(self, text: str) -> list[Claim]:
        """A tool call's values must come from the conversation, which the exact checks settle."""
        evidence, claims = self.context.evidence, []
        support = Support(evidence, text, spans=(spans := list(in_arguments(text))))
        for span in spans:
            if not holds_whole(evidence.choices, said := text[span.start : span.end]):
                claims.append(Claim(said, span.start, span.end, float(support.lacks(span))))
        return claims
