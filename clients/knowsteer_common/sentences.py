"""Where sentences end. sentencex knows the abbreviations, and the words that open a sentence.

A text may still be growing, so an end is given only once nothing that follows can move it.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from sentencex import segment

LONGEST = 400  # Characters. Text with no sentence end is cut into parts, up to this long.

# What follows must be seen, since "3." may become "3.5", and a quoted title may end in "!".
_POSSIBLE_END = re.compile(
    r"""(?P<mark>[.!?])["'\u201d\u2019)\]*_]{0,4}(?:\[[\w ,]{1,16}\]){0,4}
    (?=\n|[ ]{1,2}(?P<next>\S))|[\u3002\uff01\uff1f\u0964]|(?=\n)""",
    re.VERBOSE,
)
_LAST_WORD = re.compile(r"(?<![\w'\u2019.-])[^\W\d_]+(?:\.[^\W\d_]+)*$")
_LIST_NUMBER = re.compile(r"(?:^|\n)[ \t#*]{0,8}\d\d?$")
_NEXT_WORD = re.compile(r"\w{0,24}.", re.DOTALL)
_TITLE = re.compile(r"mrs?|ms|dr|prof|mt|vs|e\.g|i\.e", re.IGNORECASE)
# Abbreviations that sentencex lacks.
_ALSO_SHORT = re.compile(r"approx|appt|ca|est|etc|excl|ext|incl|tel|[ap]\.m|\w", re.IGNORECASE)


def sentence_end(text: str, start: int) -> int | None:
    """Where the sentence that begins at `start` ends, once the text shows that it has."""
    limit = start + LONGEST
    for match in _POSSIBLE_END.finditer(text, start, limit):
        if not text[start : match.end()].strip():
            continue
        if (ends := _ends(text, match)) is None:
            return None
        if ends:
            return match.end()
    if len(text) <= limit:
        return None
    for gap in (", ", " "):
        if (cut := text.rfind(gap, start + LONGEST // 2, limit)) >= 0:
            return cut + len(gap) - 1
    return limit


def sentences(text: str) -> Iterator[tuple[int, int]]:
    """Of a finished text. White space between two belongs to the second."""
    start = 0
    while start < len(text):
        end = sentence_end(text, start) or len(text)
        yield start, end
        start = end


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    own = text[start:end]
    return end - len(own.lstrip()), start + len(own.rstrip())


def _ends(text: str, match: re.Match[str]) -> bool | None:
    """None if that depends on a word which is not yet whole."""
    if not match["next"]:
        return True
    if match["mark"] != ".":
        return match["mark"] == "?" or not match["next"].islower()
    before = text[max(match.start() - 24, 0) : match.start()]
    if _LIST_NUMBER.search(before):
        return False
    if not ((word := _LAST_WORD.search(before)) and _is_short(word[0])):
        return True
    if _TITLE.fullmatch(word[0]):
        return False
    if word[0].lower() == "no":  # It is an answer, unless a number follows.
        return not match["next"].isdigit()
    following = _NEXT_WORD.match(text, match.start("next"))
    if not following or (following.end() == len(text) and following[0][-1].isalnum()):
        return None
    # Without capitals, only "i" shows that a sentence begins.
    opener = "It " if following[0].lower() in ("i ", "i'") else following[0]
    return not following[0].endswith(".") and _parts(
        "Inc" if _is_ours(word[0]) else word[0], opener
    )


def _is_ours(word: str) -> bool:
    return bool(_ALSO_SHORT.fullmatch(word))


def _is_short(word: str) -> bool:
    return _is_ours(word) or not _parts(word, "Xyz") or not _parts(word, "1")


@lru_cache(4096)
def _parts(word: str, following: str) -> bool:
    return len(list(segment("en", f"Then came {word}. {following} on"))) > 1
