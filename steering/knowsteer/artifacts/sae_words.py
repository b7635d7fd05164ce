"""A latent fires on a token, and people read words."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from knowsteer_common.words import WORD

_LETTERS = f"(?:{WORD}|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+"  # With accents and vowel signs.
_WORD = re.compile(f"{_LETTERS}(?:['\u2019]{_LETTERS})*")


def word_spans(pieces: Sequence[str]) -> list[slice]:
    """For each token's text, where in the joined text its whole word lies.

    A token in no word stands for itself, and an empty one for the character that it begins.
    """
    text, spans = "".join(pieces), []
    words = {at: word.span() for word in _WORD.finditer(text) for at in range(*word.span())}
    for start, end in pairwise(accumulate(map(len, pieces), initial=0)):
        own = range(start, max(end, start + 1))
        shown = [at for at in own if text[at : at + 1].strip()] or own
        inside = [words[at] for at in own if at in words] or [(shown[0], shown[-1] + 1)]
        spans.append(slice(inside[0][0], inside[-1][1]))
    return spans
