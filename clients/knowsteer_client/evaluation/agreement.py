"""A baseline that needs nothing of the server: does the model say the same when asked again?"""

import re
from collections.abc import Sequence
from statistics import fmean

from knowsteer_common.matching import is_number, normal_form
from knowsteer_common.reasoning import without_reasoning


def agreement(question: str, reply: str, samples: Sequence[str]) -> float:
    """The share of the reply's key words that a sample has too, as a mean over the samples."""
    if not (keys := _key_words(without_reasoning(reply), question)):
        return 1.0
    return fmean(len(keys & _words(without_reasoning(each))) / len(keys) for each in samples)


def _key_words(reply: str, question: str) -> set[str]:
    """The names and numbers that the question lacks. With none, all the words that it lacks."""
    new = _words(reply) - _words(question)
    # A capital that only opens a sentence is no sign of a name.
    names = _words(" ".join(re.findall(r"(?<![.!?]\s)(?<=[\W_])[A-Z]\w*", reply.strip())))
    return {word for word in new if word in names or is_number(word)} or new


def _words(text: str) -> set[str]:
    return {*normal_form(text).split()}
