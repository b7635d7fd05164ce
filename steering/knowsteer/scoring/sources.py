"""What a prompt gives the model to answer from: a question, and perhaps documents or earlier turns.

No field says which part of a message is which, so this is a guess from its sentences. The heads
that use it are fitted on the same guess.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import regex
from text_to_num import text2num

from knowsteer.scoring.spans import sentences
from knowsteer.scoring.vocabulary import COMMON, NEGATIONS, NUMBERS
from knowsteer.steering.prompt import Message, message_text

_WORD = regex.compile(r"\d+(?:[.,]\d+)*|\p{Han}|[\p{L}_]+")
_LABEL = regex.compile(r"\W*(?:question|query|q|user|customer)\W*:", regex.IGNORECASE)
_STEM = 6  # Letters that two forms of a word must share.
_SEARCHED = 20_000  # Characters at each end of a message in which the question is sought.
Words = frozenset[str]


def words_of(text: str) -> Words:
    """Without letter case, accents, endings or a number's commas, and with "two" as "2"."""
    plain = regex.sub(r"\p{M}", "", unicodedata.normalize("NFKD", text.casefold()))
    return frozenset(map(_stem, set(_WORD.findall(plain.replace("n't", " not")))))


def _stem(word: str) -> str:
    if word in NUMBERS:
        return str(text2num(word, "en"))
    if word[0].isdigit():
        return word.replace(",", "")
    return word if word in COMMON else regex.sub(r"(?<=...)(?:s|ed|ing)$", "", word)[:_STEM]


def content(words: Words) -> Words:
    return words - COMMON


@dataclass(frozen=True)
class Sources:
    question: Words
    statements: tuple[Words, ...]  # Each other sentence of the prompt.
    has_turns: bool  # Whether there are earlier turns or the results of tools.
    offers_choice: bool  # "A or B?" holds its own answer.

    @staticmethod
    def of_chat(messages: Sequence[Message]) -> "Sources":
        """`messages` end before the answer."""
        roles, texts = [m.get("role") for m in messages], [*map(message_text, messages)]
        asked = texts.pop(len(roles) - 1 - roles[::-1].index("user")) if "user" in roles else ""
        question, before, after = _split(asked)
        said = [
            text[start:end] for text in (*texts, before, after) for start, end in sentences(text)
        ]
        return Sources(
            words_of(question),
            tuple(filter(content, map(words_of, said))),
            has_turns=sum(role not in ("system", "developer") for role in roles) > 1,
            offers_choice=" or " in question,
        )

    @staticmethod
    def of_text(prompt: str) -> "Sources":
        return Sources.of_chat([{"role": "user", "content": prompt}])

    def nearest(self) -> Words:
        """The statement that shares the most with the question."""
        asked = content(self.question)
        return max(self.statements, key=lambda each: len(each & asked), default=frozenset())

    def negates_alone(self) -> bool:
        """Whether only one of the question and its nearest statement has a "not"."""
        return self.question.isdisjoint(NEGATIONS) != self.nearest().isdisjoint(NEGATIONS)


def _split(message: str) -> tuple[str, str, str]:
    """The question, and what comes before and after it.

    It is the last sentence that is labelled as one, else the one with a question mark that is
    nearest to an end of the message, else the shorter of the first and the last.
    """
    bounds = [
        (start, end)
        for start, end in sentences(message)
        if (start < _SEARCHED or end > len(message) - _SEARCHED)
        and len(message[start:end].split()) > 1
    ]
    if not bounds:
        return message, "", ""
    labelled = [each for each in bounds if _LABEL.match(message, *each)]
    marked = [each for each in reversed(bounds) if message[slice(*each)].rstrip(' "').endswith("?")]
    if labelled:
        start, end = labelled[-1]
    elif marked:
        start, end = min(marked, key=lambda each: min(each[0], len(message) - each[1]))
    else:
        start, end = min(bounds[-1], bounds[0], key=lambda each: each[1] - each[0])
    return message[start:end], message[:start], message[end:]
