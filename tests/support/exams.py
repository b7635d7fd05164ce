"""Small parts of an exam, for calibration's tests."""

from dataclasses import replace
from itertools import count, islice

from knowsteer.calibrate.exam import ENTITIES, Task
from knowsteer_common.questions import Question
from knowsteer_common.splits import split_of


def task(text="Where?", answers=(), unit="Jaws", **more):
    asked = Question(question=text, answers=answers)
    return replace(Task("question", ENTITIES, unit, split_of(unit), asked, text), **more)


def named(form, split, how_many):
    """The first names of this form that fall in this split."""
    return list(islice((n for n in map(form.format, count()) if split_of(n) == split), how_many))
