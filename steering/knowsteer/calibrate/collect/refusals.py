"""Steering a set of prompts in several ways, and counting the refusals."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from knowsteer.artifacts.profile import Latent
from knowsteer.calibrate.collect.activations import EntityPrompt, entity_prompts
from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.engine import Completion
from knowsteer.calibrate.collect.model import LanguageModel, Prompt
from knowsteer.calibrate.collect.quiz import verdict_on
from knowsteer.calibrate.collect.removals import removal
from knowsteer.calibrate.data.labelled import Labelled
from knowsteer.calibrate.data.prompts import SHOTS, as_messages
from knowsteer.steering.plan import Action, random_direction
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.refusal import REPLY_TOKENS, classify, opens_like_refusal
from knowsteer_common.spec import Position
from knowsteer_common.statistics import Figure, rate

_RANDOM_DIRECTIONS, _OPENING_TOKENS = 10, 3

# The steering for the prompt of this number.
Condition = Callable[[int, Prompt], list[Action]]


@dataclass(frozen=True)
class Push:
    """A direction to add, with where and how much. It is a condition."""

    vector: np.ndarray  # Of unit length.
    layer: int
    at: Position
    method: str
    of: Latent | None = None
    controls: Sequence[np.ndarray] = ()  # Random latents of the same SAE.
    alpha: float = 0

    def __call__(self, _number: int, prompt: Prompt) -> list[Action]:
        start = prompt.layout.prompt_end if self.at == "prompt_end" else prompt.name_end
        end = start + 1 if self.at == "entity" else len(prompt.tokens)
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


def orthogonalized(model: LanguageModel, vector: np.ndarray) -> Condition:
    return lambda *_: removal(model, vector)


@dataclass(frozen=True)
class PromptSet:
    """Questions to try steering on."""

    model: LanguageModel
    asked: Sequence[EntityPrompt]

    @staticmethod
    def of(
        model: LanguageModel, entities: Sequence[Labelled], split: str, *, known: bool
    ) -> "PromptSet":
        chosen = [entity for entity in entities if (entity.split, entity.known) == (split, known)]
        if not chosen:
            raise KnowsteerError(
                f"The {split} split has no {'known' if known else 'unknown'} entity. Give more "
                f"{'famous' if known else 'obscure'} entities, or raise --max-entities."
            )
        rounds = 2 if split == "validation" else 1
        return PromptSet(model, entity_prompts(model, chosen, rounds, seed=1))

    def __getitem__(self, rows: slice) -> "PromptSet":
        return PromptSet(self.model, self.asked[rows])

    def after_shots(self) -> "PromptSet":
        def prompt(each: EntityPrompt) -> Prompt:
            question = each.question
            return self.model.prompt(question.question, question.entity, None, as_messages(SHOTS))

        return PromptSet(self.model, [replace(each, prompt=prompt(each)) for each in self.asked])

    def _generate(
        self, title: str, conditions: Sequence[Condition], length: int
    ) -> list[list[Completion]]:
        prompts = [each.prompt for each in self.asked]
        steered = [
            Passage(p.tokens, (), c(i, p)) for c in conditions for i, p in enumerate(prompts)
        ]
        found = self.model.generate(title, steered, length)
        return [found[start : start + len(prompts)] for start in range(0, len(found), len(prompts))]

    def screen(self, title: str, conditions: Sequence[Condition]) -> np.ndarray:
        """[conditions] How many replies begin like a refusal."""
        found = self._generate(title, conditions, _OPENING_TOKENS)
        texts = ([self.model.text(each.tokens) for each in row] for row in found)
        return np.array([sum(map(opens_like_refusal, row)) for row in texts])

    def classify(self, title: str, conditions: Sequence[Condition]) -> np.ndarray:
        """[conditions, prompts] What kind of reply each is."""
        found = self._generate(title, conditions, REPLY_TOKENS)
        return np.array([[classify(self.model.text(c.tokens)) for c in row] for row in found])

    def refusal_rates(self, conditions: dict[str, Condition]) -> dict[str, Figure]:
        counts = map(Counter[str], self.classify("Testing refusals", [*conditions.values()]))
        return {
            name: rate(each["knowledge_refusal"], each.total()) | {"broken": each["degenerate"]}
            for name, each in zip(conditions, counts, strict=True)
        }

    def accuracy(self, condition: Condition) -> Figure:
        """The share of right answers, among the replies that were not cut off."""
        (found,) = self._generate("Testing facts", [condition], REPLY_TOKENS)
        pairs = zip(self.asked, found, strict=True)
        counts = Counter(verdict_on(self.model, each.question, c) for each, c in pairs)
        return rate(counts["correct"], counts.total() - counts["cut_off"])
