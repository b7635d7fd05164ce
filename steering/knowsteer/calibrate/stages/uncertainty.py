"""`risk`: the chance of a wrong answer, read at the end of the prompt (Ferrando et al., 2024)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import Latent, Readout
from knowsteer.calibrate import probes
from knowsteer.calibrate.activations import openings
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.exam import BUILT_IN, ENTITIES
from knowsteer.calibrate.judging import Exam
from knowsteer.calibrate.probes import TEST, VALIDATION, Tensors
from knowsteer.calibrate.protocols import balanced, best_threshold
from knowsteer.calibrate.replies import MarkedReply
from knowsteer.calibrate.report.charts import dashboard, score_plots
from knowsteer.calibrate.stages.latents.separation import types_with_both
from knowsteer.calibrate.stages.stage import Stage, StageResult, examining
from knowsteer_common.statistics import Figure, auroc, calibration_error, estimate, mean, ranking

_FACTORS = "ignorant", "asks", "unanswered"
_LEAST_AUROC = 0.6  # Of a latent that is served. One that tells nothing passes 0.5 half the time.


def _readout(exam: Exam, fold: int = TEST) -> tuple[Readout, Tensors]:
    """The chance that the prompt asks for a fact that it and the model both lack."""
    factors = [exam.probe(name).factor(f"risk.{name}", fold) for name in _FACTORS]
    tensors = {name: weights for _, own in factors for name, weights in own.items()}
    return Readout(read_at="prompt", probes=[probe for probe, _ in factors]), tensors


def risks(exam: Exam, catalog: Catalog) -> dict[MarkedReply, float]:
    """Each by the probes of its fold. Those of the test fold are served."""
    found: dict[MarkedReply, float] = {}
    for fold in {reply.task.fold for reply in exam.replies}:
        own = [reply for reply in exam.replies if reply.task.fold == fold]
        values = probes.served(*_readout(exam, fold), catalog, exam.at_ends(own))
        found |= zip(own, values.tolist(), strict=True)
    return found


class _Graded:
    """Each array has a row for each greedy answer from memory that is right or wrong."""

    def __init__(self, asked: Sequence[MarkedReply]) -> None:
        self.replies = [reply for reply in asked if reply.marks.wrong is not None]
        tasks = [reply.task for reply in self.replies]
        self.wrong = np.array([reply.marks.wrong for reply in self.replies], bool)
        self.folds = np.array([task.fold for task in tasks])
        self.units = np.array([task.unit for task in tasks])
        self.relations = np.array([task.relation for task in tasks])
        self.types = np.array([task.entity.type if task.entity else "" for task in tasks])
        self.known = np.array([{True: 1, None: 0, False: -1}[task.known] for task in tasks])
        self.tested = (self.folds == TEST) & (self.types != "")

    def on_validation(self, scores: np.ndarray) -> float | None:
        rows = self.folds == VALIDATION
        merit = ranking(self.wrong[rows], scores[rows], self.relations[rows])(np.ones(rows.sum()))
        return round(merit, 3) if np.isfinite(merit) else None

    def within_relation(self, scores: np.ndarray, rows: np.ndarray) -> Figure:
        return auroc(self.wrong[rows], scores[rows], self.units[rows], self.relations[rows])


def fit(run: Calibration) -> StageResult:
    exam, (readout, tensors) = run.exam, _readout(run.exam)
    result, risk = (
        StageResult(readouts={"risk": readout}, tensors=tensors),
        risks(exam, run.catalog),
    )
    asked = [
        reply
        for reply in exam.replies
        if (task := reply.task).kind == "question" and not (task.documents or task.sampled)
        if task.source == ENTITIES or task.source not in BUILT_IN
    ]
    graded, verdicts = _Graded(asked), [reply.marks.verdict for reply in asked]
    scores = {
        "risk": np.array([risk[reply] for reply in graded.replies]),
        "first_token_entropy": np.array([reply.entropies[0] for reply in graded.replies]),
        "mean_logprob": 1 - np.exp([-reply.mean_surprise for reply in graded.replies]),
    }
    result.figures["risk"], tested = {}, graded.tested
    result.charts.extend(
        score_plots("risk, on unseen question forms", graded.wrong, scores, tested)
    )
    rivals = {"probe": scores["risk"]} | _latent(run, graded, result)
    groups = {
        "unseen_forms": tested,
        "known_entities": tested & (graded.known > 0),
        "unknown_entities": tested & (graded.known < 0),
        "question_files": (graded.folds == TEST) & ~tested,
    }
    result.figures["risk"] |= {
        "validation_auroc_within_relation": {n: graded.on_validation(x) for n, x in rivals.items()},
        "refusals_dropped": sum(verdict.endswith("refusal") for verdict in verdicts),
        "cut_off_dropped": verdicts.count("cut_off"),
        **{name: _figures(graded, scores, rows) for name, rows in groups.items() if rows.any()},
        "balanced": {name: _balanced(graded, values) for name, values in rivals.items()},
        "type_left_out_auroc_within_relation": _left_out(exam, graded),
    }
    return result


def t_statistics(values: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """[rows, latents] -> [latents] Welch's t, positive where a latent is higher on errors."""
    errors, rights = values[wrong], values[~wrong]
    spread = np.sqrt(errors.var(0, ddof=1) / len(errors) + rights.var(0, ddof=1) / len(rights))
    return np.asarray((errors.mean(0) - rights.mean(0)) / np.maximum(spread, 1e-9))


