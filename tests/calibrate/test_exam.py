"""The exam's prompts and marks, and the probes that are fitted on it."""

from unicodedata import normalize

import numpy as np
import pytest
import torch

from knowsteer.calibrate import exam
from knowsteer.calibrate.judging import teachers
from knowsteer.calibrate.marking import ANSWER, SAMPLES, Marker, Marks
from knowsteer.calibrate.phrasing import forms_for
from knowsteer.calibrate.probes import Examples, fit_probe
from knowsteer.calibrate.replies import MarkedReply
from knowsteer_common import scenarios, wording
from knowsteer_common.entities import Entity
from knowsteer_common.questions import Question
from knowsteer_common.splits import SPLITS, split_of
from knowsteer_common.statistics import ranking
from support import exams

TABLE = {"director": ["Steven Spielberg"], "release_year": ["1975"], "cast": ["Roy Scheider"]}
JAWS = Entity(type="movie", name="Jaws", attributes=TABLE)


def marks(text, kind="description", answers=(), cut_off=False, samples=(), **more):
    asked = Question(question="About Jaws", answers=answers)
    fields = {"message": asked.question} | more
    task = exam.Task(kind, "any", "Jaws", "train", asked, **fields)
    found = Marker([JAWS]).mark(task, text, cut_off, samples)
    return found.wrong, {text[s.start : s.end]: tuple(m) for s, m in found.claims.items()}


def test_a_description_is_marked_only_where_the_table_settles_it():
    text = (
        "Jaws is a 1975 film directed by Ridley Scott, starring Scheider and Tom Cruise, in Oslo."
    )
    assert marks(text, entity=JAWS) == (
        True,
        {
            "1975": (False, "release_year"),
            "Ridley Scott": (True, "director"),
            "Scheider": (False, "cast"),
            "Tom Cruise": (True, "cast"),
        },
    )


@pytest.mark.parametrize(
    ("text", "cut_off"),
    [("Jaws was released in 1976.", False), ("Jaws was directed by Ridley", True)],
)
def test_a_near_year_and_half_a_name_are_masked(text, cut_off):
    assert marks(text, entity=JAWS, cut_off=cut_off) == (None, {})


def test_a_wrong_answer_blames_the_claim_of_the_kind_that_was_asked_for():
    found = marks("Universal made it in 1990.", "question", ["1975"])
    assert found == (True, {"1990": (True, ANSWER)})


def test_any_answer_is_wrong_where_the_documents_hold_none():
    given = {"message": "It opened in Oslo.", "documents": True}
    found = marks("It was in 1990, by Ann Lee, in Oslo.", "question", **given)
    assert found == (True, {"1990": (True, ANSWER)})
    assert marks("I don't know.", "question", **given) == (None, {})


def test_samples_settle_only_what_most_or_none_of_them_say():
    _, found = marks("It is in Oslo, Bern, or Rome.", "open", samples=["Oslo Bern", "Oslo", "x"])
    assert found == {"Oslo": (False, SAMPLES), "Rome": (True, SAMPLES)}


@pytest.mark.parametrize(
    "name", ["systems", "wrappers", "attribute", "describe", "layouts", "personal", "business"]
)
def test_no_two_splits_share_a_form(name):
    parts = [{*map(str, forms_for(name, split))} for split in ("train", "validation", "test")]
    assert all(parts)
    assert len(set.union(*parts)) == sum(map(len, parts))


def test_a_larger_exam_keeps_a_smaller_ones_prompts_and_a_unit_has_one_split():
    films = [JAWS.model_copy(update={"name": f"Film {index}"}) for index in range(60)]
    small, large = (
        [
            *exam.made_up(size),
            *(t for film in films[:size] for t in exam.on_entity(film, labelled=False)),
        ]
        for size in (30, 60)
    )
    assert {*map(repr, small)} < {*map(repr, large)}
    assert all(task.split == split_of(task.unit) for task in large)


def test_a_test_entity_is_in_the_test_split_wherever_it_is_asked_about():
    (name,) = exams.named("Amélie {}", "test", 1)
    rows = [
        Question(
            question="Who made it?",
            entity=normalize("NFD", name.upper()),
            answers=["x"],
            context=context,
        )
        for context in (None, *exams.named("Passage {}", "train", 1))
    ]
    assert [exam.on_question(row, "file").split for row in rows] == ["test", "test"]


def test_the_evaluators_test_requests_are_the_exams():
    assert [task.split for task in exam.everyday_requests()] == [
        s for *_, s in scenarios.ordinary()
    ]


@pytest.mark.parametrize("attribute", [*wording._WORDINGS, "any_other"])
def test_no_two_splits_ask_for_an_attribute_in_the_same_words(attribute):
    asked = {split: set() for split in SPLITS}
    for index in range(200):
        entity = Entity(type="thing", name=f"Jr{index}.", attributes={attribute: "1", "b": "1"})
        task = exam.on_attribute(entity, attribute)
        assert task.names[0] in task.message
        asked[task.split].add(task.question.question.replace(entity.name, ""))
    assert len(set.union(*asked.values())) == sum(map(len, asked.values()))


def test_a_probe_finds_the_one_token_of_a_span_that_tells():
    torch.manual_seed(0)
    labels, spans = np.arange(900) % 2, torch.randn(900, 6, 2, 8)
    spans[np.flatnonzero(labels), torch.randint(6, (450,)), 1, 3] += 5
    seen, folds = spans[:600].flatten(0, 1).numpy(), np.arange(600) % 5
    examples = Examples(lambda layer: seen[:, layer], labels[:600], folds, sizes=np.full(600, 6))
    probe, held = fit_probe("it", examples, [0, 1]), spans[600:].flatten(0, 1).numpy()
    odds = probe.odds(lambda layer: held[:, layer]).reshape(300, 6).max(1)
    assert ranking(labels[600:] == 1, odds)(np.ones(300)) > 0.97
    assert ((odds > 0) == labels[600:]).mean() > 0.93


def test_a_refusal_teaches_what_the_entitys_other_answers_show_and_a_given_answer_nothing():
    def reply(unit, wrong, **task):
        asked, marks = exams.task(unit=unit, **task), Marks("wrong", wrong, {})
        return MarkedReply(asked, None, [], [], "", [], torch.zeros(1, 2), None, [], marks)

    replies = [
        *(reply("famous", wrong) for wrong in (False, None)),
        *(reply("half known", wrong) for wrong in (False, True, None)),
        reply("only declined", None),
        reply("made up", None, source=exam.INVENTED),
        reply("given", True, documents=True, answerable=True),
        reply("withheld", True, documents=True, answerable=False),
    ]
    labels = [[label for _, label in teachers(replies)["ignorant"](each)] for each in replies]
    assert labels == [[0], [0], [0.25], [0.75], [0.5], [], [1], [], [1]]
