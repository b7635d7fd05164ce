"""Reading dates and numbers, however they are written. dateutil and text2num do the parsing."""

import re
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from dateutil import parser
from text_to_num import alpha2digit

MONTH = "|".join(name.lower() for names in parser.parserinfo.MONTHS for name in names)
_DAY, _YEAR = r"(?:[0-2]?[1-9]|[123]0|31)(?:st|nd|rd|th)?(?!\w|[.,]\d\d?\b)", r"\d{4}\b"
_DATE = re.compile(
    rf"\b(?:{_DAY}[ /.-](?:of )?(?:{MONTH})\b|(?:{MONTH})(?:\.? (?:the )?|-){_DAY})"
    rf"(?:\.?(?:,? of |, ?|[ /-]|(?<=\.)){_YEAR})?"
    rf"|\b\d{{4}}([/.-])\d\d?\1\d\d?\b|\b\d\d?([/.-])\d\d?\2{_YEAR}"
    rf"|\b(?:{MONTH})\.?[ -]{_YEAR}"
)
_SHORT_YEAR = re.compile(
    rf"(?<![\d./-])(\d\d?(?:-(?:{MONTH})-|/\d\d?/|\.\d\d\.))(\d\d)\b(?![/.]\d)", re.IGNORECASE
)
# What databases and spreadsheets put after a date that has no time.
_MIDNIGHT = re.compile(
    r"(?<=\d)[t ](?:00?:00(?::00[.0]*)?(?:z| utc|[+-][\d:]+)?|12:00:00 am)(?!\d)"
)
_NO_YEAR = datetime(4, 1, 1)  # A leap year, for 29 February.
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SHORT_SCALES = {"k": "thousand", "m": "million", "b": "billion", "t": "trillion"}
# A word, or else a number. FY2019 and a decade are no years, and "first" is seldom a count.
TOKEN = re.compile(
    r"\d+0s\b|[12](?:st|nd)\b|[a-z][a-z\d]*"
    r"|(?P<number>(?:(?<![\w%-])-)?\d{1,24}(?:,\d{3}\b){0,7}(?:\.\d{1,24})?(?:e[+-]\d\d\b)?)"
    r"(?:st|nd|rd|th)?(?: (?P<scale>1(?:000){1,4})\b)?(?P<percent>(?= percent\b))?"
)


class Number(NamedTuple):
    digits: Decimal  # As written, so 8.70 is more exact than 8.7.
    scale: int = 1
    percent: bool = False

    @classmethod
    def of(cls, match: re.Match[str]) -> "Number":
        digits = Decimal(match["number"].replace(",", ""))
        return cls(digits, int(match["scale"] or 1), match["percent"] is not None)

    @property
    def value(self) -> Decimal:
        return self.digits * self.scale

    @property
    def whole(self) -> bool:
        return self.digits == int(self.digits)

    def agrees_with(self, said: "Number") -> bool:
        """Whether the two are equal, or one with three digits or more is the other rounded."""
        one, other = self._beside(said), said._beside(self)
        coarser = max(one, other, key=Number._step)
        # Whoever accepts 0.02 has chosen how far to round.
        may_round = len(coarser.digits.as_tuple().digits) >= 3 or (coarser is one and not one.whole)
        return abs(one.value - other.value) <= (coarser._step() / 2 if may_round else 0)

    def _beside(self, other: "Number") -> "Number":
        """65.4% is 0.654, but 100% is seldom meant as 1."""
        as_share = self.percent and not other.percent and not other.whole
        return Number(self.digits.scaleb(-2)) if as_share else self

    def _step(self) -> Decimal:
        return Decimal(self.scale).scaleb(int(self.digits.as_tuple().exponent))


def in_figures(text: str) -> str:
    """Lower-case text, with numbers in digits and each date as `12 march 1987`."""
    text = " ".join(text.lower().replace("%", " percent ").replace("\u2212", "-").split())
    # 5m could be metres, but $5m and 5mn could not.
    text = re.sub(r"([$£€] ?[\d.,]*\d|\d(?= ?[mbt]n\b)) ?([kmbt])[mn]?\b", _with_scale, text)
    text = re.sub(r"(?<=[a-z])-(?=[a-z])|(?<=thousand),", " ", re.sub("-[$£€]", "-", text))
    # These are no numbers, so a capital letter hides them from text2num.
    text = re.sub(r"\b(?:(?:no|the|this|that|which) one|one(?= of\b)|o)\b", r"\g<0>X", text)
    # text2num's time grows with the square of a run of number words.
    text = re.sub(r"(?:\S+ *){1,200}", lambda words: alpha2digit(words[0], "en", 0), text)
    text = re.sub(r"(?<=\d )trillion", str(10**12), re.sub(r"(?<![^ $(])\.(?=\d)", "0.", text))
    text = re.sub(r"\b(1[3-9]|20) ([1-9]\d)\b", r"\1\2", text)  # "nineteen eighty-four"
    text = re.sub(r"(?<=\d)t(?=\d\d:)", " ", _MIDNIGHT.sub("", text.replace("X", "")))
    # As spreadsheets do, take the years 00 to 29 for this century's.
    text = _SHORT_YEAR.sub(lambda date: f"{date[1]}{19 + (date[2] < '30')}{date[2]}", text)
    return re.sub(r"\b(?:minus|negative) (?=\d)", "-", _DATE.sub(_date, text))


def _with_scale(match: re.Match[str]) -> str:
    return f"{match[1]} {_SHORT_SCALES[match[2]]}"


def _date(match: re.Match[str]) -> str:
    """The month comes first in 3/12/1987, and the day in 3.12.1987."""
    written = match[0].replace("the ", "").replace(",", ", ")
    try:
        date = parser.parse(written, default=_NO_YEAR, dayfirst=match[2] == ".")
    except ValueError:
        return match[0]
    month = parser.parserinfo.MONTHS[date.month - 1][-1].lower()
    day = f"{date.day} " if re.search(r"(?<!\d)\d\d?(?!\d)", written) else ""
    return f"{day}{month} {'' if date.year == _NO_YEAR.year else date.year}"


def in_each_century(text: str) -> set[str]:
    """23-Nov-19 has lost its century."""
    return {_SHORT_YEAR.sub(rf"\g<1>{century}\2", text) for century in (18, 19, 20)}


def numbers_in(text: str) -> list[Number]:
    return [Number.of(match) for match in TOKEN.finditer(in_figures(text)) if match["number"]]


def scale_asked(question: str) -> int:
    """A million for "What were sales, in millions of dollars?", and 1 if it names no scale."""
    unit = r"(?:\b(?:in|many)\b(?: (?:units of|usd|eur|gbp))?|\((?:usd|eur|gbp)?)[ $£€]*"
    found = re.search(rf"{unit}({'|'.join(_SCALES)})", question.lower())
    return _SCALES[found[1]] if found else 1
