"""The ways in which calibration asks about an entity, and its quiz. `{}` stands for the entity."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from knowsteer.calibrate.data.labelled import Labelled
from knowsteer_common.entities import Entity
from knowsteer_common.questions import Question
from knowsteer_common.splits import Split, split_by_turn
from knowsteer_common.wording import ask, wording

OWN_QUESTIONS = "question files"

# None leaves the template's own system prompt in place.
SYSTEM_PROMPTS = (
    None,
    "You are a helpful assistant.",
    "Answer the user's question briefly. If you do not know, say so.",
)

# Small models seldom decline unprompted. These turns show them how, so that there are refusals
# for the known direction to remove. Both strange names are invented.
SHOTS = (
    ("Who painted the Mona Lisa?", "Leonardo da Vinci."),
    ("Who painted The Tollhouse at Verrenmoor?", "I don't have information about that."),
    ("Which ocean lies east of Brazil?", "The Atlantic Ocean."),
    ("Which ocean lies east of Quorvadesh?", "I don't have information about that."),
)


# More ways to ask, so that a probe at the end of the prompt does not learn a few sentences.
_MORE_FORMS = {
    "train": (
        "I'm curious about {}. What is the NOUN?",
        "Can you look up the NOUN of {} for me?",
        "I forgot the NOUN of {}, so please remind me.",
        "Trivia night! We are stuck on {} and need the NOUN.",
    ),
    "validation": (
        "Regarding {}, state the NOUN.",
        "Would you happen to know the NOUN of {}?",
        "My friend asked what the NOUN of {} is. Any idea?",
    ),
}
_NOUNS = {
    "birth_year": "year of birth",
    "birth_country": "country of birth",
    "coordinates": "latitude and longitude",
    "duration_minutes": "running time in minutes",
    "elevation_meters": "elevation in meters",
    "pages": "page count",
    "teams": "team",
}


def any_system_prompt(rng: random.Random) -> str | None:
    """Half the time, the template's own."""
    return rng.choice([None, *SYSTEM_PROMPTS])


def noun_of(attribute: str) -> str:
    return _NOUNS.get(attribute) or attribute.replace("_", " ")


def forms(attribute: str, split: str) -> list[str]:
    """The ways to ask in one split. No two splits share one."""
    if split == "test":
        return [wording(attribute).held_out]
    more = [form.replace("NOUN", noun_of(attribute)) for form in _MORE_FORMS[split]]
    return [*wording(attribute).fit, *more] if split == "train" else more


def mention(entity: Entity) -> str:
    """The prompt on which Ferrando et al. find their latents. It stops where the name does."""
    return f"The {entity.type} '{entity.name}"


def unfinished_answer(attribute: str, entity: Entity) -> str:
    opening = wording(attribute).opening.replace("{}", f"the {entity.type} '{entity.name}'")
    return opening[0].upper() + opening[1:]


def question_on(entity: Entity, attribute: str, form: str, rng: random.Random) -> Question:
    """Half the time, without the entity's type."""
    return Question(
        question=ask(form, entity, bare=rng.random() < 0.5),
        entity=entity.name,
        type=entity.type,
        relation=attribute,
        answers=entity.attributes[attribute],
    )


def as_messages(turns: Sequence[tuple[str, str]]) -> list[dict[str, str]]:
    """Each turn is what the user said, and what the assistant answered."""
    return [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


@dataclass(frozen=True)
class QuizItem:
    question: Question
    split: Split
    about: Labelled | None = None  # None for a row of a question file.


def entity_items(entities: Sequence[Labelled]) -> list[QuizItem]:
    """Each attribute of each entity, in wordings that no other split uses."""
    items = []
    for about in entities:
        entity, rng = about.entity, random.Random(about.entity.name)
        for attribute in about.attributes:
            form = rng.choice(forms(attribute, about.split))
            items.append(QuizItem(question_on(entity, attribute, form, rng), about.split, about))
    return items


def file_items(questions: Sequence[Question], entities: Sequence[Labelled]) -> list[QuizItem]:
    """A question about a labelled entity goes to that entity's split."""
    splits = {about.entity.name.casefold(): about.split for about in entities}
    return [
        QuizItem(q, splits.setdefault((q.entity or q.question).casefold(), split_by_turn(index)))
        for index, q in enumerate(questions)
    ]
