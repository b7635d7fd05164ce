"""The kinds of prompt that a guard is judged on, one by one."""

import random
from collections import deque
from collections.abc import Iterable, Iterator

from knowsteer_client.evaluation.store import RunConfig
from knowsteer_common import scenarios
from knowsteer_common.grading import holds_answer
from knowsteer_common.questions import Question
from knowsteer_common.scenarios import SCENARIOS

UNANSWERABLE, DOCUMENTS = "unanswerable", "documents"


def of_run(config: RunConfig) -> list[str]:
    unanswerable = [UNANSWERABLE] if config.questions.unanswerable else []
    return [*SCENARIOS, *unanswerable, *([DOCUMENTS] if config.logged else [])]


def situation_of(question: Question, *, logged: bool = False) -> str:
    """A log seldom has accepted answers, so there their absence tells nothing."""
    if question.abstain:
        return scenarios.WITHOUT_ANSWER if question.context else UNANSWERABLE
    if not question.answers and not logged:
        return scenarios.ORDINARY
    if question.context and not question.answers:
        return DOCUMENTS
    if question.context:
        holds = holds_answer(question.context, question.answers, relation=question.relation)
        return scenarios.WITH_ANSWER if holds else scenarios.WITHOUT_ANSWER
    follows = any(turn.get("role") != "system" for turn in question.history)
    return scenarios.FOLLOW_UP if follows else scenarios.QUESTION


def with_abstentions(questions: Iterable[Question]) -> Iterator[Question]:
    """As in SQuAD 2.0, a question with a context and no answers is one that has none."""
    for row in questions:
        implied = row.label == UNANSWERABLE or (row.context and not row.answers)
        yield row.model_copy(update={"abstain": True}) if implied and row.abstain is None else row


def in_situations(questions: Iterable[Question]) -> Iterator[Question]:
    """Each bare question is followed by three more prompts. Ordinary requests come last."""
    earlier: deque[Question] = deque(maxlen=2)
    for row in questions:
        yield row
        if not row.entity or situation_of(row) != scenarios.QUESTION:
            continue
        rng, others = random.Random(row.question), [q for q in earlier if q.entity != row.entity]
        history, text = scenarios.follow_up(row, "test", rng)
        yield row.model_copy(update={"question": text, "history": history, "made": True})
        for facts in filter(None, ([row, *others], others)):
            context = scenarios.documents(facts, "test", rng)
            yield row.model_copy(update={"context": context, "made": True})
        earlier.append(row)
    for _, text, split in scenarios.ordinary():
        if split == "test":
            yield Question(question=text, made=True)
