"""What a prompt gives the model to answer from: documents, tool results, and what was said to it.

The assistant's own turns are never evidence. No field says which sentence of a message is the
question, so that is a guess. The heads that use it are fitted on the same guess.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from json import dumps
from math import log
from typing import Any, Literal, NamedTuple

import regex

from knowsteer.models.documents import has_results
from knowsteer.scoring.words import (
    Words,
    content,
    language_of,
    stems,
    unescaped,
    values_in,
    words_of,
)
from knowsteer.steering.prompt import Message, message_text
from knowsteer_common.sentences import sentences, trimmed
from knowsteer_common.spec import Document

_LABEL = regex.compile(r"\W*(?:question|query|q)\W*:", regex.IGNORECASE)
_ASKS = regex.compile(r'[?\uff1f]["\s]{0,4}$')
_OFFERED = regex.compile(r'"(?:enum|default)": (\[[^\]]*+\]|"[^"]*+"|[-\d.]+)')
_HEADING = regex.compile(r"#|[^.!]{1,60}$|.*[?:]\W*$")
_SEARCHED = 20_000  # Characters at each end of a message in which the question is sought.
_SAMPLED = 2000  # Characters that show the evidence's language.


class Passage(NamedTuple):
    """One sentence of the evidence."""

    kind: Literal["document", "message"]
    number: int
    start: int
    end: int
    text: str
    words: Words
    heading: Words  # Those of the heading, or of the question in a list, that it stands under.
    values: Words  # The `offered` of each.

    def source(self) -> dict[str, Any]:
        return {self.kind: self.number, "start": self.start, "end": self.end, "text": self.text}


@dataclass(frozen=True)
class Evidence:
    asked: str  # The question.
    asked_before: str  # The user's other questions.
    passages: Sequence[Passage]
    labels: str  # The documents' titles and other keys.
    has_turns: bool  # Whether there are earlier turns or the results of tools.
    language: str
    grounded: bool | None  # Whether answers must keep to it. None leaves that to a probe.
    choices: str  # The values that the tools' own schemas offer, folded.

    @staticmethod
    def of_chat(
        messages: Sequence[Message],
        documents: Sequence[Document] = (),
        grounded: bool | None = None,
        tools: Any = None,
    ) -> "Evidence":
        """`messages` end before the answer."""
        roles, texts = [m.get("role") for m in messages], [*map(message_text, messages)]
        last = len(roles) - 1 - roles[::-1].index("user") if "user" in roles else None
        question = (0, 0) if last is None else _question_in(texts[last])
        said = [
            text[: question[0]] + text[question[1] :] if number == last else text
            for number, text in enumerate(texts)
            if roles[number] != "assistant"
        ]
        # Without the question, which may be in another language than the documents.
        language = language_of(
            max([each.text for each in documents] or said or [""], key=len)[:_SAMPLED]
        )

        passages = [
            passage
            for number, document in enumerate(documents)
            for passage in _passages("document", number, document.text, language)
        ]
        questions = []
        for number, (role, text) in enumerate(zip(roles, texts, strict=True)):
            first, stop = question if number == last else (0, 0)
            for each in () if role == "assistant" else _passages("message", number, text, language):
                if first <= each.start < stop:
                    continue
                # "Is it five years?" does not say that it is.
                if role == "user" and _ASKS.search(each.text):
                    questions.append(each.text)
                else:
                    passages.append(each)
        if grounded is None and (documents or has_results(messages)):
            grounded = True
        return Evidence(
            "" if last is None else texts[last][slice(*question)],
            "\n".join(questions),
            passages,
            "\n".join(str(value) for each in documents for key, value in each if key != "text"),
            sum(role not in ("system", "developer") for role in roles) > 1,
            language,
            grounded,
            " ".join(_OFFERED.findall(dumps(tools, ensure_ascii=False))).casefold(),
        )

    @staticmethod
    def of_text(prompt: str, grounded: bool | None = None) -> "Evidence":
        return Evidence.of_chat([{"role": "user", "content": prompt}], (), grounded)

    @cached_property
    def question(self) -> Words:
        return words_of(self.asked)

    @cached_property
    def words(self) -> Words:
        """Without the last question's."""
        return words_of(f"{self.labels}\n{self.asked_before}").union(
            *(each.words for each in self.passages)
        )

    @cached_property
    def values(self) -> Words:
        labelled = (value.offered for value in values_in(self.labels, self.language))
        return Words().union(*labelled, *(each.values for each in self.passages))

    @cached_property
    def asked_values(self) -> Words:
        asked = values_in(f"{self.asked_before}\n{self.asked}", self.language, given=True)
        return Words().union(*(value.offered for value in asked))

    @cached_property
    def folded(self) -> str:
        """All of it, in which to seek an address or a code."""
        texts = self.asked, self.asked_before, self.labels, *(each.text for each in self.passages)
        return unescaped("\n".join(texts)).casefold()

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        holders = defaultdict(list)
        for index, passage in enumerate(self.passages):
            for key in content(passage.words) | passage.values:
                holders[key].append(index)
        return holders

    def weight(self, key: str) -> float:
        """Of a word or a value. One that few passages have says more."""
        return log(1 + (len(self.passages) + 1) / max(len(self._holders.get(key, ())), 1))

    def holding(self, keys: Words, most: int = 64) -> list[Passage]:
        """Those with the rarest keys, so a sentence costs the same however long the evidence is."""
        found: dict[int, None] = {}
        for key in sorted(keys, key=lambda key: (-self.weight(key), key)):
            found |= dict.fromkeys(self._holders.get(key, [])[: most - len(found)])
        return [self.passages[index] for index in sorted(found)]


def _passages(
    kind: Literal["document", "message"], number: int, text: str, language: str
) -> Iterator[Passage]:
    heading = Words()
    for bounds in sentences(text):
        start, end = trimmed(text, *bounds)
        if content(words := words_of(read := unescaped(said := text[start:end]))):
            values = values_in(read, language, given=True)
            offered = Words().union(*(value.offered for value in values))
            yield Passage(kind, number, start, end, said, words, heading, offered)
            if _HEADING.match(said) and not said.startswith(("-", "* ", "|", '"')):
                heading = content(words)


def _question_in(message: str) -> tuple[int, int]:
    """Where the question lies.

    It is the last sentence that is labelled as one, else the one with a question mark that is
    nearest to an end of the message, else the shorter of the first and the last.
    """
    bounds = [
        (start, end)
        for start, end in sentences(message)
        if (start < _SEARCHED or end > len(message) - _SEARCHED)
        and len(stems(message[start:end])) > 1
    ]
    if not bounds:
        return 0, len(message)
    labelled = [each for each in bounds if _LABEL.match(message, *each)]
    marked = [each for each in reversed(bounds) if _ASKS.search(message[slice(*each)])]
    if labelled:
        return labelled[-1]
    if marked:
        return min(marked, key=lambda each: min(each[0], len(message) - each[1]))
    return min(bounds[-1], bounds[0], key=lambda each: each[1] - each[0])
