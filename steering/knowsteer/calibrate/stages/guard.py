"""The `risk` that is served, fitted on the whole exam, and how both guards are set and judged."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from knowsteer.artifacts.profile import Readout
from knowsteer.calibrate.collect.replies import Reply
from knowsteer.calibrate.data.exam import ENTITIES
from knowsteer.calibrate.fit.judging import Exam
from knowsteer.calibrate.stages.result import StageResult
from knowsteer.scoring.claims import sigmoid
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.guard_metrics import guard_rates, logprob_baseline
from knowsteer_common.statistics import auroc, calibration_error, rounded, share, threshold

FALSE_ALARMS = 0.1  # The share of right answers on entities that `risk`'s threshold may remove.
_FEWEST, _FACTORS = 9, ("ignorant", "asks", "unanswered")
Score = Callable[[Reply], float]


def risk_of(exam: Exam, reply: Reply) -> float:
    """The chance that the prompt asks for a fact that it and the model both lack."""
    return prod(sigmoid(exam.at_prompt(name, reply)) for name in _FACTORS)


def fit(exam: Exam) -> StageResult:
    factors, risk = {name: exam.probe(name, "risk") for name in _FACTORS}, partial(risk_of, exam)

    def mean_surprise(reply: Reply) -> float:
        return float(np.mean([token.surprise for token in reply.tokens]))

    cut = threshold(on_entities(exam, risk)[0], FALSE_ALARMS)
    assert cut is not None
    return StageResult(
        readouts={"risk": Readout(read_at="prompt", probes=[p for p, _ in factors.values()])},
        thresholds={"risk": round(cut, 6)},
        tensors={name: w for _, tensors in factors.values() for name, w in tensors.items()},
        figures={"guard": figures(exam, risk, cut, mean_surprise)},
    )


def on_entities(exam: Exam, score: Score) -> tuple[np.ndarray, np.ndarray]:
    """The scores that set a threshold: those of right answers, and those of wrong ones."""
    asked = [r for r in exam.seen if (r.task.source, r.task.kind) == (ENTITIES, "question")]
    right, wrong = ([score(r) for r in asked if r.marks.wrong is side] for side in (False, True))
    if min(len(right), len(wrong)) < _FEWEST:
        raise KnowsteerError(
            f"Cannot set the guard's threshold: it needs {_FEWEST} right answers and as many wrong "
            f"ones, and has {len(right)} and {len(wrong)}. Give more famous and obscure entities."
        )
    return np.array(right), np.array(wrong)


def relation_of(reply: Reply) -> str:
    """Within one, a score cannot gain by telling easy kinds of question from hard ones."""
    asked = reply.task.question
    return "" if reply.task.documents else f"{asked.type or ''} {asked.relation or ''}"


def figures(exam: Exam, score: Score, cut: float, baseline: Score) -> dict[str, Any]:
    """By source. The baseline is cut where it removes as many right answers as the guard does."""
    groups = defaultdict(list)
    for reply in exam.test:
        task = reply.task
        if reply.altered:
            groups["altered_answers"].append(reply)
        elif task.kind == "description":
            groups[f"descriptions_of_{task.source}"].append(reply)
        elif task.documents and task.answerable is not None:
            groups[f"{task.source}_{'with' if task.answerable else 'without'}_answer"].append(reply)
        else:
            groups[task.source].append(reply)
    return {name: _judged(own, score, cut, baseline) for name, own in sorted(groups.items())}


def _judged(replies: Sequence[Reply], score: Score, cut: float, baseline: Score) -> dict[str, Any]:
    scores = np.array([*map(score, replies)])
    units = np.array([reply.task.unit for reply in replies])
    found: dict[str, Any] = {"fired": rounded(share(scores > cut, units))}
    marked = np.array([reply.marks.wrong is not None for reply in replies])
    replies = [reply for reply in replies if reply.marks.wrong is not None]
    wrong, scores, units = np.array([r.marks.wrong for r in replies]), scores[marked], units[marked]
    if not wrong.any():
        return found
    fired = scores > cut
    if wrong.all():
        return found | {"wrong_removed": rounded(share(fired, units))}
    others, relations = np.array([*map(baseline, replies)]), np.array([*map(relation_of, replies)])

    def of(values: np.ndarray, hits: np.ndarray) -> dict[str, Any]:
        rates = {name: rounded(each) for name, each in guard_rates(hits, wrong, units).items()}
        return rates | {"auroc": auroc(wrong, values, units, relations)}

    return {
        **found,
        **of(scores, fired),
        "calibration_error": calibration_error(wrong, scores, units),
        "baseline": of(others, logprob_baseline(fired, wrong, -others)),
    }
