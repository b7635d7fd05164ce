"""One choice's answer: the model's words without its reasoning and tool calls, and their claims."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from knowsteer.scoring.claims import Claim, Evidence, Judge, Token
from knowsteer.scoring.spans import find_spans, settled
from knowsteer_server.generation.opening import Opening, Thinking


class Step(NamedTuple):
    """One token of a choice, with what was read of it."""

    token: int
    text: str
    surprise: float
    before: Evidence | None
    own: Evidence | None
    scores: dict[str, Any]  # Its entry in `token_scores`.
    read: bool = True  # False if a reading that it is judged by is not finite.


class Parser(Protocol):
    """An engine's own parser of reasoning and tool calls, for one choice."""

    takes_reasoning: bool

    def content(self, text: str, tokens: list[int], *, finished: bool = False) -> str | None:
        """What these add to `content`, or None if the parser cannot tell yet."""


class Answer:
    """It grows a token at a time. `begun` is the start that the caller wrote for it."""

    def __init__(
        self,
        judge: Judge | None,
        parser: Parser | None,
        thinking: Thinking,
        begun: Sequence[Step] = (),
    ) -> None:
        self.judge, self._parser = judge, parser
        self._opening = Opening(Thinking() if parser and parser.takes_reasoning else thinking)
        self.text = self.content = ""
        self.tokens: list[Token] = []  # Those of the text.
        self.scores: list[dict[str, Any]] = []  # One for each of them.
        self.steps: list[Step] = []  # All of the choice's.
        # The text's length after each step. None if the step may be part of what comes next.
        self.ends: list[int | None] = []
        self.unread: int | None = None  # From this offset on, nothing can be judged.
        self._unplaced: list[Step] = []  # Those since the last that added to the text.
        self._searched = self._claimed = self._n_claims = 0
        for step in begun:
            self._take(step, step.text)
        self.content = ""

    @property
    def offset(self) -> int:
        """Of the text in `content`. It is negative if the caller began the text."""
        return len(self.content) - len(self.text)

    def extend(self, steps: Sequence[Step]) -> None:
        parser = self._parser
        for step in steps:
            content = parser.content(step.text, [step.token]) if parser else step.text
            placed = self._take(step, content)
            self.steps.append(step)
            self.ends.append(len(self.text) if placed and step.text else None)

    def finish(self) -> None:
        if self._parser:
            self._add(self._parser.content("", [], finished=True))
        self._place(self._opening.rest())

    def _take(self, step: Step, content: str | None) -> bool:
        if not step.read and self.unread is None:
            self.unread = len(self.text)
        self._unplaced.append(step)
        return self._add(content)

    def _add(self, content: str | None) -> bool:
        if content is None:
            return False
        self.content += content
        if (said := self._opening.answer_in(content)) is None:
            return False
        self._place(said)
        return True

    def _place(self, said: str) -> None:
        """Add it to the text, with the tokens that spelt it, however late it comes."""
        if not said:
            return
        steps, self._unplaced = self._unplaced, []
        first, last = len(self.text), len(self.text) + len(said)
        self.text += said
        if (at := "".join([step.text for step in steps]).rfind(said)) < 0:  # A parser rewrote it.
            for step in steps:
                self._note(step, first, last)
            if not steps and self.unread is None:
                self.unread = first
            return
        end = first - at
        for step in steps:
            start, end = end, end + len(step.text)
            if start < last and (end > first or start == first):
                self._note(step, max(start, first), min(end, last))
            if end > last:
                self._unplaced.append(step._replace(text=step.text[max(last - start, 0) :]))

    def _note(self, step: Step, start: int, end: int) -> None:
        self.tokens.append(Token(start, end, step.surprise, step.before, step.own))
        self.scores.append(step.scores)

    def is_read(self, end: int) -> bool:
        return self.unread is None or end <= self.unread

    def settled(self) -> int:
        """The claims before this offset are complete. Only new text is searched."""
        start, self._searched = max(self._searched - 1, 0), len(self.text)
        return found if (found := settled(self.text, start)) > start else self._claimed

    def take_claims(self, end: int) -> list[dict[str, Any]]:
        """Those before this offset that have not been taken, as the response has them."""
        if end <= self._claimed:
            return []
        text, start, self._claimed = self.text, self._claimed, end
        if self.judge:
            found = self.judge.claims(text, self.tokens, start, end)
        else:
            found = [Claim(text[a:b], a, b, 0.0) for a, b, _ in find_spans(text, start, end)]
        shown = [self.shown(claim) for claim in found if claim.end + self.offset > 0]
        first, self._n_claims = self._n_claims, self._n_claims + len(shown)
        return [{"index": index, **claim} for index, claim in enumerate(shown, first)]

    def shown(self, claim: Claim) -> dict[str, Any]:
        """Its part in `content`, with the risk of all of it."""
        start, end = max(claim.start + self.offset, 0), claim.end + self.offset
        risk = claim.risk if self.judge and self.is_read(claim.end) else None
        if end <= 0:
            return {"text": claim.text, "start": None, "end": None, "risk": risk}
        return {"text": claim.text[start - end :], "start": start, "end": end, "risk": risk}

    def risk(self) -> float | None:
        """`answer_risk`. A choice with only reasoning or a tool call has no answer."""
        if self.judge and self.text and self.unread is None:
            return self.judge.answer_risk(self.text, self.tokens)
        return None

    def go_back(self, n_steps: int, fresh: "Answer") -> "Answer":
        """This answer as it was after so many steps. A parser cannot go back, so it reads again."""
        fresh.extend(self.steps[:n_steps])
        fresh._claimed, fresh._n_claims = self._claimed, self._n_claims
        return fresh
