"""Where in `content` the answer begins: after white space, and after the model's own reasoning.

Reasoning is not judged, so only the real thing counts. The model's template must have its marks,
the prompt must leave room for it, and it must close.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from knowsteer_common.reasoning import Marks, marks_of

_TAIL = 16  # Tokens. Any mark fits in so many, with the white space around it.
_marks_of = cache(marks_of)


class Thinking(NamedTuple):
    """The reasoning that can follow one prompt."""

    possible: Sequence[Marks] = ()
    opened: Marks | None = None  # Some templates write the first mark themselves.

    @staticmethod
    def after(tokenizer: Any, prompt: Sequence[int]) -> "Thinking":
        marks, tail = _marks_of(tokenizer), tokenizer.decode(prompt[-_TAIL:]).rstrip()
        if any(tail.endswith(each.closing.strip()) for each in marks):  # Thinking is turned off.
            return Thinking()
        return Thinking(marks, next((each for each in marks if tail.endswith(each.opening)), None))


class Opening:
    def __init__(self, thinking: Thinking) -> None:
        self._possible, self._opened = thinking
        self._undecided, self._begun = "", False

    def answer_in(self, content: str) -> str | None:
        """What this next piece adds to the answer, or None while it may yet prove to be answer."""
        if self._begun:
            return content
        n_searched, text = len(self._undecided), (self._undecided + content).lstrip()
        self._undecided = text
        if not self._opened:
            self._opened = next((m for m in self._possible if text.startswith(m.opening)), None)
        if self._opened:
            closing = self._opened.closing.strip()
            if (at := text.find(closing, max(n_searched - len(closing), 0))) < 0:
                return None
            text, self._possible, self._opened = text[at + len(closing) :].lstrip(), (), None
        elif text and any(marks.opening.startswith(text) for marks in self._possible):
            return None
        self._undecided, self._begun = "", bool(text)
        return text

    def rest(self) -> str:
        """At the choice's end, what never closed is answer after all."""
        rest, self._undecided = self._undecided, ""
        return rest
