import random

import pytest

from knowsteer.scoring.spans import find_spans, sentence_end, sentences, settled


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
    "É",
    "年",
    "。",
    "**",
    "(",
]


@pytest.mark.parametrize("seed", range(4))
def test_a_text_read_as_it_grows_has_the_same_spans_and_sentences(seed):
    rng = random.Random(seed)
    for _ in range(100):
        text = "".join(rng.choice(WORDS) + rng.choice([" ", " ", ""]) for _ in range(25))
        spans, ends, done, start = [], [], 0, 0
        for length in range(len(text) + 1):
            upto = settled(text[:length], done)
            spans += find_spans(text[:length], done, upto)
            done = upto
            while end := sentence_end(text[:length], start):
                ends.append(start := end)
        assert [*spans, *find_spans(text, done)] == [*find_spans(text)], text
        assert {*ends, len(text)} == {end for _, end in sentences(text)}, text
        by_sentence = [span for each in sentences(text) for span in find_spans(text, *each)]
        assert by_sentence == [*find_spans(text)], text
