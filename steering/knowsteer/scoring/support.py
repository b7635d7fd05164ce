"""Holding a sentence against the evidence: the passages that it rests on, and what they lack.

These exact checks see the one changed word that a probe on the whole sentence barely notices.
"""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from math import log1p

from knowsteer.scoring.evidence import Evidence, Passage
from knowsteer.scoring.spans import Span, find_spans, opens_sentence, without_citations
from knowsteer.scoring.words import (
    OF_VALUES,
    Value,
    Words,
    clauses,
    content,
    declines,
    holds_whole,
    language_of,
    polarities,
    stems,
    unescaped,
    values_in,
    words_of,
)

Features = dict[str, float]
OF_A_CLAIM = {
    *("new_value", "asked_value", "new_name", "new_opener"),
    *("misplaced", "rival", "held", "restated", "translated"),
}
OF_A_SENTENCE = {
    *OF_A_CLAIM,
    *("new_words", "new_share", "one_new_word", "covered", "copied", "flipped", "denied"),
    *("foreign", "declines", "leads_in", "asks_back"),
}
_OF_VALUES = words_of(OF_VALUES)
_OF_THE_EVIDENCE = words_of("document passage context text article faq source policy")
_MOST_SOURCES = 3
_OF_QUESTION, _OF_HEADING = 0.4, 0.5  # What a word counts for there, against 1 in the sentence.
_LEAST_COVERED = 0.15


@lru_cache(1024)
def _valued(text: str, language: str) -> list[tuple[Words, list[Value]]]:
    """The words and the values of each clause that has any."""
    found = ((each, values_in(each, language, given=True)) for each in clauses(unescaped(text)))
    return [(words_of(clause), values) for clause, values in found if values]


