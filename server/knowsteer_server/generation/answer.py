"""One choice's answer: the model's words without its reasoning and tool calls, and their risks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from knowsteer.scoring.claims import Claim
from knowsteer.scoring.features import Probed, Token
from knowsteer.scoring.sentences import Judge, Sentence
from knowsteer.scoring.spans import find_spans, in_arguments
from knowsteer_common.sentences import sentence_end, trimmed
from knowsteer_server.generation.opening import Opening, Thinking

Json = dict[str, Any]


class Step(NamedTuple):
    """One token of a choice, with what was read of it."""

    token: int
    text: str
    surprise: float
    before: Probed | None
    own: Probed | None
    scores: Json  # Its entry in `token_scores`.
    read: bool = True  # False if a reading that it is judged by is not finite.


class Parser(Protocol):
    """An engine's own parser of reasoning and tool calls, for one choice."""

    takes_reasoning: bool

    def content(self, text: str, tokens: list[int], *, finished: bool = False) -> str | None:
        """What these add to `content`, or None if the parser cannot tell yet."""

    def arguments(self) -> list[str]:
        """Those of each tool call so far, as JSON."""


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
        self.scores: list[Json] = []  # One for each of them.
        self.steps: list[Step] = []  # All of the choice's.
        # The text's length after each step. None if the step may be part of what comes next.
        self.ends: list[int | None] = []
        self.unread: int | None = None  # From this offset on, nothing can be judged.
        self.finished = False
        self.sentences: list[Sentence] = []  # Those that have been judged.
        self.withheld: list[tuple[Sentence, str]] = []  # Those taken back, with their text.
        self.in_calls: list[Json] = []  # The claims of its tool calls, which have no offsets.
        self._unplaced: list[Step] = []  # Those since the last that added to the text.
        self._judged = 0  # The offset at which the next sentence begins.
        self._n_taken = self._n_claims = 0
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
        self.finished = True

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

    def judge_next(self) -> bool:
        """Add the next sentence to `sentences`, if it is whole."""
        text, end = self.text, None
        while end is None or end <= -self.offset:  # The caller may have written all of it.
            start, end = self._judged, sentence_end(text, self._judged)
            if end is None and not (self.finished and text[start:].strip()):
                return False
            self._judged = end = end or len(text)
            end = end if text[start:end].strip() else None
        if self.sentences and self.sentences[-1].end > start:  # Its end was taken back.
            self.sentences[-1] = self.sentences[-1]._replace(end=start)
        if self.judge and self.is_read(end):
            self.sentences.append(self.judge.sentence(text, self.tokens, start, end))
        else:
            claims = [Claim(text[a:b], a, b, None) for a, b, _ in find_spans(text[:end], start)]
            basis = self.judge.basis if self.judge else None
            self.sentences.append(Sentence(*trimmed(text, start, end), None, basis, (), claims))
        return True

    def judge_all(self) -> None:
        while self.judge_next():
            pass

    def take(self, end: int | None = None) -> tuple[list[Json], list[Json]]:
        """The sentences that have not been taken, and their claims, as the response has them.

        They are those up to `end`. Without it, the claims of any tool calls follow.
        """
        sentences = [s for s in self.sentences[self._n_taken :] if end is None or s.end <= end]
        claims = [claim for each in sentences for claim in each.claims]
        shown = [self.shown(claim) for claim in claims if claim.end + self.offset > 0]
        shown += self.in_calls if end is None else []
        found = [each.shown(self.offset) for each in sentences]
        taken = _numbered(found, self._n_taken), _numbered(shown, self._n_claims)
        self._n_taken, self._n_claims = self._n_taken + len(found), self._n_claims + len(shown)
        return taken

    def shown(self, claim: Claim) -> Json:
        """Its part in `content`, with the risk of all of it."""
        start, end = max(claim.start + self.offset, 0), claim.end + self.offset
        if end <= 0:
            return {"text": claim.text, "start": None, "end": None, "risk": claim.risk}
        return {"text": claim.text[start - end :], "start": start, "end": end, "risk": claim.risk}

    def judge_calls(self) -> None:
        """Fill `in_calls`, once the answer has finished."""
        found = []
        for index, arguments in enumerate(self.arguments()):
            if self.judge:
                claims = self.judge.in_arguments(arguments)
            else:
                claims = [Claim(arguments[a:b], a, b, None) for a, b, _ in in_arguments(arguments)]
            place = {"start": None, "end": None, "tool_call": index}
            found += [{"text": claim.text, **place, "risk": claim.risk} for claim in claims]
        self.in_calls = found

    def arguments(self) -> list[str]:
        return self._parser.arguments() if self._parser else []

    def risk(self) -> float | None:
        """`answer_risk`. A choice with only reasoning or a tool call has no answer."""
        if self.judge and self.text and self.unread is None:
            return self.judge.answer_risk(self.text, self.tokens, self.sentences)
        return None

    def go_back(self, n_steps: int, n_sentences: int, fresh: "Answer") -> "Answer":
        """This answer as it was after so many steps, with so many of its sentences.

        A parser cannot go back, so it reads again.
        """
        fresh.extend(self.steps[:n_steps])
        fresh.sentences = kept = self.sentences[:n_sentences]
        fresh.withheld = self.withheld + [
            (each, self.text[each.start : each.end]) for each in self.sentences[n_sentences:]
        ]
        fresh._judged = min(kept[-1].end, len(fresh.text)) if kept else 0
        fresh._n_taken, fresh._n_claims = self._n_taken, self._n_claims
        return fresh


def _numbered(entries: list[Json], first: int) -> list[Json]:
    """The `openai` package joins a stream's lists by this key."""
    return [{"index": index, **entry} for index, entry in enumerate(entries, first)]
