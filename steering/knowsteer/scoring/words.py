"""A text's words and values, in forms that are equal however they were written."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple

import regex
from text_to_num import alpha2digit, text2num

from knowsteer.scoring.vocabulary import COMMON, NEGATIONS, NUMBERS
from knowsteer_common.quantities import MONTH, TOKEN, Number, in_figures

Words = frozenset[str]
_WORD = regex.compile(r"\d+(?:[.,]\d+)*|\p{Han}|\p{L}+")
_ITEM = 3  # Words. A clause that is no longer may be an item in a list of subjects.
_STEM = 6  # Letters that two forms of a word must share.
_ESCAPE = re.compile(r"\\(?:u(?![dD][89a-fA-F])([0-9a-fA-F]{4})|[nrt])")
_HUMP = re.compile(r"(?<=[a-z]{3})(?=[A-Z])")  # As in the keys of JSON.
_CLAUSE_END = re.compile(r"[,;(){}|](?!\d)|\s[-\u2013\u2014]\s|\b(?:but|and|unless|so|although)\b")
_DENIALS = NEGATIONS - {"least"} | {
    "non",
    "false",
    "null",
    "silent",
    "unable",
    "unavailable",
    "excluded",
}

_MAY_COUNT = re.compile(
    rf"\d|\b(?:one|noon|midday|midnight|twice|once|dozen|fortnight|{'|'.join(NUMBERS)})\b"
    r"|\ban? (?:full|year|month|week|day|night|hour|minute|hundred|thousand|million)",
    re.IGNORECASE,
)
_TIME = re.compile(
    r"(?<![\d:.,])(\d\d?)(?::(\d\d?)(?::\d\d)?|\.(\d\d)(?= ?[ap]\.?m\b))?(?: ?([ap])\.?m\b)?"
)
# Each in months or in seconds.
_SPANS = {"year": (12, "mo"), "month": (1, "mo"), "week": (604_800, "s"), "day": (86_400, "s")}
_SPANS |= {"hour": (3600, "s"), "minute": (60, "s"), "second": (1, "s"), "night": (86_400, "s")}
_UNIT = re.compile(rf"[ -](?:(?!per |a |an |each |every )[a-z]+ )?({'|'.join(_SPANS)})s?\b")
_ONE_UNIT = re.compile(rf"\b(?<!half )an?(?= (?:full )?(?:{'|'.join(_SPANS)})\b(?! and a))")
_LASTS = regex.compile(r"(?<=\b(?:for|within|after|up to|least|lasts?|takes?|have|is) )")
_MONEY_BEFORE = regex.compile(r"(?<=(?:\p{Sc}|\b(?:usd|eur|gbp)) ?)")
_MONEY_AFTER = regex.compile(r" ?(?:\p{Sc}|dollar|euro|pound|usd|eur\b|gbp)")
_CENTS = re.compile(r" ?(?:cents?|pence|p)\b(?!\.m)")
_JOINED = re.compile(r"[^\d\s],\d|\d,[^\d\s]|\[\d+,\d")
_OF_MONTH = re.compile(rf" ({MONTH})\b")
_COUNTS_SOMETHING = re.compile(r" (?!(?:to|and|or|in|on|at|for|of|is|if|when|per)\b)[a-z]")
# These are checked as part of a value, so they are no new words.
OF_VALUES = f"""{" ".join(_SPANS)} {MONTH} am pm m p c f percent thousand million
    dollar euro pound cent usd eur gbp"""
_IN_WORDS = {"noon": "12:00", "midday": "12:00", "midnight": "0:00", "fortnight": "2 weeks"}
_IN_WORDS |= {"half an hour": "30 minutes", "twice": "2", "once": "1", "dozen": "12"}
_SPELT = re.compile(rf"\b(?:{'|'.join(_IN_WORDS)})\b")
_COUNTED_IN = ("de", "es", "fr", "it", "nl", "pt")  # Beside English, text2num reads these.
# Among all that py3langid knows, a short sentence is often taken for a small neighbour of its own.
_LANGUAGES = (
    "en de es fr it nl pt sv da fi pl cs ro hu tr el ru uk ar he fa hi bn zh ja ko vi th id"
)
_CAPITALISED = regex.compile(r"\b\p{Lu}\w*+(?!(?<=(?:^|[.!?])\W{0,4}\w+) \p{Ll})")  # Not "It is".
_SURE = 10  # How much likelier than the documents' language another one must be.


def words_of(text: str) -> Words:
    return frozenset(stems(text))


def unescaped(text: str) -> str:
    """A tool's result is often JSON, with its escapes."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)


