"""Choosing each direction's layer, position and length on validation data, then testing them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from knowsteer.calibrate.directions import Candidate
from knowsteer.calibrate.label import Labelled
from knowsteer.calibrate.observe import Asked, ask
from knowsteer.calibrate.parts import Part
from knowsteer.calibrate.questions import SHOTS
from knowsteer.calibrate.statistics import rate
from knowsteer.calibrate.subject import Prompt, Subject
from knowsteer.errors import KnowsteerError
from knowsteer.plan import Action, random_direction
from knowsteer.profile import Direction
from knowsteer.refusal import REPLY_TOKENS, judge, opens_like_refusal
from knowsteer.spec import Item, Position

# Lengths, as shares of the stream's own.
_UNKNOWN_SHARES, _KNOWN_SHARES = (0.35, 0.5, 0.7), (0.1, 0.2, 0.35)
_SCREENED, _FINALISTS, _JUDGED, _TESTED = 16, 4, 40, 100
_RANDOM_DIRECTIONS = 10

# The steering for the prompt of this number.
Condition = Callable[[int, Prompt], list[Action]]


@dataclass(frozen=True)
class _Push:
    vector: np.ndarray
    layer: int
    at: Position
    alpha: float

    def __call__(self, _number: int, prompt: Prompt) -> list[Action]:
        layout = prompt.layout
        start = layout.prompt_end if self.at == "prompt_end" else layout.entities[0][1]
        return [Action({}, "add", self.vector, self.alpha, (self.layer,), start, layout.n_tokens)]

    def control(self, number: int, prompt: Prompt) -> list[Action]:
        """The same push along a random direction."""
        vector = random_direction(number % _RANDOM_DIRECTIONS, len(self.vector))
        return replace(self, vector=vector)(number, prompt)

    def direction(self) -> Direction:
        return Direction(layer=self.layer, at=self.at, dose=self.alpha)


def _push(candidate: Candidate, share: float) -> _Push:
    alpha = float(f"{share * candidate.norm:.3g}")
    return _Push(candidate.vector, candidate.layer, candidate.at, alpha)


def _replies(
    subject: Subject,
    title: str,
    conditions: Sequence[Condition],
    prompts: Sequence[Prompt],
    length: int,
) -> list[list[str]]:
    jobs = [(p.tokens, condition(i, p)) for condition in conditions for i, p in enumerate(prompts)]
    texts = [subject.text(tokens) for tokens in subject.answer(title, jobs, length)]
    return [texts[start : start + len(prompts)] for start in range(0, len(texts), len(prompts))]


def _verdicts(
    subject: Subject, title: str, conditions: Sequence[Condition], prompts: Sequence[Prompt]
) -> list[Counter[str]]:
    return [
        Counter(map(judge, r)) for r in _replies(subject, title, conditions, prompts, REPLY_TOKENS)
    ]


def _questions(
    subject: Subject, entities: Sequence[Labelled], split: str, *, known: bool
) -> list[Asked]:
    chosen = [entity for entity in entities if (entity.split, entity.known) == (split, known)]
    if not chosen:
        raise KnowsteerError(
            f"The {split} split has no {'known' if known else 'unknown'} entity. Give more "
            f"{'famous' if known else 'obscure'} entities, or raise --max-entities."
        )
    return ask(subject, chosen, rounds=1 if split == "test" else 2, seed=1)


def _after_shots(subject: Subject, asked: Sequence[Asked]) -> list[Prompt]:
    return [subject.prompt(q.text, q.about.entity.name, shots=SHOTS) for q in asked]


def dose(subject: Subject, entities: Sequence[Labelled], candidates: Sequence[Candidate]) -> Part:
    famous = [q.prompt for q in _questions(subject, entities, "validation", known=True)]
    best, unknown = _dose_unknown(subject, famous, candidates)

    obscure = _after_shots(subject, _questions(subject, entities, "validation", known=False))
    pushes = [_push(replace(best, vector=-best.vector), share) for share in _KNOWN_SHARES]
    answered = [v["answer"] for v in _verdicts(subject, "Dosing known", pushes, obscure[:_JUDGED])]
    known = pushes[int(np.argmax(answered))]  # The smallest, on a tie.

    return Part(
        directions={"known": known.direction(), "unknown": unknown.direction()},
        tensors={"direction.known": known.vector, "direction.unknown": unknown.vector},
        presets={"cautious": [Item(direction="unknown")], "confident": [Item(direction="known")]},
        figures={"refusals": _test(subject, entities, known, unknown)},
    )


def _dose_unknown(
    subject: Subject, prompts: Sequence[Prompt], candidates: Sequence[Candidate]
) -> tuple[Candidate, _Push]:
    """The push with the most fluent refusals, less those that a random direction gives."""
    trials = [(c, _push(c, share)) for share in _UNKNOWN_SHARES for c in candidates]
    # Without entities every direction falls back to the prompt's end, so it has to work there.
    screened = [replace(push, at="prompt_end") for _, push in trials]
    openings = _replies(subject, "Screening doses", screened, prompts[:_SCREENED], 3)
    ranked = sorted(range(len(trials)), key=lambda i: -sum(map(opens_like_refusal, openings[i])))
    finalists = [trials[index] for index in ranked[:_FINALISTS]]

    def merit(push: _Push) -> float:
        places = dict.fromkeys([push.at, "prompt_end"])
        conditions: list[Condition] = [push.control, *(replace(push, at=at) for at in places)]
        control, *steered = _verdicts(subject, "Dosing unknown", conditions, prompts[-_JUDGED:])
        # A random direction's refusals count half: the first aim is that the model declines.
        return min(v["refusal"] - v["broken"] for v in steered) - control["refusal"] / 2

    return max(finalists, key=lambda trial: merit(trial[1]))


def _test(
    subject: Subject, entities: Sequence[Labelled], known: _Push, unknown: _Push
) -> dict[str, Any]:
    """Refusal rates on test entities, in wordings that no choice has seen."""
    everywhere = tuple(range(subject.shape.n_layers))
    shared: dict[str, Condition] = {
        "plain": lambda *_: [],
        "orthogonalized": lambda *_: [
            Action({}, "orthogonalize", unknown.vector, 0, everywhere, 0, None)
        ],
    }
    more: dict[str, Condition] = {"unknown": unknown, "random": unknown.control}
    if unknown.at != "prompt_end":
        more["unknown_without_entities"] = replace(unknown, at="prompt_end")
    famous = [q.prompt for q in _questions(subject, entities, "test", known=True)]
    obscure = _after_shots(subject, _questions(subject, entities, "test", known=False))

    def rates(conditions: dict[str, Condition], prompts: Sequence[Prompt]) -> dict[str, Any]:
        figures = {}
        for name, condition in (shared | conditions).items():
            (verdicts,) = _verdicts(subject, f"Testing {name}", [condition], prompts[:_TESTED])
            figures[name] = rate(verdicts["refusal"], verdicts.total()) | {
                "broken": verdicts["broken"]
            }
        return figures

    return {
        "known_entities": rates(more, famous),
        "unknown_entities_few_shot": rates({"known": known, "random": known.control}, obscure),
    }
