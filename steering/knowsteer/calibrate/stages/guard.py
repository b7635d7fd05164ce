"""The threshold of the guard on the prompt, and how both guards are judged."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.exam import ENTITIES
from knowsteer.calibrate.judging import Exam
from knowsteer.calibrate.probes import CannotFit
from knowsteer.calibrate.replies import MarkedReply
from knowsteer.calibrate.stages.stage import Headline, Stage, StageResult, examining
from knowsteer.calibrate.stages.uncertainty import risks
from knowsteer_common.guard_metrics import guard_rates, logprob_baseline
from knowsteer_common.statistics import auroc, calibration_error, rounded, share, threshold

FALSE_ALARMS = 0.1  # The share of right answers on entities that `risk`'s threshold may remove.
_FEWEST = 9
Score = Callable[[MarkedReply], float]


def fit(run: Calibration) -> StageResult:
    exam, risk = run.exam, risks(run.exam, run.catalog).__getitem__
    cut = threshold(on_entities(exam, risk)[0], FALSE_ALARMS)
    assert cut is not None
    return StageResult(
        thresholds={"risk": cut},
        figures={"guard": figures(exam, risk, lambda _: cut, lambda reply: reply.mean_surprise)},
    )


def on_entities(exam: Exam, score: Score) -> tuple[np.ndarray, np.ndarray]:
    """The scores that set a threshold: those of right answers, and those of wrong ones."""
    asked = [r for r in exam.seen if (r.task.source, r.task.kind) == (ENTITIES, "question")]
    right, wrong = ([score(r) for r in asked if r.marks.wrong is side] for side in (False, True))
    if min(len(right), len(wrong)) < _FEWEST:
        raise CannotFit(
            f"Cannot set the guard's threshold: it needs {_FEWEST} right answers and as many wrong "
            f"ones, and has {len(right)} and {len(wrong)}. Give more famous and obscure entities."
        )
    return np.array(right), np.array(wrong)


def figures(exam: Exam, score: Score, cut: Score, baseline: Score) -> dict[str, Any]:
    """By source. The baseline is cut where it removes as many right answers as the guard does."""
    groups = defaultdict(list)
    for reply in exam.test:
        task = reply.task
        if task.kind == "description":
            groups[f"descriptions_of_{task.source}"].append(reply)
        elif task.documents and task.answerable is not None:
            groups[f"{task.source}_{'with' if task.answerable else 'without'}_answer"].append(reply)
        else:
            groups[task.source].append(reply)
    return {name: _judged(own, score, cut, baseline) for name, own in sorted(groups.items())}


def _judged(
    replies: Sequence[MarkedReply], score: Score, cut: Score, baseline: Score
) -> dict[str, Any]:
    scores = np.array([*map(score, replies)])
    units = np.array([reply.task.unit for reply in replies])
    fired = scores > np.array([*map(cut, replies)])
    found: dict[str, Any] = {"fired": rounded(share(fired, units))}
    marked = np.array([reply.marks.wrong is not None for reply in replies])
    replies = [reply for reply in replies if reply.marks.wrong is not None]
    wrong, scores, units = np.array([r.marks.wrong for r in replies]), scores[marked], units[marked]
    if not wrong.any():
        return found
    fired = fired[marked]
    if wrong.all():
        return found | {"wrong_removed": rounded(share(fired, units))}
    others = np.array([*map(baseline, replies)])
    relations = np.array([reply.task.relation for reply in replies])

    def of(values: np.ndarray, hits: np.ndarray) -> dict[str, Any]:
        rates = {name: rounded(each) for name, each in guard_rates(hits, wrong, units).items()}
        return rates | {"auroc": auroc(wrong, values, units, relations)}

    return {
        **found,
        **of(scores, fired),
        "calibration_error": calibration_error(wrong, scores, units),
        "baseline": of(others, logprob_baseline(fired, wrong, -others)),
    }


def headlines(title: str, path: str, baseline: str) -> list[Headline]:
    return [
        Headline(
            f"{title}: {key.replace('_', ' ')}", f"{path} {key}", baseline, f"{path} baseline {key}"
        )
        for key in ("wrong_removed", "right_kept")
    ]


STAGE = Stage(
    "guard",
    "The guard on the prompt",
    fit,
    examining,
    "guard",
    [
        Headline(
            "risk: AUROC within relation",
            "entities auroc",
            "mean surprise",
            "entities baseline auroc",
        ),
        *headlines("guard on the prompt", "entities", "mean surprise"),
    ],
    joins=lambda wanted, manifest: "uncertainty" in wanted and "risk" in manifest.thresholds,
)
