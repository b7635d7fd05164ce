"""Whether a text says an accepted answer, however either one spells words, numbers and dates."""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise

from anyascii import anyascii
from rapidfuzz import fuzz

from knowsteer_common import quantities
from knowsteer_common.quantities import MONTH, TOKEN, Number, numbers_in
from knowsteer_common.words import UNSPACED

_NORMAL_DATE = re.compile(rf" \d\d? (?:{MONTH}) (?:\d{{4}} )?")
_ROMAN_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_NUMERALS = {"x" * (n // 10) + _ROMAN_UNITS[n % 10]: str(n) for n in range(1, 40)}
_NUMERALS |= {"1st": "1", "2nd": "2"}
_SIGNS = {"°c": " celsius ", "°f": " fahrenheit ", "&": " and "}
# "US" is not "us".
_NEEDS_CAPITALS = re.compile(r"(?:[A-Z]\.?){1,3}|The Who|A[mst]|[BHMW]e|I[nst]|U[ps]")
# A reply may leave these out.
_FILLERS = {"a", "an", "and", "at", "by", "in", "of", "on", "sir", "to"}
_UNITS = {"degrees", "percent"}


@lru_cache(maxsize=4096)
def normal_form(text: str) -> str:
    """Lower-case ASCII words, a space apart. Numbers are digits, and a date is `12 march 1987`."""
    words = TOKEN.finditer(quantities.in_figures(re.sub(r"'s\b", "s", _ascii(text))))
    plain = (f"{Number.of(w).value.normalize():f}" if w["number"] else w[0] for w in words)
    return " ".join(word for word in plain if word != "the")


def _ascii(text: str) -> str:
    text = text.lower()
    for sign, word in _SIGNS.items():
        text = text.replace(sign, word)
    return text if text.isascii() else anyascii("".join(map(_spaced, text))).lower()


def _spaced(character: str) -> str:
    """Transliteration would spell out currency signs and emoji, and make 21/2 of 2½."""
    kind = unicodedata.category(character)
    return {"Sc": "$", "So": " ", "No": f" {character}"}.get(kind, character)


def is_number(word: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.]+", word))


def says(text: str, answer: str, *, question: str = "", entity: str | None = None) -> bool:
    wanted = normal_form(answer)
    if not wanted or re.search(f"[{UNSPACED}]", answer):  # Symbols, or a script with no spaces.
        return bool(answer.strip()) and answer.strip() in text
    if _NEEDS_CAPITALS.fullmatch(answer):
        letters = r"\.?".join(answer.removeprefix("The ").replace(".", ""))
        if not re.search(rf"\b{letters}\b", anyascii(text)):
            return wanted == normal_form(text)
    said = _without_echo(normal_form(text), wanted, normal_form(question), entity)
    forms = map(normal_form, quantities.in_each_century(answer))
    if any(_has_phrase(said, form) or _has_words(said, form) for form in forms):
        return True
    return is_number(wanted.removesuffix(" percent")) and _has_amount(
        *map(_ascii, (text, answer, question))
    )


def _has_amount(text: str, answer: str, question: str) -> bool:
    """The number rounded, as a percentage, or in the scale that the question asks for."""
    scale, asked = quantities.scale_asked(question), numbers_in(question)
    said = [number for number in numbers_in(text) if number not in asked]
    return any(
        accepted.agrees_with(number)
        for one in numbers_in(answer.removesuffix(".0"))  # pandas writes 1975 so.
        for accepted in (one, one._replace(scale=1 if one.scale == scale else one.scale * scale))
        for number in said
    )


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
