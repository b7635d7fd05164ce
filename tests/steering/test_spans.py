import random

import pytest

from knowsteer.scoring.spans import find_spans
from knowsteer_common.sentences import LONGEST, sentence_end, sentences


def found(text, *bounds):
    return [text[span.start : span.end] for span in find_spans(text, *bounds)]


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("It is a 1975 film by Roman Polanski.", ["1975", "Roman Polanski"]),
        ("The author is J. K. Rowling, of the U.S. Army.", ["J. K. Rowling", "U.S. Army"]),
        ("In France, Leonardo da Vinci met O'Brien.", ["France", "Leonardo da Vinci", "O'Brien"]),
        ("He was born on March 3, 1879, or 4th of May.", ["March 3, 1879", "4th of May"]),
        ("It costs $3.5 million, or 1,200 euros, or 5%.", ["$3.5 million", "1,200", "5%"]),
        ("You have thirty days, and one chance.", ["thirty"]),
        (
            "Call `undo()` or sdk.refund_all for help@shop.example.",
            ["undo()", "sdk.refund_all", "help@shop.example"],
        ),
        ("1. Paris\n2. Rome is old.", ["Paris", "Rome"]),
        ("Paris.", ["Paris"]),
        ("42.", ["42"]),
        ("Kowalski directs it, for __90__ people on a nine-day trip.", ["Kowalski", "90", "nine"]),
        ("According to Document 2, it is in Leeds [Source 3] [4].", ["Leeds"]),
        ("🦈 It is in France. ⚠️ This is all.\n• They left.", ["France"]),
        ("Remember that I'm an AI. However, I can try. It's fine.", []),
        ("It was by Émile Zola and Лев Толстой.", ["Émile Zola", "Лев Толстой"]),
        ("他生于1985年。", ["1985"]),
    ],
)
def test_names_numbers_and_dates_are_found(text, spans):
    assert found(text) == spans


@pytest.mark.parametrize(
    "parts",
    [
        ["It costs 3.5 euros.", " Dr. No paid."],
        ['He sang "Help!" twice.', " Did he?", " Yes."],
        ["A list:", "\n\n1. One", "\n2. Two.", "\n"],
        ["一。", "二。"],
        ["It is approx. 180 km long.", " It opened on Sept. 4 as No. 5."],
        [
            "No.",
            " Acme Inc. Europe opens at 9 a.m. Monday to Friday.",
            " Ask Acme Inc.",
            " They know.",
        ],
        ["It is in the U.S.", " The U.S. Army and J. A. Smith, e.g., are there."],
        ["It costs $5.", " 10 are left.[1]", " Hurry."],
    ],
)
def test_sentences_end_where_a_reader_would_say(parts):
    text = "".join(parts)
    assert [text[start:end] for start, end in sentences(text)] == parts


WORDS = [
    "the",
    "of",
    "de",
    "and",
    "is",
    "was",
    "an",
    "in",
    ".",
    ".",
    ",",
    "!",
    "?",
    "\n",
    "\n\n",
    "`",
    '"',
    "'s",
    "-",
    "1",
    "2.",
    "3.5",
    "1975",
    "May",
    "March",
    "J.",
    "Dr.",
    "U.S.",
    "The",
    "In",
    "Paris",
    "Anna",
    "Lee",
    "I",
    "two",
    "million",
    "$",
    "%",
    "a_b",
    "x.com",
    "@",
    "e.g.",
    "Inc.",
    "No.",
    "[1]",
    "É",
    "年",
    "。",
    "**",
    "(",
]


@pytest.mark.parametrize("seed", range(4))
def test_a_text_read_as_it_grows_has_the_same_sentences(seed):
    rng = random.Random(seed)
    for _ in range(100):
        text = "".join(rng.choice(WORDS) + rng.choice([" ", " ", ""]) for _ in range(25))
        ends, start = [], 0
        for length in range(len(text) + 1):
            while end := sentence_end(text[:length], start):
                ends.append(start := end)
        assert {*ends, len(text)} == {end for _, end in sentences(text)}, text


def test_text_with_no_end_is_cut_between_words():
    text = "one more word " * 100
    parts = [text[start:end] for start, end in sentences(text)]
    assert "".join(parts) == text
    assert all(len(part) <= LONGEST and part[0] in "o " for part in parts)
