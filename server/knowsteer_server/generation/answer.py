"""One choice's answer: the model's words without its reasoning and tool calls, and their claims."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from knowsteer.scoring.claims import Evidence, Judge, Token
from knowsteer.scoring.spans import settled

THINK, END_THINK = "<think>", "</think>"


class Step(NamedTuple):
    """One token of a choice, with what was read of it."""

    token: int
    text: str
    surprise: float
    before: Evidence | None
    own: Evidence | None
    scores: dict[str, Any]  # Its entry in `token_scores`.


class Parser(Protocol):
    """An engine's own parser of reasoning and tool calls, for one choice."""

    takes_reasoning: bool

    def content(self, text: str, tokens: list[int], *, finished: bool = False) -> str | None:
        """What these add to `content`, or None if the parser cannot tell yet."""


class _Opening:
    """Finds where in `content` the answer begins: after white space and any <think> block."""

    def __init__(self, thinking: bool) -> None:
        self._thinking, self._unread, self._begun = thinking, "", False

    def answer_in(self, content: str) -> str | None:
        """The part of this next piece that is answer, or None if it may be the start of a tag."""
        if self._begun:
            return content
        text = self._unread + content
        if not self._thinking and text.lstrip().startswith(THINK):
            self._thinking = True
        if self._thinking:
            if END_THINK not in text:
                self._unread = text[-len(END_THINK) :]
                return ""
            text, self._thinking = text.partition(END_THINK)[2], False
        self._unread = text = text.lstrip()
        if THINK.startswith(text):
            return None if text else ""
        self._begun = True
        return text


class Answer:
    """It grows a token at a time. `thinking` says that the prompt left a <think> block open."""

    def __init__(self, judge: Judge | None, parser: Parser | None, *, thinking: bool) -> None:
        self.judge, self._parser = judge, parser
        self._opening = _Opening(thinking and not (parser and parser.takes_reasoning))
        self.text = ""
        self.tokens: list[Token] = []  # Those of the text.
        self.scores: list[dict[str, Any]] = []  # One for each of them.
        self.steps: list[Step] = []  # All of the choice's.
        # The text's length after each step. None if the step may be part of what comes next.
        self.ends: list[int | None] = []
        self.offset = 0  # Of the text in `content`.
        self._n_content = 0
        self._bytes: list[Step] = []  # Those of an unfinished character.
        self._searched = self._claimed = self._n_claims = 0

    def extend(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.steps.append(step)
            start, parser = len(self.text), self._parser
            placed = self._add(parser.content(step.text, [step.token]) if parser else step.text)
            self.ends.append(len(self.text) if placed and step.text else None)
            if len(self.text) > start:
                for part in self._bytes:
                    self._note(part, start, start)
                self._note(step, start, len(self.text))
            self._bytes = [] if step.text else [*self._bytes[-2:], step]

    def finish(self) -> None:
        if self._parser:
            self._add(self._parser.content("", [], finished=True))

    def _add(self, content: str | None) -> bool:
        if content is None:
            return False
        self._n_content += len(content)
        if (said := self._opening.answer_in(content)) is None:
            return False
        self.text += said
        self.offset = self._n_content - len(self.text)
        return True

    def _note(self, step: Step, start: int, end: int) -> None:
        self.tokens.append(Token(start, end, step.surprise, step.before, step.own))
        self.scores.append(step.scores)

    def settled(self) -> int:
        """The claims before this offset are complete. Only new text is searched."""
        start, self._searched = max(self._searched - 1, 0), len(self.text)
        return found if (found := settled(self.text, start)) > start else self._claimed

    def take_claims(self, end: int) -> list[dict[str, Any]]:
        """Those before this offset that have not been taken, as the response has them."""
        if end <= self._claimed:
            return []
        assert self.judge
        found = self.judge.claims(self.text, self.tokens, self._claimed, end)
        first, self._n_claims, self._claimed = self._n_claims, self._n_claims + len(found), end
        return [
            {"index": index, **claim._asdict()}
            | {"start": self.offset + claim.start, "end": self.offset + claim.end}
            for index, claim in enumerate(found, first)
        ]

    def risk(self) -> float | None:
        """`answer_risk`. A choice with only reasoning or a tool call has no answer."""
        assert self.judge
        return self.judge.answer_risk(self.text, self.tokens) if self.text else None

    def go_back(self, n_steps: int, fresh: "Answer") -> "Answer":
        """This answer as it was after so many steps. A parser cannot go back, so it reads again."""
        fresh.extend(self.steps[:n_steps])
        fresh._claimed, fresh._n_claims = self._claimed, self._n_claims
        return fresh
