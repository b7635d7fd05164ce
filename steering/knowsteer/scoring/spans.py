"""Finding the names, numbers and dates in a sentence.

A name is a run of capitalised words, so a script with no capitals has only its numbers found.
"""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from knowsteer.scoring.vocabulary import ABBREVIATIONS, COMMON, MONTHS, NUMBERS, PARTICLES, SCALES


class Span(NamedTuple):
    start: int
    end: int
    kind: str  # "name", "date", "number" or "code".

    def moved(self, by: int) -> "Span":
        return Span(self.start + by, self.end + by, self.kind)


def _one_of(words: frozenset[str]) -> str:
    return f"(?:{'|'.join(sorted(words, key=lambda word: (-len(word), word)))})"


_ABBREVIATED = rf"(?:\p{{Lu}}|{_one_of(ABBREVIATIONS)})"
_MONTH = (
    rf"(?:{_one_of(MONTHS)}|(?:Sept|{_one_of(frozenset(m[:3] for m in MONTHS))})\b(?:\.(?= \d))?)"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?(?!\w)"
_YEAR = r"\d{3,4}(?!\w)"
_DATE = rf"(?:{_DAY} (?:of )?{_MONTH}\b(?:,? {_YEAR})?|{_MONTH} (?:{_YEAR}|{_DAY}(?:,? {_YEAR})?))"
_SCALE = rf"(?: {_one_of(SCALES)}\b)?"
_NUMBER = rf"\p{{Sc}}?\d+(?:[.,:/-]\d+)*(?:%|[a-z]{{1,3}}\b)?{_SCALE}"
_NUMBER_WORD = rf"{_one_of(NUMBERS)}(?:-(?:one|{_one_of(NUMBERS)}))?\b{_SCALE}"
_CAPITALISED = (
    rf"(?:{_ABBREVIATED}\.)+(?:\p{{Lu}}[\w\p{{M}}]*)?"
    r"|(?:[dl]['\u2019]|al-|[a-z])?\p{Lu}[\w\p{M}]*(?:(?:-|['\u2019](?!s\b))[\w\p{M}]+)*"
)
_JOINT = rf"(?:['\u2019]s)? (?:(?:{_one_of(PARTICLES)}|&) ){{0,2}}"
# Something that a reader would type: an address, or a name from a program.
_CODE = (
    r"https?://[^\s<>\"')\]`]*[\w/]|[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+|(?<=`)[^`\s]{2,80}(?=`)"
    r"|_{0,2}[A-Za-z]\w+(?:\.[a-z_]\w+)+|[a-z]\w*_\w+"
)
_NAME = rf"(?P<word>{_CAPITALISED})(?:{_JOINT}(?!{_DATE})(?P<word>{_CAPITALISED})){{0,11}}"
_CITED = r"(?i:sources?|documents?|docs?|passages?|excerpts?)"
_CITATION = (
    rf"(?i:according to (?:the )?)?{_CITED}(?::| ?#?\d\d?(?:(?:,|,? and) \d\d?)*\b)"
    r"|\[\^?\d\d?(?:, ?\d\d?)*\]"
)
_CITATIONS = regex.compile(rf"(?<![\p{{L}}\d])(?:{_CITATION})|\[\d\d?\]|^[\s#*]{{0,8}}\d\d?[.)] ")
_SPAN = regex.compile(
    r"\[\d\d?\]|(?<![\p{Ll}\p{Lu}\p{M}\d]_{0,4}|_(?=_))"
    rf"(?:{_CITATION}|(?P<code>{_CODE})|(?P<date>{_DATE})|(?P<number>{_NUMBER}|{_NUMBER_WORD})|(?P<name>{_NAME}))"
)
_OPENS = regex.compile(r"(?<=(?:^|[\n.!?:])[\s\"\u201c*_#>(\u2022\p{So}\p{Sk}\ufe0f\u200d-]{0,8})")
_LIST_NUMBER = regex.compile(r"(?<=(?:^|\n)[ \t#*]{0,8})\d\d?[.)] ")
_NAMES_A_SUBJECT = regex.compile(
    r"""(?:['\u2019]s)?(?:\Z|[.\n]|"\s*[,}\]]"""
    r"| (?:is|was|has|had|won|wrote|\p{Ll}+(?:s|ed) (?:it|them))\b)"
)
_ENDS_A_KEY = regex.compile(r'"\s*:(?<=(?:^|[{,\n])\s*"[^"]*"\s*:)')
_AFTER_A_KEY = regex.compile(r'(?<=":\s{0,4})\[')
_AMOUNT_OR_DATE = regex.compile(r"-?\d+|\d{4}-\d\d-\d\d")
_VALUE = regex.compile(r'"(?P<text>(?:[^"\\]|\\.)*)"(?P<key>\s*:)?|-?\d[\d.eE+-]*')
_ID = regex.compile(r"(?=\S*\d)[\w#-]+")


def without_citations(sentence: str) -> str:
    """With spaces for "[2]", "Source 2" and the number of a list's item, so offsets still hold."""

    def blank(match: "regex.Match[str]") -> str:
        return match[0] if _AFTER_A_KEY.match(sentence, match.start()) else " " * len(match[0])

    return _CITATIONS.sub(blank, sentence)


def opens_sentence(text: str, at: int) -> bool:
    """Whether a word here has its capital anyway."""
    return bool(_OPENS.match(text, at))


def find_spans(text: str, start: int = 0, end: int | None = None) -> Iterator[Span]:
    """Those that begin in this range, which must not begin inside one."""
    end = len(text) if end is None else end
    for match in _SPAN.finditer(text, start, end + 16):
        if match.start() >= end:
            return
        if _ENDS_A_KEY.match(text, match.end()):
            continue
        if match["name"]:
            if first := _first_word_of_name(text, match):
                yield Span(first[0], match.end(), "name")
        elif not _LIST_NUMBER.match(text, match.start()):
            kinds = (kind for kind in ("code", "date", "number") if match[kind])
            yield from (Span(*match.span(), kind) for kind in kinds)


def in_arguments(arguments: str) -> Iterator[Span]:
    """Those in the values of a tool call's JSON. A value with a digit and no space is one whole."""
    for match in _VALUE.finditer(arguments):
        start, end = match.span("text") if match["text"] is not None else match.span()
        if match["key"]:
            continue
        if match["text"] is None or _AMOUNT_OR_DATE.fullmatch(arguments, start, end):
            yield Span(start, end, "number")
        elif _ID.fullmatch(arguments, start, end):
            yield Span(start, end, "code")
        else:
            yield from (span.moved(start) for span in find_spans(arguments[start:end]))


def _first_word_of_name(text: str, match: "regex.Match[str]") -> tuple[int, int] | None:
    """A sentence's first word has its capital anyway, and so has "I"."""
    words = [
        (start, end)
        for start, end in match.spans("word")
        if not regex.fullmatch(r"I(?:['\u2019]\w+)?|AI", text[start:end])
    ]
    if not (words and opens_sentence(text, match.start())):
        return words[0] if words else None
    first = regex.split(r"['\u2019]", text[slice(*words[0])])[0].lower()
    if first in COMMON:
        return words[1] if len(words) > 1 else None
    return words[0] if len(words) > 1 or _NAMES_A_SUBJECT.match(text, match.end()) else None
