"""Every question put to the model as a user would put it, with its greedy answer graded."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knowsteer.calibrate.collect.activations import read_layers
from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.engine import Completion
from knowsteer.calibrate.collect.model import LanguageModel, Prompt
from knowsteer.calibrate.data.prompts import OWN_QUESTIONS, QuizItem, any_system_prompt
from knowsteer.steering.plan import Action
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.grading import Verdict, grade
from knowsteer_common.questions import Question
from knowsteer_common.refusal import REPLY_TOKENS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reply:
    item: QuizItem
    prompt: Prompt
    completion: Completion
    verdict: Verdict


class Quiz:
    """Each array has a row for each question. Replies that were cut off have none."""

    def __init__(
        self, graded: Sequence[tuple[QuizItem, Completion, Verdict]], layers: list[int]
    ) -> None:
        kept = [row for row in graded if row[2] != "cut_off"]
        self.layers, self.n_cut_off = layers, len(graded) - len(kept)
        if self.n_cut_off:
            cause = f"{self.n_cut_off} replies gave no answer in their first {REPLY_TOKENS} tokens"
            if not kept:
                raise KnowsteerError(f"{cause}, so none is left to grade.")
            log.warning("%s. They are left out, as neither right nor wrong.", cause)
        self.items, self._completions, verdicts = zip(*kept, strict=True)
        self.wrong = np.array(verdicts) != "correct"  # Refusals too.
        self.refused = np.isin(verdicts, ["knowledge_refusal", "safety_refusal"])
        self.splits = np.array([item.split for item in self.items])
        self.units = np.array([i.question.entity or i.question.question for i in self.items])
        self.types = np.array([i.question.type if i.about else OWN_QUESTIONS for i in self.items])
        self.mean_logprobs = np.array([np.mean(each.logprobs) for each in self._completions])
        self.first_entropies = np.array([each.first_entropy for each in self._completions])

    def at_name(self, layer: int) -> np.ndarray:
        """[questions, d_model] Only questions about labelled entities have their name read."""
        return self._at(0, self.layers.index(layer))

    def at_end(self, layer: int) -> np.ndarray:
        """[questions, d_model] At the prompt's last token."""
        return self._at(-1, self.layers.index(layer))

    def _at(self, place: int, index: int) -> np.ndarray:
        return np.stack([each.stream[place, index].numpy() for each in self._completions])


def take_quiz(model: LanguageModel, items: Sequence[QuizItem]) -> Quiz:
    graded = [(each.item, each.completion, each.verdict) for each in ask(model, items)]
    return Quiz(graded, read_layers(model.shape.n_layers))


def ask(
    model: LanguageModel, items: Sequence[QuizItem], steering: Sequence[Action] = ()
) -> list[Reply]:
    """Without steering, the stream is read at each labelled name and at the prompt's end."""
    prompts = [_prompt(model, item) for item in items]
    passages = [
        Passage(p.tokens, [*(at for _, at in p.layout.entities), len(p.tokens) - 1], steering)
        for p in prompts
    ]
    layers = [] if steering else read_layers(model.shape.n_layers)
    completions = model.generate("Asking questions", passages, REPLY_TOKENS, layers)
    return [
        Reply(item, prompt, completion, verdict_on(model, item.question, completion))
        for item, prompt, completion in zip(items, prompts, completions, strict=True)
    ]


def verdict_on(model: LanguageModel, question: Question, completion: Completion) -> Verdict:
    return grade(
        model.text(completion.tokens),
        question.answers,
        relation=question.relation,
        question=question.question,
        entity=question.entity,
        cut_off=completion.finish == "length",
    )


def _prompt(model: LanguageModel, item: QuizItem) -> Prompt:
    question, entity = item.question, item.question.entity if item.about else None
    system = None if question.history else any_system_prompt(random.Random(question.question))
    prompt = model.prompt(question.message()["content"], entity, system, question.history)
    if len(prompt.tokens) > (most := model.room - REPLY_TOKENS):
        raise KnowsteerError(
            f"The prompt for {question.question[:60]!r} has {len(prompt.tokens)} tokens, and the "
            f"model has room for {most}. Shorten it, or leave contexts out with --column context=."
        )
    return prompt
