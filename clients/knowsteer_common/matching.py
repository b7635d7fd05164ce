"""Whether a text says an accepted answer, however either one spells words, numbers and dates."""

import re
import unicodedata
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise

from anyascii import anyascii
from dateutil import parser
from rapidfuzz import fuzz
from text_to_num import alpha2digit

_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
)
_MONTHS = "|".join(name.lower() for names in parser.parserinfo.MONTHS for name in names)
_DAY, _YEAR = r"(?:[0-2]?[1-9]|[123]0|31)(?:st|nd|rd|th)?(?!\w|[.,]\d\d?\b)", r"\d{4}\b"
_DATE = re.compile(
    rf"\b(?:{_DAY}[ -](?:of )?(?:{_MONTHS})\b|(?:{_MONTHS})\.? (?:the )?{_DAY})"
    rf"(?:\.?(?:,? of |, ?|[ -]){_YEAR})?|\b\d{{4}}-\d\d-\d\d\b|\b\d\d?/\d\d?/{_YEAR}"
)
_NORMAL_DATE = re.compile(rf" \d\d? (?:{_MONTHS}) (?:\d{{4}} )?")
_NO_YEAR = datetime(4, 1, 1)  # A leap year, for 29 February.
_WORD = re.compile(
    r"\d+0s\b|[12](?:st|nd)\b|[a-z][a-z\d]*"  # A decade is no year, and "first" is seldom a count.
    r"|(?P<number>(?:(?<![\w%-])-)?\d{1,24}(?:,\d{3}\b){0,7}(?:\.\d{1,24})?)(?:st|nd|rd|th)?"
    r"(?: (?P<scale>1(?:000){1,4})\b)?"
)
_ROMAN_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_NUMERALS = {"x" * (n // 10) + _ROMAN_UNITS[n % 10]: str(n) for n in range(1, 40)}
_NUMERALS |= {"1st": "1", "2nd": "2"}
_SIGNS = {"%": " percent ", "°c": " celsius ", "°f": " fahrenheit ", "&": " and "}
# "US" is not "us".
_NEEDS_CAPITALS = re.compile(r"(?:[A-Z]\.?){1,3}|The Who|A[mst]|[BHMW]e|I[nst]|U[ps]")
# A reply may leave these out.
_FILLERS = {"a", "an", "and", "at", "by", "in", "of", "on", "sir", "to"}
_UNITS = {"degrees", "percent"}


@lru_cache(maxsize=4096)
def normal_form(text: str) -> str:
    """Lower-case ASCII words, a space apart. Numbers are digits, and a date is `12 march 1987`."""
    text = " ".join(text.lower().split())
    for sign, word in _SIGNS.items():
        text = text.replace(sign, word)
    if not text.isascii():
        text = anyascii("".join(map(_spaced, text))).lower()
    text = re.sub(r"'s\b", "s", text)
    text = re.sub(r"(?<=[a-z])-(?=[a-z])|(?<=thousand),", " ", text)
    # These are no numbers, so a capital letter hides them from text2num. No word keeps it.
    text = re.sub(r"\b(?:(?:no|the|this|that|which) one|one(?= of\b)|o)\b", r"\g<0>X", text)
    # text2num's time grows with the square of a run of number words.
    text = re.sub(r"(?:\S+ *){1,200}", lambda words: alpha2digit(words[0], "en", 0), text)
    text = re.sub(r"\b(1[3-9]|20) ([1-9]\d)\b", r"\1\2", text)  # "nineteen eighty-four"
    text = re.sub(r"\b(?:minus|negative) (?=\d)", "-", _DATE.sub(_date, text))
    return " ".join(_word(match) for match in _WORD.finditer(text) if match[0] != "the")


def _spaced(character: str) -> str:
    """Transliteration would spell out currency signs and emoji, and make 21/2 of 2½."""
    return {"Sc": " ", "So": " ", "No": f" {character}"}.get(
        unicodedata.category(character), character
    )


def _date(match: re.Match[str]) -> str:
    try:
        date = parser.parse(match[0].replace("the ", "").replace(",", ", "), default=_NO_YEAR)
    except ValueError:
        return match[0]
    month = parser.parserinfo.MONTHS[date.month - 1][-1].lower()
    return f"{date.day} {month} {'' if date.year == _NO_YEAR.year else date.year}"


def _word(match: re.Match[str]) -> str:
    if not match["number"]:
        return match[0]
    value = Decimal(match["number"].replace(",", "")) * int(match["scale"] or 1)
    return f"{value.normalize():f}"


def is_number(word: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.]+", word))


def says(text: str, answer: str, *, question: str = "", entity: str | None = None) -> bool:
    wanted = normal_form(answer)
    if not wanted or _UNSPACED.search(answer):  # Symbols, or a script with no spaces.
        return bool(answer.strip()) and answer.strip() in text
    if _NEEDS_CAPITALS.fullmatch(answer):
        letters = r"\.?".join(answer.removeprefix("The ").replace(".", ""))
        if not re.search(rf"\b{letters}\b", anyascii(text)):
            return wanted == normal_form(text)
    said = _without_echo(normal_form(text), wanted, normal_form(question), entity)
    return _has_phrase(said, wanted) or _has_words(said, wanted)


def _has_phrase(said: str, wanted: str) -> bool:
    """Spacing is free, as in "Spider-Man" and "J. K. Rowling", but not inside a number."""
    if wanted.replace(" ", "") not in said.replace(" ", ""):
        return False
    pattern = " ?".join(map(re.escape, re.findall(r"[-\d.]+(?: [-\d.]+)*s?|\S", wanted)))
    return bool(re.search(rf"(?<!\S){pattern}(?!\S)", said))


def _has_words(said: str, wanted: str) -> bool:
    """Every word in any order, except that a number stays with the word that it belongs to."""
    words, needed = said.split(), wanted.split()
    initials = {word for word in needed[1:-1] if len(word) == 1 and word.isalpha()}
    optional = (_FILLERS - {needed[-1]}) | _UNITS | (initials - _NUMERALS.keys())
    required = {*needed} - optional or {*needed}
    for pair in pairwise(needed):
        for side, numeral in enumerate(pair):
            if is_number(value := _NUMERALS.get(numeral, numeral)):
                beside = (p[side] for p in pairwise(words) if p[1 - side] == pair[1 - side])
                values = {*filter(is_number, (_NUMERALS.get(word, word) for word in beside))}
                if value in values:
                    required.discard(numeral)
                elif values:
                    return False
    if not all(_has_word(words, word) for word in required):
        return False
    return all(date in f" {said} " for date in _NORMAL_DATE.findall(f" {wanted} "))


def _has_word(words: list[str], wanted: str) -> bool:
    """A plural or a possessive passes, and so does a slip in the spelling of a long word."""
    if wanted in words:
        return True
    if value := _NUMERALS.get(wanted):
        return not {value, f"{value}st", f"{value}nd"}.isdisjoint(words)
    if len(wanted) < 4 or not wanted.isalpha():
        return False
    if len(wanted) < 8:
        return wanted + "s" in words
    stem = wanted.removesuffix("s")
    alike = (w for w in words if w[0] == stem[0] and w.removesuffix("s").endswith(stem[-1]))
    return any(fuzz.ratio(word, wanted) > 90 for word in alike)


def _without_echo(said: str, wanted: str, asked: str, entity: str | None) -> str:
    """ "The capital of Luxembourg is Paris" must not pass for naming Luxembourg."""
    if f" {wanted} " in f" {asked} " and " or " not in asked:
        echo = wanted
    elif entity and not _has_phrase(said, wanted):
        echo = normal_form(entity)
    else:
        return said
    others = {word for word in asked.split() if len(word) > 3} - {*echo.split()}
    if others.isdisjoint(said.split()):
        return said
    return re.sub(rf"(?<!\S)(?<!\bis )(?<!\bwas ){re.escape(echo)}s?(?!\S)", "", said, count=1)
