"""The exam's prompts and marks, and the probes that are fitted on it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from knowsteer.calibrate.collect.replies import Reply
from knowsteer.calibrate.data import exam, exam_files
from knowsteer.calibrate.data.marking import ANSWER, DOCUMENTS, SAMPLES, Marker, Marks
from knowsteer.calibrate.data.phrasing import forms_of
from knowsteer.calibrate.fit.lessons import teachers
from knowsteer.calibrate.fit.pooled import FOLDS, fit_probe
from knowsteer_common.entities import Entity
from knowsteer_common.questions import Question
from knowsteer_common.statistics import ranking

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
    assert found == (True, {"1990": (True, ANSWER), "Ann Lee": (True, DOCUMENTS)})
    assert marks("I don't know.", "question", **given) == (None, {})


def test_samples_settle_only_what_most_or_none_of_them_say():
    _, found = marks("It is in Oslo, Bern, or Rome.", "open", samples=["Oslo Bern", "Oslo", "x"])
    assert found == {"Oslo": (False, SAMPLES), "Rome": (True, SAMPLES)}


@pytest.mark.parametrize(
    "name", ["systems", "wrappers", "attribute", "describe", "layouts", "personal", "business"]
)
def test_no_two_splits_share_a_form(name):
    parts = [{*map(str, forms_of(name, split))} for split in ("train", "validation", "test")]
    assert all(parts)
    assert len(set.union(*parts)) == sum(map(len, parts))


def test_a_larger_exam_keeps_a_smaller_ones_prompts_and_a_unit_has_one_split():
    films = [JAWS.model_copy(update={"name": f"Film {index}"}) for index in range(60)]
    small, large = ([*exam_files.made_up(films[:size], size)] for size in (30, 60))
    assert {*map(repr, small)} < {*map(repr, large)}
    assert len({(task.unit, task.split) for task in large}) == len({task.unit for task in large})


def test_a_probe_finds_the_one_token_of_a_span_that_tells():
    torch.manual_seed(0)
    labels, spans = np.arange(900) % 2, torch.randn(900, 6, 2, 8)
    spans[np.flatnonzero(labels), torch.randint(6, (450,)), 1, 3] += 5
    folded = fit_probe("it", [*spans[:600]], labels[:600] * 1.0, np.arange(600) % FOLDS)
    odds = ((spans[600:] * folded.weights[-1]).sum((2, 3)).amax(1) + folded.biases[-1]).numpy()
    assert ranking(labels[600:] == 1, odds)(np.ones(300)) > 0.97
    assert ((odds > 0) == labels[600:]).mean() > 0.93


def test_a_refusal_teaches_what_the_entitys_other_answers_show_and_a_given_answer_nothing():
    def reply(unit, wrong, **task):
        asked = exam.Task("question", exam.ENTITIES, unit, "train", Question(question="?"), "?")
        marks = Marks(wrong, wrong is None, {})
        return Reply(replace(asked, **task), [], "", [], torch.zeros(1, 2), None, [], marks)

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