def _latent(run: Calibration, graded: _Graded, result: StageResult) -> dict[str, np.ndarray]:
    """Adds the latent whose lowest t over the entity types is highest, and gives its values."""
    train = ~np.isin(graded.folds, (VALIDATION, TEST)) & (graded.types != "")
    if not run.saes or not (types := types_with_both(graded.wrong[train], graded.types[train])):
        return {}
    layers = sorted({sae.layer for sae in run.saes.values()})
    ends = [Snippet.read_from(reply.prompt.tokens, -1) for reply in graded.replies]
    at_end = dict(
        zip(layers, run.model.streams("Reading ends", ends, layers).unbind(1), strict=True)
    )
    found = []
    for source, sae in run.saes.items():
        by_type = [
            t_statistics(sae.encode(at_end[sae.layer][rows]).numpy(), graded.wrong[rows])
            for rows in (train & (graded.types == kind) for kind in types)
        ]
        lowest = np.min(by_type, axis=0)
        found.append((float(lowest.max()), source, int(lowest.argmax())))
    t, source, latent = max(found)
    sae = run.saes[source]
    kept = f"{sae.name}-uncertainty"  # Under the bare name, this row would replace the whole SAE.
    name = f"{kept}/{latent}"
    values = sae.encode(at_end[sae.layer], [latent])[:, 0].numpy()
    if (graded.on_validation(values) or 0) > _LEAST_AUROC:
        result.keep(kept, source, sae, [latent])
        of = Latent(sae=kept, latent=latent)
        result.readouts["uncertainty_latent"] = Readout(read_at="token", of=of)
    result.figures["risk"]["latent"] = {"latent": name, "t_on_train": round(t, 2)}
    documents = openings(run.model, run.texts, "train")
    title = f"The uncertainty latent, {name}"
    result.charts.append(dashboard(title, run.model, sae, latent, documents))
    return {"latent": values}


def _figures(graded: _Graded, scores: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, Any]:
    wrong, units = graded.wrong[rows], graded.units[rows]
    return {
        "wrong": mean(wrong, units),
        "mean_risk": round(float(scores["risk"][rows].mean()), 3),
        "auroc_within_relation": {n: graded.within_relation(x, rows) for n, x in scores.items()},
        "auroc": {name: auroc(wrong, values[rows], units) for name, values in scores.items()},
        "calibration_error": {
            name: calibration_error(wrong, scores[name][rows], units)
            for name in ("risk", "mean_logprob")
        },
    }


def _balanced(graded: _Graded, scores: np.ndarray) -> dict[str, Figure]:
    """The paper's protocol: as many wrong answers as right ones, and a threshold for F1."""
    wrong, units = graded.wrong, graded.units
    validation, rows = (
        np.flatnonzero(each)[balanced(wrong[each])]
        for each in (graded.folds == VALIDATION, graded.tested)
    )
    if not len(validation):
        return {}
    said = scores[rows] > best_threshold(wrong[validation], scores[validation])
    hits, sizes = said & wrong[rows], said * 1.0 + wrong[rows]
    return {
        "auroc": auroc(wrong[rows], scores[rows], units[rows]),
        "f1": estimate(lambda weights: 2 * (weights @ hits) / (weights @ sizes), units[rows]),
    }


def _left_out(exam: Exam, graded: _Graded) -> dict[str, Figure]:
    """The factor for the model's ignorance, on a type of entity that it has not learnt from."""
    (examples, replies), probe = exam.examples("ignorant"), exam.probe("ignorant")
    types = np.array([reply.task.entity.type if reply.task.entity else "" for reply in replies])
    found = probes.left_out(probe, examples, types, exam.at_ends(graded.replies))
    return {
        kind: graded.within_relation(scores, graded.tested & (graded.types == kind))
        for kind, scores in found.items()
    }


STAGE = Stage(
    "uncertainty", "risk", fit, examining, "risk", joins=lambda wanted, _: "guard" in wanted
)
