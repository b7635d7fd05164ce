"""The probes and the heads that judge a sentence against documents."""

import random
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from knowsteer.artifacts.profile import Head
from knowsteer.calibrate.probes import TEST, Examples, Folded, Rows, fit_head, fit_probe
from knowsteer.calibrate.stages.sentences.reading import ReadAnswer
from knowsteer.scoring.claims import log_odds
from knowsteer.scoring.features import tokens_in
from knowsteer.scoring.sentences import claim_features, sentence_features
from knowsteer.scoring.spans import find_spans
from knowsteer.scoring.support import Support

# A mean over some tokens [layers, d_model], its label, and its fold.
Lesson = tuple[Tensor, bool, int]
_OF_A_SPAN, _OF_THE_REST = 4, 0.03  # The tokens that teach `changed`: a count, and a share.


def probe_of(name: str, lessons: Sequence[Lesson], layers: Sequence[int]) -> Folded:
    seen = [lesson for lesson in lessons if lesson[2] != TEST]
    streams = torch.stack([stream for stream, *_ in seen]).numpy()
    labels, folds = np.array([lesson[1:] for lesson in seen]).T
    examples = Examples(lambda layer: streams[:, layers.index(layer)], labels.astype(float), folds)
    return fit_probe(f"the probe {name}", examples, layers)


def probes(answers: Sequence[ReadAnswer], layers: Sequence[int]) -> dict[str, Folded]:
    teachers = {"unsupported": _on_sentences, "changed": _on_tokens}
    return {
        name: probe_of(name, [lesson for each in answers for lesson in teacher(each)], layers)
        for name, teacher in teachers.items()
    }


def _on_sentences(answer: ReadAnswer) -> Iterator[Lesson]:
    """A linear probe's mean over a sentence's tokens is its reading of their mean."""
    for bounds in answer.sentences:
        rows = answer.rows(*bounds)
        mean = answer.stream[rows.start : rows.stop].mean(0)
        yield mean, answer.given.is_marked(*bounds), answer.fold


def _on_tokens(answer: ReadAnswer) -> Iterator[Lesson]:
    """A changed word shows at its last token or just after, and its twin shows what is usual."""
    given, rng = answer.given, random.Random(answer.given.text)
    spans = [(span, True) for span in given.unsupported]
    spans += [(given.twin, False)] if given.twin and given.twin[0] < given.twin[1] else []
    for span, label in spans:
        rows = answer.rows(*span)
        for row in {*rows[-1:], *rng.sample(rows[1:], min(len(rows[1:]), _OF_A_SPAN - 1))}:
            yield answer.stream[row], label, answer.fold
    for bounds in (each for each in answer.sentences if not given.is_marked(*each)):
        rows = answer.rows(*bounds)
        share = _OF_THE_REST * (4 if given.kind else 1)
        yield from (
            (answer.stream[row], False, answer.fold) for row in rows if rng.random() < share
        )


def heads(answers: Sequence[ReadAnswer], fitted: Mapping[str, Folded]) -> tuple[Head, Head]:
    """That of a sentence, and that of a claim in it."""
    sentences, judged = Rows(), []
    for answer in answers:
        text, tokens = answer.given.text, answer.probed(fitted)[1]
        for start, end in answer.sentences:
            support = Support(answer.evidence, text[start:end], text[:start])
            if not support.is_empty:
                features = sentence_features(support, tokens_in(tokens, start, end), start)
                sentences.append((features, answer.given.is_marked(start, end)))
                judged.append((answer.given, tokens, support, start, end))
    of_sentence, claims = fit_head("sentences", sentences), Rows()
    for (features, _), (given, tokens, support, start, end) in zip(sentences, judged, strict=True):
        odds = log_odds(of_sentence, features)
        for span in find_spans(given.text[:end], start):
            own = claim_features(support, span.moved(-start), tokens_in(tokens, *span[:2]), odds)
            claims.append((own, given.is_marked(span.start, span.end)))
    return of_sentence, fit_head("sentences", claims)
