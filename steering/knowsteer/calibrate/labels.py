"""Labelling entities as known or unknown by asking the model (Ferrando et al., 2024)."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Completion
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.phrasing import unfinished_answer
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.grading import VERSION, check_answers, settle
from knowsteer_common.splits import Split, split_of
from knowsteer_common.wording import ask, wording

log = logging.getLogger(__name__)

LABELS = "labels.json"
SAMPLES, HITS_NEEDED, MAX_TOKENS = 10, 3, 20
Asked = dict[str, list[str]]  # By type, the attributes that each entity is asked for.
_Cloze = tuple[list[int], str, list[str]]  # Its tokens, its attribute and the accepted answers.


@dataclass(frozen=True)
class Labelled:
    entity: Entity
    attributes: list[str]  # Those that were asked.
    known: bool | None  # None where exactly one attribute was right.
    split: Split
    n_right: int = 0
    grader: str = ""


LABELS_FILE = TypeAdapter(list[Labelled])


def load_labels(folder: Path) -> list[Labelled]:
    path, advice = folder / LABELS, "Give --entities, to label them again."
    try:
        labelled = LABELS_FILE.validate_json(path.read_bytes())
    except ValidationError:
        raise KnowsteerError(f"Cannot read {path}. {advice}") from None
    if any(each.grader != VERSION for each in labelled):
        log.warning("Another version of the grader made the labels in %s. %s", path, advice)
    return labelled


def label(
    model: LanguageModel, entities: Sequence[Entity], attributes: Asked | None = None
) -> list[Labelled]:
    """Known: two attributes right. Unknown: none."""
    attributes = attributes or _shared_attributes(entities)
    asked = [(e, attribute) for e in entities for attribute in attributes[e.type]]
    verdicts = model.cache.map(
        "Labelling",
        lambda batch: _sample(model, batch),
        [_cloze(model, entity, attribute) for entity, attribute in asked],
        settings=["label", VERSION, SAMPLES, HITS_NEEDED, MAX_TOKENS],
        batch=model.batch_size // 3,  # Its samples part into about three sequences.
        order=lambda cloze: cloze[0],
    )
    right = Counter(e.name for (e, _), ok in zip(asked, verdicts, strict=True) if ok)

    return [
        Labelled(e, attributes[e.type], None if n == 1 else n > 1, split_of(e.name), n, VERSION)
        for e in entities
        for n in [right[e.name]]
    ]


def _shared_attributes(entities: Sequence[Entity]) -> Asked:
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

    prompts = [Snippet(tokens) for tokens, *_ in batch]
    model.backend.generate(prompts, MAX_TOKENS, samples=SAMPLES, keep=undecided)
    return [count >= HITS_NEEDED for count in hits]