def stems(text: str) -> list[str]:
    """Without letter case, accents, endings or a number's commas, and with "two" as "2"."""
    plain = _HUMP.sub(" ", text).casefold().replace("\u2019", "'").replace("n't", " not")
    if not plain.isascii():
        plain = regex.sub(r"\p{M}", "", unicodedata.normalize("NFKD", plain))
    return [*map(_stem, _WORD.findall(plain))]


@lru_cache(2**14)
def _stem(word: str) -> str:
    if word in NUMBERS:
        return str(text2num(word, "en"))
    if word[0].isdigit():
        return word.replace(",", "")
    if word in COMMON or word in _DENIALS:
        return word
    stem = regex.sub(r"(?<=...)(?:ie[sd]|e[sd]?|(?<!s)s|ing|y)$", "", word)[:_STEM]
    return f"{stem}e" if stem in COMMON or stem in _DENIALS else stem  # A "note" is no "not".


def holds_whole(folded: str, text: str) -> bool:
    """Whether it is there letter for letter, and not as part of a longer word."""
    return bool(re.search(rf"(?<![^\W_]){re.escape(text.casefold())}(?![^\W_])", folded))


def content(words: Words) -> Words:
    return words - COMMON


def clauses(text: str) -> list[str]:
    return _CLAUSE_END.split(text)


@lru_cache(1024)
def polarities(text: str) -> tuple[Words, Words]:
    """The words that lie only in clauses with no "not", and those that lie only in the others."""
    found, listed = list[Words](), Words()
    for clause in reversed(clauses(text)):  # In "Ropes, hats and bags are not", all three are not.
        own = words_of(clause)
        is_item = len(clause.split()) <= _ITEM and ":" not in clause and not denies(own)
        found.append(listed := own | listed if is_item else own)
    said, denied = (Words().union(*(w for w in found if denies(w) is x)) for x in (False, True))
    return content(said - denied), content(denied - said) - _DENIALS


def declines(text: str) -> bool:
    """Whether it says that something is not told. "It says that it is not" does not."""
    said = stems(text)
    return "silent" in said or any(
        denies(frozenset(said[max(at - 5, 0) : at]))
        or said[at + 1 : at + 2] in (["no"], ["nothing"])
        for at, word in enumerate(said)
        if word in _OF_TELLING
    )


def denies(words: Words) -> bool:
    return not words.isdisjoint(_DENIALS)


class Value(NamedTuple):
    """A number as it is written, and the sum, date, time or length of time that it stands for."""

    number: str
    means: Words = frozenset()
    bare: bool = False  # Nothing beside it says what it counts, as in a table or in JSON.

    @property
    def kind(self) -> str:
        """Two values of one kind can be mistaken for each other."""
        return min((each.lstrip("-.:0123456789 ")[:2] for each in self.means), default="")

    @property
    def offered(self) -> Words:
        """What a document that has it can support. "30 days" supports "30", but not "30 years"."""
        return self.means | {self.number} | ({f"bare {self.number}"} if self.bare else set())

    @property
    def wanted(self) -> Words:
        """Any one of these supports it."""
        return self.means | {f"bare {self.number}"} if self.means else frozenset([self.number])


