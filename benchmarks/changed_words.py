"""How well a model's activations show a negation or a swapped role, at a small cost.

python -m benchmarks.changed_words MODEL CACHE [--documents 84]

It fits the probes and the head of the `sentences` stage on the bundled pairs of those two kinds
alone, each with only its own paragraph. So it compares models, and says less of a whole profile.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from knowsteer.calibrate.answers import GivenAnswer, bundled_cases
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.probes import TEST
from knowsteer.calibrate.replies import claim_layers
from knowsteer.calibrate.stages.sentences import fitting
from knowsteer.calibrate.stages.sentences.reading import read_answers
from knowsteer.scoring.claims import log_odds
from knowsteer.scoring.features import tokens_in
from knowsteer.scoring.sentences import sentence_features
from knowsteer.scoring.support import Support
from knowsteer_common.spec import Document
from knowsteer_common.statistics import auroc

_KINDS = ("negation", "role")


def pairs(n_documents: int) -> Iterator[GivenAnswer]:
    for cases in bundled_cases(n_documents):
        for case in (each for each in cases if each[0].kind in _KINDS):
            paragraphs = case[0].documents[0].text.split("\n\n")
            own = Document(text=next(each for each in paragraphs if case[0].passage in each))
            yield from (replace(reply, documents=[own]) for reply in case)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("cache", type=Path, help="a folder, from which a stopped run resumes")
    parser.add_argument("--documents", type=int, default=84)
    args = parser.parse_args()
    model = LanguageModel(args.model, args.cache)
    layers = claim_layers(model.shape.n_layers)[:3]
    answers = read_answers(model, "Reading pairs", list(pairs(args.documents)), layers)
    seen = [each for each in answers if each.fold != TEST]
    probes = fitting.probes(seen, layers)
    head, _ = fitting.heads(seen, probes)
    for kind in _KINDS:
        tested, rows = [a for a in answers if a.fold == TEST and a.given.kind == kind], []
        for answer in tested:
            text, tokens = answer.given.text, answer.probed(probes)[1]
            found = [
                sentence_features(Support(answer.evidence, text[a:b]), tokens_in(tokens, a, b), a)
                for a, b in answer.sentences
            ]
            scores = [(log_odds(head, f), f["changed"], f.get("new_words", 0)) for f in found]
            rows.append(np.max(scores, 0))
        labels = np.array([bool(each.given.unsupported) for each in tested])
        units = np.array([each.given.unit for each in tested])
        names = "the risk", "the probe on a word alone", "the count of new words"
        for name, column in zip(names, np.transpose(rows), strict=True):
            print(f"{kind}: AUROC of {name}: {auroc(labels, column, units)}")


if __name__ == "__main__":
    main()
