"""What judges a sentence against documents, and the guard's threshold for that.

Nothing is generated: the model only reads given answers, up to the last layer that is probed.
"""

from collections.abc import Mapping

import numpy as np

from knowsteer.artifacts.profile import SentenceProbes, Sentences
from knowsteer.calibrate.answers import PAIRS, made_pairs
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.config import Effort
from knowsteer.calibrate.probes import TEST, CannotFit, Folded
from knowsteer.calibrate.replies import claim_layers
from knowsteer.calibrate.stages.guard import FALSE_ALARMS
from knowsteer.calibrate.stages.sentences import fitting
from knowsteer.calibrate.stages.sentences.bases import PROMPTS, Bases
from knowsteer.calibrate.stages.sentences.figures import Judged, figures
from knowsteer.calibrate.stages.sentences.reading import ReadAnswer, read_answers
from knowsteer.calibrate.stages.stage import Headline, Pass, Stage, StageResult
from knowsteer.scoring.features import Context
from knowsteer.scoring.sentences import AgainstDocuments, is_grounded
from knowsteer_common.statistics import threshold


def fit(run: Calibration) -> StageResult:
    model, size = run.model, run.effort.grounding_documents
    layers = claim_layers(model.shape.n_layers)[:3]
    answers = read_answers(model, "Reading paired replies", [*made_pairs(size)], layers)
    answers += read_answers(model, "Reading labelled answers", run.data.answers(), layers)
    seen = [answer for answer in answers if answer.fold != TEST]
    bases = Bases(run, seen, layers)
    probes = {"documents": bases.probe, **fitting.probes(seen, layers)}
    factors = {name: probe.factor(f"sentences.{name}") for name, probe in probes.items()}
    sentence, claim = fitting.heads(seen, probes)
    served = SentenceProbes(**{name: probe for name, (probe, _) in factors.items()})
    fitted = Sentences(probes=served, grounded=bases.head, sentence=sentence, claim=claim)

    right = [each for each in seen if each.given.source == PAIRS and not each.given.unsupported]
    risks = np.array([_judged(each, fitted, probes, 0.0).risk for each in right])
    if (cut := threshold(risks, FALSE_ALARMS)) is None:
        raise CannotFit("Cannot fit sentences: too few replies. Raise --grounding-documents.")
    test = [_judged(each, fitted, probes, cut) for each in answers if each.fold == TEST]
    found = {"answers_fitted_on": len(seen), "taken_for_documents": bases.figures()}
    return StageResult(
        sentences=fitted,
        tensors={key: tensor for _, own in factors.values() for key, tensor in own.items()},
        thresholds={"documents": cut},
        figures={"sentences": found | figures(test, cut)},
    )


def _judged(
    answer: ReadAnswer, fitted: Sentences, probes: Mapping[str, Folded], cut: float
) -> Judged:
    at_end, tokens = answer.probed(probes)
    context, text = Context(answer.evidence, at_end, True), answer.given.text
    judge = AgainstDocuments(fitted, context, cut)
    sentences = [judge.sentence(text[:end], tokens, start) for start, end in answer.sentences]
    return Judged(answer, sentences, is_grounded(fitted, answer.evidence, at_end))


def _passes(effort: Effort) -> list[Pass]:
    size = effort.grounding_documents
    pairs, labelled = Pass("pairs", min(size, 84), 3000), Pass("labelled", size, 1700)
    return [pairs, Pass("bases", PROMPTS * size, 60), *[labelled] * effort.thorough]


STAGE = Stage(
    "sentences",
    "Sentences, against their documents",
    fit,
    _passes,
    "sentences",
    [
        Headline(
            f"short replies: {key.replace('_', ' ')}",
            f"pairs {key}",
            "the count of new words",
            f"pairs new_words {key}",
        )
        for key in ("auroc", "unsupported_stopped", "supported_kept")
    ],
    joins=lambda wanted, manifest: "claims" in wanted and not manifest.sentences,
)
