"""How well the server's `Judge` does on given answers of the test split."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from knowsteer.calibrate.answers import PAIRS
from knowsteer.calibrate.stages.sentences.reading import ReadAnswer
from knowsteer.scoring.sentences import Sentence
from knowsteer.scoring.words import content, words_of
from knowsteer_common.statistics import auroc, calibration_error, rounded, share, threshold


class Judged(NamedTuple):
    answer: ReadAnswer
    sentences: Sequence[Sentence]
    grounded: bool  # If not, the server would have judged it by the model's memory.

    @property
    def unsupported(self) -> bool:
        return bool(self.answer.given.unsupported)

    @property
    def risk(self) -> float:
        return max(each.risk or 0.0 for each in self.sentences)

    def new_words(self) -> list[int]:
        """The baseline: for each sentence, the count of its words that the prompt lacks."""
        evidence, text = self.answer.evidence, self.answer.given.text
        said = (content(words_of(text[each.start : each.end])) for each in self.sentences)
        return [len(words - evidence.words - evidence.question) for words in said]


def figures(judged: Sequence[Judged], cut: float) -> dict[str, Any]:
    sources = _grouped(judged, lambda each: each.answer.given.source)
    pairs = sources.pop(PAIRS, [])
    in_places = _grouped(pairs, lambda each: each.answer.given.place)
    of_kinds = _grouped(pairs, lambda each: each.answer.given.kind)
    return {
        "labelled": {name: _of_sentences(own, cut) for name, own in sources.items()},
        "pairs": _of_replies(pairs, cut) | {"first_source_is_right": _first_sources(pairs)},
        "pairs_by_place": {name: _of_replies(own, cut) for name, own in in_places.items()},
        "pairs_by_kind": {name: _of_replies(own, cut) for name, own in of_kinds.items()},
    }


def _grouped(judged: Sequence[Judged], key: Callable[[Judged], str]) -> dict[str, list[Judged]]:
    groups = defaultdict(list)
    for each in judged:
        groups[key(each)].append(each)
    return dict(sorted(groups.items()))


def _of_sentences(judged: Sequence[Judged], cut: float) -> dict[str, Any]:
    rows = [
        (each.answer.given.is_marked(sentence.start, sentence.end), sentence.risk, count)
        for each in judged
        for sentence, count in zip(each.sentences, each.new_words(), strict=True)
    ]
    labels, risks, counts = np.array(rows, float).T
    units = np.array([each.answer.given.unit for each in judged for _ in each.sentences])
    found = _compared(labels > 0, risks, risks > cut, counts, units)
    error = calibration_error(labels > 0, risks, units)
    return found | {"calibration_error": error, "whole_answers": _of_replies(judged, cut)}


def _of_replies(judged: Sequence[Judged], cut: float) -> dict[str, Any]:
    """One that was not taken for an answer from documents counts as an error, whichever it is."""
    rows = [(e.unsupported, e.risk, e.grounded, max(e.new_words())) for e in judged]
    labels, risks, grounded, counts = np.array(rows, float).reshape(-1, 4).T
    units = np.array([each.answer.given.unit for each in judged])
    stopped = np.where(grounded, risks > cut, labels == 0)
    return _compared(labels > 0, risks, stopped, counts, units)


def _compared(
    labels: np.ndarray,
    risks: np.ndarray,
    stopped: np.ndarray,
    counts: np.ndarray,
    units: np.ndarray,
) -> dict[str, Any]:
    """The baseline is cut where it keeps at least as many supported ones."""

    def rates(scores: np.ndarray, fired: np.ndarray) -> dict[str, Any]:
        return {
            "auroc": auroc(labels, scores, units),
            "unsupported_stopped": rounded(share(fired[labels], units[labels])),
            "supported_kept": rounded(share(~fired[~labels], units[~labels])),
        }

    if labels.all():
        return {}
    cut = threshold(counts[~labels], float(stopped[~labels].mean()))
    baseline = rates(counts, counts > (counts[~labels].max() if cut is None else cut))
    return rates(risks, stopped) | {"new_words": baseline}


def _first_sources(pairs: Sequence[Judged]) -> dict[str, Any]:
    """Of the supported replies that pass: whether a sentence's first source is the one meant."""
    sourced = [e for e in pairs if e.answer.given.passage and any(s.sources for s in e.sentences)]
    firsts = ([s.sources[0].text for s in each.sentences if s.sources] for each in sourced)
    meant = (each.answer.given.passage.strip() for each in sourced)
    hits = [any(words in text for text in own) for words, own in zip(meant, firsts, strict=True)]
    return rounded(share(np.array(hits), np.array([each.answer.given.unit for each in sourced])))