def values_in(text: str, language: str = "en", *, given: bool = False) -> list[Value]:
    """In a text that is `given` as evidence, "a year" counts too."""
    if language in _COUNTED_IN:
        text = alpha2digit(re.sub(r"(?<=\d)[. ](?=\d{3}\b)", "", text), language, 2)
        text = re.sub(r"(?<=\d),(?=\d\d?\b)", ".", text)
        text = re.sub(r"\b(\d\d?) ?(?:h|uhr|uur)(?: ?(\d\d))?\b", _as_time, text.lower())
    elif not _MAY_COUNT.search(text):
        return []
    text = re.sub(r"[_*]", " ", text.lower())
    if given:
        text = _SPELT.sub(lambda word: _IN_WORDS[word[0]], _ONE_UNIT.sub("1", text))
    else:  # "One" is seldom a count, and "$5 a month" has no length of time.
        text = _ONE_UNIT.sub(lambda a: "1" if _LASTS.match(a.string, a.start()) else a[0], text)
        text = re.sub(rf"(?<!-)\bone\b(?!{_UNIT.pattern}| hundred| thousand| [mb]illion)", "", text)
    times = list[Value]()
    text = _TIME.sub(lambda match: _take_time(match, times), in_figures(text))
    # In a row of CSV or a compact list, "12,250" may be two numbers.
    apart = _numbers(text.replace(",", ", ")) if given and _JOINED.search(text) else ()
    return [*times, *_numbers(text), *apart]


def _as_time(match: re.Match[str]) -> str:
    return f"{match[1]}:{match[2] or '00'}"


def _take_time(match: re.Match[str], times: list[Value]) -> str:
    hour, minutes, half = int(match[1]), match[2] or match[3], match[4]
    if not (minutes or half) or hour > 24:
        return match[0]
    hours = {hour % 12 + 12 * (half == "p")} if half else {hour % 24}
    if not half and 0 < hour < 12 and not match[1].startswith("0"):
        hours.add(hour + 12)
    means = frozenset(f"at {each}:{int(minutes or 0)}" for each in hours)
    times.append(Value(f"{hour}.{minutes}" if int(minutes or 0) else str(hour), means))
    return " "


def _numbers(text: str) -> Iterator[Value]:
    for match in TOKEN.finditer(text):
        if not match["number"]:
            continue
        number, end, means = _plain(amount := Number.of(match).value), match.end(), None
        if _MONEY_BEFORE.match(text, match.start()) or _MONEY_AFTER.match(text, end):
            means = f"{number} in money"
        elif _CENTS.match(text, end):
            means = f"{_plain(amount / 100)} in money"
        elif match["percent"] is not None:
            means = f"{number} percent"
        elif month := _OF_MONTH.match(text, end):
            means = f"{number} {month[1]}"
        elif unit := _UNIT.match(text, end):
            means = f"{_plain(amount * _SPANS[unit[1]][0])} {_SPANS[unit[1]][1]}"
        bare = not means and not _COUNTS_SOMETHING.match(text, end)
        yield Value(number, frozenset([means] if means else []), bare)


def _plain(amount: Decimal) -> str:
    return f"{amount.normalize():f}"


def language_of(text: str, expected: str = "en", asked: str = "") -> str:
    """`expected`, unless the text is plainly in another. Names and figures tell nothing.

    With no other words, it is in the language of the question that was `asked`.
    """
    text = _CAPITALISED.sub("", text)
    if not regex.search(r"\p{Ll}{2}|\p{Lo}", text):
        return language_of(asked, expected) if asked else expected
    ranked = _identifier().rank(text)
    best, chance = ranked[0]
    return best if chance > _SURE * dict(ranked)[expected] else expected


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # It takes most of a second.

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(_LANGUAGES.split())
    return identifier


_OF_TELLING = words_of(
    "mention say said state specify list explain identify describe indicate information details "
    "know find found sure"
)
