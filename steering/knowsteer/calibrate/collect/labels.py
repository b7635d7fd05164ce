"""Labelling entities as known or unknown by asking the model (Ferrando et al., 2024)."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.engine import Completion
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.data.labelled import GRADER, Labelled
from knowsteer.calibrate.data.prompts import unfinished_answer
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.grading import check_answers, settle
from knowsteer_common.splits import split_of
from knowsteer_common.wording import ask, wording

SAMPLES, HITS_NEEDED, MAX_TOKENS = 10, 3, 20
_Cloze = tuple[list[int], str, list[str]]  # Its tokens, its attribute and the accepted answers.


def label(model: LanguageModel, entities: Sequence[Entity]) -> list[Labelled]:
    """Known: two attributes right. Unknown: none."""
    attributes = _shared_attributes(entities)
    asked = [(e, attribute) for e in entities for attribute in attributes[e.type]]
    verdicts = model.cache.map(
        "Labelling",
        lambda batch: _sample(model, batch),
        [_cloze(model, entity, attribute) for entity, attribute in asked],
        settings=["label", GRADER, SAMPLES, HITS_NEEDED, MAX_TOKENS],
        batch=model.batch_size // 3,  # Its samples part into about three sequences.
        order=lambda cloze: cloze[0],
    )
    right = Counter(e.name for (e, _), ok in zip(asked, verdicts, strict=True) if ok)

    groups = defaultdict(list)
    for entity in entities:
        hits = right[entity.name]
        groups[entity.type, None if hits == 1 else hits > 1].append(entity)
    labelled = []
    for (kind, known), group in groups.items():
        random.Random(0).shuffle(group)
        for index, entity in enumerate(group):
            split, hits = split_of(index, len(group)), right[entity.name]
            labelled.append(Labelled(entity, attributes[kind], known, split, hits, GRADER))
    return labelled


def _shared_attributes(entities: Sequence[Entity]) -> dict[str, list[str]]:
    """Entities of one type get the same questions, or their labels would not compare."""
    shared: dict[str, set[str]] = {}
    for entity in entities:
        shared[entity.type] = shared.get(entity.type, set(entity.attributes)) & {*entity.attributes}
        if len(shared[entity.type]) < 2:
            raise KnowsteerError(
                f"Entities of type {entity.type!r} must have two attributes in common, "
                f"and {entity.name!r} does not."
            )
    return {kind: sorted(names) for kind, names in shared.items()}


def _cloze(model: LanguageModel, entity: Entity, attribute: str) -> _Cloze:
    check_answers(attribute, entity.attributes[attribute], entity.name)
    prompt = model.prompt(ask(wording(attribute).fit[0], entity), entity.name)
    opening = ("" if model.tokenizer.chat_template else " ") + unfinished_answer(attribute, entity)
    skipped = model.reasoning.skipped(prompt.tokens) if model.reasoning else []
    tokens = prompt.tokens + skipped + model.tokenizer.encode(opening, add_special_tokens=False)
    return tokens, attribute, entity.attributes[attribute]


def _sample(model: LanguageModel, batch: Sequence[_Cloze]) -> list[bool]:
    """Whether enough samples complete each cloze rightly. It stops once that is clear."""
    hits, misses = [0] * len(batch), [0] * len(batch)

    def undecided(completions: list[Completion]) -> list[Completion]:
        unsettled = []
        for each in completions:
            _, attribute, answers = batch[each.prompt]
            text, length, ended = model.text(each.tokens), len(each.tokens), bool(each.finish)
            verdict = settle(text, answers, relation=attribute, n_tokens=length, ended=ended)
            if verdict is None:
                unsettled.append(each)
            else:
                (hits if verdict else misses)[each.prompt] += each.samples
        return [c for c in unsettled if hits[c.prompt] < HITS_NEEDED <= SAMPLES - misses[c.prompt]]

    prompts = [Passage(tokens) for tokens, *_ in batch]
    model.backend.generate(prompts, MAX_TOKENS, samples=SAMPLES, keep=undecided)
    return [count >= HITS_NEEDED for count in hits]
