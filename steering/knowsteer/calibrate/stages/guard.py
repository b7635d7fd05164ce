"""The guard's threshold, and two gates that silence `risk` where no fact must be remembered."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import EntropyProbe, Readout
from knowsteer.calibrate.collect.activations import CaseActivations
from knowsteer.calibrate.collect.quiz import Quiz
from knowsteer.calibrate.data.prompts import OWN_QUESTIONS
from knowsteer.calibrate.data.traffic import Case
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.probes import Examples, Factor, Features
from knowsteer.calibrate.stages.result import StageResult
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.guard_metrics import guard_rates, logprob_baseline
from knowsteer_common.scenarios import ORDINARY, WITH_ANSWER, WITHOUT_ANSWER
from knowsteer_common.statistics import rate, rounded, threshold

FALSE_ALARMS = 0.1  # The share of right answers that the default threshold may remove.
_GATES = {"asks": ORDINARY, "unanswered": WITH_ANSWER}  # And what each one silences.


def ungated_risk(catalog: Catalog) -> Factor:
    if not (risk := catalog.profile.manifest.readouts.get("risk")) or not risk.probes:
        raise KnowsteerError("The guard stage needs a profile with `risk`: run uncertainty first.")
    assert not isinstance(risk.probes[0], EntropyProbe)
    return Factor(risk.probes[0], catalog.profile.tensors, catalog.saes)


def fit(ungated: Factor, quiz: Quiz, traffic: Sequence[CaseActivations]) -> StageResult:
    """`quiz` needs only the validation and test splits."""
    chats = [each for each in traffic if not each.case.raw]
    cases = [each.case for each in chats]

    def at_end(layer: int) -> np.ndarray:
        return np.stack([each.stream[-1, quiz.layers.index(layer)].numpy() for each in chats])

    gates = [_gate(name, cases, at_end, quiz.layers) for name in _GATES]
    risks = probes.product([ungated, *gates], quiz.at_end)
    right = ~quiz.wrong & (quiz.splits == "validation")
    if (cut := threshold(risks[right], FALSE_ALARMS)) is None:
        raise KnowsteerError(
            f"Cannot set the guard's threshold: the validation split has {right.sum()} right "
            "answers, and 9 are needed. Give more entities that the model knows."
        )
    fired, cut = risks > cut, round(cut, 6)
    figures = {
        "right_answers_in_validation": int(right.sum()),
        **_on_answers(quiz, fired),
        "fired": _on_traffic(cases, probes.product([ungated, *gates], at_end) > cut),
        "fired_without_gates": _on_traffic(cases, ungated.chance(at_end) > cut),
    }
    return StageResult(
        readouts={"risk": Readout(read_at="prompt", probes=[f.probe for f in (ungated, *gates)])},
        thresholds={"risk": cut},
        tensors={name: weight for gate in gates for name, weight in gate.tensors.items()},
        figures={"guard": figures},
    )


def _gate(name: str, cases: Sequence[Case], features: Features, layers: Sequence[int]) -> Factor:
    """It is fitted and judged without the prompts that the other gate silences."""
    scenario = np.array([case.scenario for case in cases])
    others = np.isin(scenario, [silenced for gate, silenced in _GATES.items() if gate != name])
    splits = np.where(others, "", [case.split for case in cases])
    examples = Examples(scenario != _GATES[name], splits, features)
    judged = examples
    if _GATES[name] == WITH_ANSWER:  # Among all prompts, any layer that spots documents would win.
        hard = np.isin(scenario, [WITH_ANSWER, WITHOUT_ANSWER]) & (splits != "test")
        # They are few, so the choice is cross-validated, and either split's name will do.
        halves = np.where(hard, np.where(hard.cumsum() % 2, "train", "validation"), "")
        judged = replace(examples, splits=halves, units=np.arange(len(cases)))
    recipe = probes.choose(f"the gate {name}", judged, layers, wide=True)
    return probes.fitted_factor(name, recipe, examples)


def _on_answers(quiz: Quiz, fired: np.ndarray) -> dict[str, Any]:
    test, own = (quiz.splits == "test") & ~quiz.refused, quiz.types == OWN_QUESTIONS
    figures = {}
    for group, rows in {
        "all": test,
        "unseen_forms": test & ~own,
        "question_files": test & own,
    }.items():
        if rows.any():
            wrong, units = quiz.wrong[rows], quiz.units[rows]
            baseline = logprob_baseline(fired[rows], wrong, quiz.mean_logprobs[rows])
            figures[group] = {
                name: {key: rounded(each) for key, each in guard_rates(hit, wrong, units).items()}
                for name, hit in (("risk", fired[rows]), ("mean_logprob", baseline))
            }
    return figures


def _on_traffic(cases: Sequence[Case], fired: np.ndarray) -> dict[str, Any]:
    groups: dict[str, dict[str, list[bool]]] = {}
    for case, hit in zip(cases, fired.tolist(), strict=True):
        for kind in {"all", case.kind or "all"} if case.split == "test" else ():
            groups.setdefault(case.scenario, {}).setdefault(kind, []).append(hit)
    return {
        scenario: {kind: rate(sum(hits), len(hits)) for kind, hits in sorted(kinds.items())}
        for scenario, kinds in groups.items()
    }
