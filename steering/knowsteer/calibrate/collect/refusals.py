"""Steering a set of prompts in several ways, and counting the refusals."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from knowsteer.artifacts.profile import Latent
from knowsteer.calibrate.collect.activations import Asked, ask
from knowsteer.calibrate.collect.answering import answer
from knowsteer.calibrate.collect.labels import Labelled
from knowsteer.calibrate.collect.model import Prompt, Subject
from knowsteer.calibrate.grading import is_right
from knowsteer.calibrate.questions import SHOTS
from knowsteer.calibrate.statistics import Figure, rate
from knowsteer.steering.plan import Action, random_direction
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.refusal import REPLY_TOKENS, classify, opens_like_refusal
from knowsteer_common.spec import Position

_RANDOM_DIRECTIONS, _OPENING_TOKENS = 10, 3

# The steering for the prompt of this number.
Condition = Callable[[int, Prompt], list[Action]]


@dataclass(frozen=True)
class Push:
    vector: np.ndarray  # Of unit length.
    layer: int
    at: Position
    method: str
    of: Latent | None = None
    controls: Sequence[np.ndarray] = ()  # Random latents of the same SAE.
    alpha: float = 0

    def __call__(self, _number: int, prompt: Prompt) -> list[Action]:
        layout = prompt.layout
        start = layout.prompt_end if self.at == "prompt_end" else layout.entities[0][1]
        end = start + 1 if self.at == "entity" else layout.n_tokens
        return [Action({}, "add", self.vector, self.alpha, (self.layer,), start, end)]

    def control(self, number: int, prompt: Prompt) -> list[Action]:
        """The same push along a random latent, or else a random direction."""
        if self.controls:
            vector = self.controls[number % len(self.controls)]
        else:
            vector = random_direction(number % _RANDOM_DIRECTIONS, len(self.vector))
        return replace(self, vector=vector)(number, prompt)


def plain(_number: int, _prompt: Prompt) -> list[Action]:
    return []


def orthogonalized(vector: np.ndarray, n_layers: int) -> Condition:
    return lambda *_: [Action({}, "orthogonalize", vector, 0, tuple(range(n_layers)), 0, None)]


@dataclass(frozen=True)
class Bench:
    """Questions to try steering on."""

    subject: Subject
    asked: Sequence[Asked]

    @staticmethod
    def of(subject: Subject, entities: Sequence[Labelled], split: str, *, known: bool) -> "Bench":
        chosen = [entity for entity in entities if (entity.split, entity.known) == (split, known)]
        if not chosen:
            raise KnowsteerError(
                f"The {split} split has no {'known' if known else 'unknown'} entity. Give more "
                f"{'famous' if known else 'obscure'} entities, or raise --max-entities."
            )
        return Bench(
            subject, ask(subject, chosen, rounds=2 if split == "validation" else 1, seed=1)
        )

    def __getitem__(self, rows: slice) -> "Bench":
        return Bench(self.subject, self.asked[rows])

    def after_shots(self) -> "Bench":
        asked = [
            replace(q, prompt=self.subject.prompt(q.text, q.about.entity.name, shots=SHOTS))
            for q in self.asked
        ]
        return Bench(self.subject, asked)

    def replies(
        self, title: str, conditions: Sequence[Condition], length: int | None = None
    ) -> list[list[str]]:
        prompts, length = [question.prompt for question in self.asked], length or REPLY_TOKENS
        jobs = [(p.tokens, each(i, p)) for each in conditions for i, p in enumerate(prompts)]
        texts = [self.subject.text(tokens) for tokens in answer(self.subject, title, jobs, length)]
        return [texts[start : start + len(prompts)] for start in range(0, len(texts), len(prompts))]

    def glance(self, title: str, conditions: Sequence[Condition]) -> list[int]:
        """For each condition, how many replies begin like a refusal."""
        openings = self.replies(title, conditions, _OPENING_TOKENS)
        return [sum(map(opens_like_refusal, each)) for each in openings]

    def verdicts(self, title: str, conditions: Sequence[Condition]) -> list[Counter[str]]:
        return [Counter(map(classify, each)) for each in self.replies(title, conditions)]

    def right(self, replies: Sequence[str]) -> int:
        return sum(
            is_right(q.attribute, q.about.entity.attributes[q.attribute], reply)
            for q, reply in zip(self.asked, replies, strict=True)
            if classify(reply) == "answer"
        )

    def refusal_rates(self, conditions: dict[str, Condition]) -> dict[str, Figure]:
        counts = self.verdicts("Testing refusals", [*conditions.values()])
        return {
            name: rate(each["knowledge_refusal"], each.total()) | {"broken": each["degenerate"]}
            for name, each in zip(conditions, counts, strict=True)
        }