class Support:
    """Of one sentence. `begun` is the answer before it, and `spans` stand in for its own."""

    def __init__(
        self, evidence: Evidence, sentence: str, begun: str = "", spans: list[Span] | None = None
    ) -> None:
        # An answer that is only "[44]" cites nothing, and nor do a call's arguments.
        cites = spans is None and (begun.strip() or re.search(r"[^\W\d]", sentence))
        text = without_citations(sentence) if cites else sentence
        self._evidence, self._text = evidence, text
        self._spans = [*find_spans(text)] if spans is None else spans
        self._words = frozenset(word for word in content(words_of(text)) if not word[0].isdigit())
        self._new = self._words - evidence.words - evidence.question - _OF_VALUES - _OF_THE_EVIDENCE
        self._language = evidence.language
        if 2 * len(self._new) >= len(self._words):
            self._language = language_of(
                f"{begun[-200:]} {text}", evidence.language, evidence.asked
            )
        self._foreign = self._language != evidence.language
        self._values = values_in(text, self._language)
        self._wanted = Words().union(*(value.wanted for value in self._values))
        # A unit is checked with its value, so the evidence need not have that very word.
        self._keys = self._words - (_OF_VALUES - evidence.words) | self._wanted & evidence.values
        self._asked = content(evidence.question) - self._keys
        self._near = evidence.holding(self._keys) + evidence.holding(self._asked, 16)

    @property
    def is_empty(self) -> bool:
        """Whether it is only markup or a citation."""
        return not any(map(str.isalnum, self._text))

    def _weight(self, keys: Words) -> float:
        return sum(map(self._evidence.weight, sorted(keys)))

    def _fit(self, passage: Passage, keys: Words) -> float:
        own, above = passage.words | passage.values, passage.heading - passage.words
        said = self._weight(keys & own) + _OF_HEADING * self._weight(keys & above)
        asked = self._weight(self._asked & (own | above))
        # Of two that share as much, the shorter is meant. A heading or a question states nothing.
        states = not passage.text.endswith("?") and not passage.text.startswith("#")
        return float((said + _OF_QUESTION * asked) * (0.5 + states / 2) / (len(own) + 20) ** 0.5)

    @cached_property
    def _matched(self) -> list[Passage]:
        """The best passage, and then those that have what it lacks."""
        found, rest = list[Passage](), self._keys
        while self._near and len(found) < _MOST_SOURCES:
            best = max(self._near, key=lambda each: self._fit(each, rest))
            adds = rest & (best.words | best.values)
            if found and len(adds) < 2 and adds <= self._words:
                break
            found.append(best)
            rest -= adds
        return found

    def _share(self, passages: Sequence[Passage]) -> float:
        held = Words().union(*(each.words | each.values | each.heading for each in passages))
        return self._weight(self._keys & held) / self._weight(self._keys) if self._keys else 0.0

    def sources(self) -> list[Passage]:
        """A greeting has none, and nor has a sentence which says that the evidence is silent."""
        bare = bool(words_of(self._text) & {"yes", "no"}) and not self._keys
        rests = bare or self._share(self._matched) >= (0.01 if self._foreign else _LEAST_COVERED)
        return self._matched if rests and not self._declines and not self._asks_back else []

    @cached_property
    def _declines(self) -> bool:
        return declines(self._text)

    @property
    def _asks_back(self) -> bool:
        return self._text.rstrip().endswith("?")

    @cached_property
    def features(self) -> Features:
        names = (span for span in self._spans if span.kind in ("name", "code"))
        checks = [*map(self.of_claim, names)]
        checks.append(self._of_values(self._values))
        found = {name: max(each.get(name, 0.0) for each in checks) for name in OF_A_CLAIM}
        found |= {
            "held": found["held"] and not (found["new_value"] or found["new_name"]),
            "foreign": self._foreign,
            "declines": self._declines,
            "leads_in": self._text.rstrip(" *").endswith(":"),
            "asks_back": self._asks_back,
        }
        return found if self._foreign else found | self._of_words()

    def _of_words(self) -> Features:
        nearest, new = self._share(self._matched[:1]), len(self._new)
        best = self._matched[0].text if self._matched else ""
        pairs = set(pairwise(stems(self._text)))
        given = {pair for each in self._matched for pair in pairwise(stems(each.text))}
        copied = len(pairs & given) / max(len(pairs), 1)
        # The words that both have, and that only one of them has in a clause with a "not".
        (said, denied), (given_yes, given_no) = polarities(self._text), polarities(best)
        turned = (said & given_no | denied & given_yes) & self._keys
        around = [polarities(each.text) for each in self._near]
        only_denied = said & Words().union(*(no for _, no in around))
        only_denied -= Words().union(*(yes for yes, _ in around))
        flipped = self._weight(turned) / self._weight(self._keys) if turned else 0.0
        return {
            "new_words": log1p(new),
            "new_share": new / max(len(self._words), 1),
            "one_new_word": nearest * (0 < new < 3),
            "covered": self._share(self._matched),
            "copied": copied,
            "denied": log1p(len(only_denied)) * (not self._declines),
            "flipped": flipped * (not self._declines),
        }

    def of_claim(self, span: Span) -> Features:
        """`span` lies in the sentence."""
        evidence, said = self._evidence, self._text[span.start : span.end]
        if span.kind == "code" or (span.kind == "name" and re.fullmatch(r"\S*\d\S*", said)):
            return {"new_name": not holds_whole(evidence.folded, said.removesuffix("()"))}
        if span.kind != "name":  # Its unit may follow it.
            rest = self._text[span.end : span.end + 24] if span.kind == "number" else ""
            return self._of_values(values_in(said + re.split(r"\d", rest)[0], self._language))
        # Another language has its own names for months and days, and German capitalises any noun.
        if self._foreign and (" " not in said or self._language == "de"):
            return {}
        words = content(words_of(said))
        new = words - evidence.words - evidence.question
        # "Christina" and "Christopher" have one stem.
        long = (word.casefold() for word in re.findall(r"[A-Za-z]{8,}", said))
        new |= words_of(" ".join(word for word in long if word[:-2] not in evidence.folded))
        new -= _OF_VALUES | _OF_THE_EVIDENCE if said.isupper() else set()
        quoted = self._text[: span.start].endswith('"')
        if " " not in said and not quoted and opens_sentence(self._text, span.start):
            return {"new_opener": bool(new)}
        return {
            "new_name": len(new) / max(len(words), 1),
            "misplaced": self._misplaced(words - new),
            "held": bool(self._matched) and words <= self._matched[0].words,
        }

    def restated(self) -> list[range]:
        """Where a value stands that the evidence has in another form, with its unit."""
        numbers = (span for span in self._spans if span.kind == "number")
        return [
            range(span.start, span.end + (len(unit[0]) if unit else 0))
            for span in (numbers if self.features["restated"] else ())
            if self.of_claim(span)["restated"]
            for unit in [re.match(r"[ -]\w+", self._text[span.end :])]
        ]

    def lacks(self, span: Span) -> bool:
        """Whether neither the evidence nor a question has it."""
        if span.kind in ("number", "date"):
            given = self._evidence.values | self._evidence.asked_values
            values = values_in(self._text[span.start : span.end])
            return any(each.wanted.isdisjoint(given) for each in values)
        found = self.of_claim(span)
        return bool(found.get("new_name") or found.get("new_opener"))

    def _of_values(self, values: Sequence[Value]) -> Features:
        evidence = self._evidence
        asked, held = evidence.asked_values, Words().union(*(p.values for p in self._matched))
        absent = [each.wanted for each in values if each.wanted.isdisjoint(evidence.values)]
        return {
            "new_value": any(each.isdisjoint(asked) for each in absent),
            "asked_value": any(each & asked for each in absent),
            "misplaced": max((self._misplaced(each.wanted) for each in values), default=0.0),
            "rival": max(map(self._rival, values), default=0.0),
            "held": (is_held := bool(values) and all(each.wanted & held for each in values)),
            "restated": is_held and any(each.number not in held for each in values),
            "translated": is_held and self._foreign,
        }

    def _rival(self, value: Value) -> float:
        """How much better the sentence fits a clause that has another value of this kind."""
        best = {True: 0.0, False: 0.0}
        for fit, values in self._clauses:
            alike = [each.offered for each in values if each.kind == value.kind or each.bare]
            holds = any(each & value.wanted for each in alike)
            if holds or (alike and not any(each & self._wanted for each in alike)):
                best[holds] = max(best[holds], fit)
        return max(1 - best[True] / best[False], 0.0) if best[True] and best[False] else 0.0

    @cached_property
    def _clauses(self) -> list[tuple[float, list[Value]]]:
        """Those that have values, with how well the sentence's other words fit each."""
        keys = self._keys - self._wanted
        return [
            (self._fit(passage, keys) + self._fit(passage._replace(words=words), keys), values)
            for passage in self._near
            if passage.values
            for words, values in _valued(passage.text, self._evidence.language)
        ]

    def _misplaced(self, keys: Words) -> float:
        """How much better the rest of the sentence fits a passage that lacks these."""
        holders = [p for p in self._near if keys & p.words or keys & p.values or keys & p.heading]
        if not holders:
            return 0.0
        rest = self._keys - keys
        own, best = (max(self._fit(p, rest) for p in each) for each in (holders, self._near))
        return 1 - own / best if best else 0.0
