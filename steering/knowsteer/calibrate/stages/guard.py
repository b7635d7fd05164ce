"""The guard's threshold, and two gates that silence `risk` where no fact must be remembered."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from knowsteer.artifacts.profile import Profile, Readout
from knowsteer.calibrate.collect.quiz import OWN_QUESTIONS, Quiz
from knowsteer.calibrate.data.traffic import Case
from knowsteer.calibrate.datasets import Materials
from knowsteer.calibrate.fit import probes
from knowsteer.calibrate.fit.probes import Examples, Factor, Features
from knowsteer.calibrate.parts import Part
from knowsteer.calibrate.situations import ORDINARY, WITH_ANSWER, WITHOUT_ANSWER
from knowsteer.calibrate.statistics import mean, rate
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.rates import threshold

FALSE_ALARMS = 0.1  # The share of right answers that the default threshold may remove.
_GATES = {"asks": ORDINARY, "unanswered": WITH_ANSWER}  # And what each one silences.


def fit_guard(materials: Materials, profile: Profile) -> Part:
    if "risk" not in profile.manifest.readouts or not profile.manifest.readouts["risk"].probes:
        raise KnowsteerError("The guard stage needs a profile with `risk`: run uncertainty first.")
    quiz, seen = materials.held_out_quiz, [s for s in materials.traffic if not s.case.raw]
    cases = [each.case for each in seen]

    def at_end(layer: int) -> np.ndarray:
        return torch.stack([each.stream[-1, quiz.layers.index(layer)] for each in seen]).numpy()

    ungated = probes.stored_factor(profile.manifest.readouts["risk"].probes[0], profile)
    gates = [_gate(name, cases, at_end, quiz.layers) for name in _GATES]

    def risk(features: Features) -> np.ndarray:
        return np.asarray(np.prod([f.chance(features) for f in (ungated, *gates)], axis=0))

    wrong = np.array([not each.right for each in quiz.graded])
    splits = np.where([each.refused for each in quiz.graded], "", quiz.column("split"))
    scores = {
        "risk": risk(quiz.at_end),
        "mean_logprob": 1 - np.exp([each.reply.mean_logprob for each in quiz.graded]),
    }
    right = ~wrong & (splits == "validation")
    cuts = {name: threshold(values[right], FALSE_ALARMS) for name, values in scores.items()}
    if cuts["risk"] is None:
        raise KnowsteerError(
            f"Cannot set the guard's threshold: the validation split has {right.sum()} right "
            "answers, and 9 are needed. Give more entities that the model knows."
        )
    cut = round(cuts["risk"], 6)
    fired = {name: values > cuts[name] for name, values in scores.items()}
    figures = {
        "right_answers_in_validation": int(right.sum()),
        **_on_answers(quiz, wrong, splits == "test", fired),
        "fired": _on_traffic(cases, risk(at_end) > cut),
        "fired_without_gates": _on_traffic(cases, ungated.chance(at_end) > cut),
    }
    return Part(
        readouts={"risk": Readout(read_at="prompt", probes=[f.probe for f in (ungated, *gates)])},
        thresholds={"risk": cut},
        tensors={name: weight for gate in gates for name, weight in gate.tensors.items()},
        figures={"guard": figures},
    )


def _gate(name: str, cases: Sequence[Case], features: Features, layers: Sequence[int]) -> Factor:
    """It is fitted and judged without the prompts that the other gate silences."""
    situation = np.array([case.situation for case in cases])
    others = np.isin(situation, [silenced for gate, silenced in _GATES.items() if gate != name])
    splits = np.where(others, "", [case.split for case in cases])
    examples = Examples(situation != _GATES[name], splits, features)
    judged = examples
    if _GATES[name] == WITH_ANSWER:  # Among all prompts, any layer that spots documents would win.
        hard = np.isin(situation, [WITH_ANSWER, WITHOUT_ANSWER]) & (splits != "test")
        # They are few, so the choice is cross-validated, and either split's name will do.
        halves = np.where(hard, np.where(hard.cumsum() % 2, "train", "validation"), "")
        judged = replace(examples, splits=halves, units=np.arange(len(cases)))
    recipe = probes.choose(f"the gate {name}", judged, layers, wide=True)
    return probes.fitted_factor(name, recipe, examples)


def _on_answers(
    quiz: Quiz, wrong: np.ndarray, test: np.ndarray, fired: dict[str, np.ndarray]
) -> dict[str, Any]:
    own, names = quiz.column("type") == OWN_QUESTIONS, quiz.column("entity")
    groups = {"all": test, "unseen_forms": test & ~own, "question_files": test & own}
    return {
        group: {
            name: {
                "wrong_removed": mean(hit[rows & wrong], names[rows & wrong]),
                "right_kept": mean(~hit[rows & ~wrong], names[rows & ~wrong]),
            }
            for name, hit in fired.items()
        }
        for group, rows in groups.items()
        if rows.any()
    }


def _on_traffic(cases: Sequence[Case], fired: np.ndarray) -> dict[str, Any]:
    groups: dict[str, dict[str, list[bool]]] = {}
    for case, hit in zip(cases, fired.tolist(), strict=True):
        for kind in {"all", case.kind or "all"} if case.split == "test" else ():
            groups.setdefault(case.situation, {}).setdefault(kind, []).append(hit)
    return {
        situation: {kind: rate(sum(hits), len(hits)) for kind, hits in sorted(kinds.items())}
        for situation, kinds in groups.items()
    }
