"""Finding the sentences of an answer, and the names, numbers and dates in them.

An answer grows as it is read, so each rule looks at most a word past what it decides. A name is a
run of capitalised words, which means that a script with no capitals has only its numbers found.
"""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from knowsteer.scoring.vocabulary import ABBREVIATIONS, COMMON, MONTHS, NUMBERS, PARTICLES, SCALES


class Span(NamedTuple):
    start: int
    end: int
    kind: str  # "name", "date", "number" or "code".


def _one_of(words: frozenset[str]) -> str:
    return f"(?:{'|'.join(sorted(words, key=lambda word: (-len(word), word)))})"


_ABBREVIATED = rf"(?:\p{{Lu}}|{_one_of(ABBREVIATIONS)})"
# A point ends no sentence after an initial, a title or the number of a list's item. What follows
# must be seen, since "3." may become "3.5", and a quoted title may end in "!".
_SENTENCE_END = regex.compile(
    rf"""(?:(?<!\b{_ABBREVIATED}|\be\.g|\bi\.e|(?:^|\n)[\ \t]{{0,8}}\d\d?)\.|[!?])
    ["'\u201d\u2019)\]*]{{0,4}}(?=\n|\ {{1,2}}[^\p{{Ll}}\ ]|(?<=[.?])\ \p{{Ll}})
    |[\u3002\uff01\uff1f]|(?<=\S[\ \t]{{0,4}})(?=\n)""",
    regex.VERBOSE,
)

_MONTH, _DAY = _one_of(MONTHS), r"\d\d?(?:st|nd|rd|th)?(?!\w)"
_YEAR = r"\d{3,4}(?!\w)"
_DATE = rf"(?:{_DAY} (?:of )?{_MONTH}\b(?:,? {_YEAR})?|{_MONTH} (?:{_YEAR}|{_DAY}(?:,? {_YEAR})?))"
_SCALE = rf"(?: {_one_of(SCALES)}\b)?"
_NUMBER = rf"\p{{Sc}}?\d+(?:[.,:/-]\d+)*(?:%|[a-z]{{1,3}}\b)?{_SCALE}"
_NUMBER_WORD = rf"{_one_of(NUMBERS)}(?:-(?:one|{_one_of(NUMBERS)}))?\b(?!-){_SCALE}"
_CAPITALISED = (
    rf"(?:{_ABBREVIATED}\.)+(?:\p{{Lu}}[\w\p{{M}}]*)?"
    r"|(?:[dl]['\u2019]|al-|[a-z])?\p{Lu}[\w\p{M}]*(?:(?:-|['\u2019](?!s\b))[\w\p{M}]+)*"
)
_JOINT = rf"(?:['\u2019]s)? (?:(?:{_one_of(PARTICLES)}|&) ){{0,2}}"
# Something that a reader would type: an address, or a name from a program.
_CODE = (
    r"https?://[^\s<>\"')\]`]*[\w/]|[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+|(?<=`)[^`\s]{2,80}(?=`)"
    r"|[A-Za-z_]\w+(?:\.[a-z_]\w+)+|[a-z]\w*_\w+"
)
_NAME = rf"(?P<word>{_CAPITALISED})(?:{_JOINT}(?!{_DATE})(?P<word>{_CAPITALISED})){{0,11}}"
_SPAN = regex.compile(
    r"(?<![\p{Ll}\p{Lu}\p{M}\d_])"
    rf"(?:(?P<code>{_CODE})|(?P<date>{_DATE})|(?P<number>{_NUMBER}|{_NUMBER_WORD})|(?P<name>{_NAME}))"
)
_OPENS = regex.compile(r"(?<=(?:^|[\n.!?:])[\s\"\u201c*_#>(\u2022\p{So}\p{Sk}\ufe0f\u200d-]{0,8})")
_LIST_NUMBER = regex.compile(r"(?<=(?:^|\n)[ \t#*]{0,8})\d\d?[.)] ")
_NAMES_A_SUBJECT = regex.compile(r"(?:['\u2019]s)?(?:\Z|[.\n]| (?:is|was|has|had|won|wrote)\b)")
# No span runs through a word in lower case that is none of those above, or over a line's end.
_INSIDE = _one_of(PARTICLES | NUMBERS | SCALES)
_BARRIER = regex.compile(rf"(?r)\n|(?<= (?!{_INSIDE} )\p{{Ll}}+[,.]?) ")


def sentence_end(text: str, start: int) -> int | None:
    """Where the sentence that begins at `start` ends, once the text shows that it has."""
    found = (match.end() for match in _SENTENCE_END.finditer(text, start))
    return next((end for end in found if text[start:end].strip()), None)


def sentences(text: str) -> Iterator[tuple[int, int]]:
    """Of a finished text. White space between two belongs to the second."""
    start = 0
    while start < len(text):
        end = sentence_end(text, start) or len(text)
        yield start, end
        start = end


def settled(text: str, start: int) -> int:
    """The spans between `start` and this offset stay as they are, however the text goes on."""
    barrier = _BARRIER.search(text, start)
    return barrier.start() if barrier else start


def find_spans(text: str, start: int = 0, end: int | None = None) -> Iterator[Span]:
    """Those that begin in this range, which must not begin inside one."""
    end = len(text) if end is None else end
    for match in _SPAN.finditer(text, start, end + 16):
        if match.start() >= end:
            return
        if match["name"]:
            if first := _first_word_of_name(text, match):
                yield Span(first[0], match.end(), "name")
        elif not _LIST_NUMBER.match(text, match.start()):
            kind = next(kind for kind in ("code", "date", "number") if match[kind])
            yield Span(*match.span(), kind)


def _first_word_of_name(text: str, match: "regex.Match[str]") -> tuple[int, int] | None:
    """A sentence's first word has its capital anyway, and so has "I"."""
    words = [
        (start, end)
        for start, end in match.spans("word")
        if not regex.fullmatch(r"I(?:['\u2019]\w+)?|AI", text[start:end])
    ]
    if not (words and _OPENS.match(text, match.start())):
        return words[0] if words else None
    first = regex.split(r"['\u2019]", text[slice(*words[0])])[0].lower()
    if first in COMMON:
        return words[1] if len(words) > 1 else None
    return words[0] if len(words) > 1 or _NAMES_A_SUBJECT.match(text, match.end()) else None
