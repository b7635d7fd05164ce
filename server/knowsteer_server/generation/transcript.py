"""One scored choice: it pairs tokens with their text and scores, and releases them together."""

from bisect import bisect_left
from collections.abc import Sequence
from math import isfinite
from typing import Any

from knowsteer.scoring.scores import Rows
from knowsteer_server.generation.answer import Step
from knowsteer_server.generation.events import Delta, Json
from knowsteer_server.generation.planning import PromptPlan
from knowsteer_server.generation.request import GenerationRequest


def n_shown(starts: Sequence[int], length: int, finish_reason: str) -> int:
    """How many tokens, starting at these offsets, belong to a finished text of this length.

    An end token does not, nor does a token that lies wholly in a stop string.
    """
    if finish_reason != "stop" or not starts:
        return len(starts)
    return len(starts) - 1 if starts[-1] == length else bisect_left(starts, length)


def add_readings(
    plan: PromptPlan, delta: Delta, rows: Rows, first: int, offset: int, texts: Sequence[str]
) -> None:
    """Give `delta` the scores and steps of its first tokens, which have these texts.

    They follow `first` tokens and `offset` characters of their choice.
    """
    scorer, position, scores = plan.scorer, plan.layout.n_tokens + first, list[Json]()
    assert scorer
    for index, text in enumerate(texts):
        place = {"index": first + index, "token": text, "offset": offset}
        scores.append(scorer.token(rows, position + index, place))
        offset += len(text)
    if plan.request.scores_tokens:
        delta.scores = scores
    if not plan.request.follows_answer:
        return
    probed = [scorer.probed(rows, position + at) for at in range(-1, len(texts))]
    surprises = delta.surprises or [0.0] * len(texts)
    delta.steps = list(map(Step, delta.tokens, texts, surprises, probed, probed[1:], scores))
    for index, step in enumerate(delta.steps):
        if not _is_read(plan.request, step, fed=position + index < rows.end):
            delta.steps[index] = step._replace(read=False, surprise=0.0)


def _is_read(request: GenerationRequest, step: Step, *, fed: bool) -> bool:
    """A choice's last token may never be `fed` back, and then it has no readings of its own."""
    if request.judges and not (step.before and isfinite(step.surprise) and (step.own or not fed)):
        return False
    return not fed or step.scores.get(request.guard_score or "", 0.0) is not None


class Transcript:
    def __init__(self, plan: PromptPlan, said: Sequence[Step] = ()) -> None:
        """`said` is what the choice had before this run."""
        self._plan, self._detokenizer = plan, plan.prompt.detokenizer()
        self._n_said, self._length_said = len(said), sum(len(step.text) for step in said)
        self._tokens: list[int] = []
        self._logprobs: list[Any] = []
        self._surprises: list[float] = []
        self._offsets = [0]  # Where each token's text starts, and where the last one ends.
        self._text = ""
        self._released = 0

    def release(self, delta: Delta) -> bool:
        """Make `delta` hold what may leave now, with its scores, and say whether anything may.

        The engine's text can lag its tokens, since it holds back what may begin a stop string.
        """
        offsets, start, rows = self._offsets, self._released, delta.rows
        assert rows
        for token in delta.tokens:
            offsets.append(offsets[-1] + len(self._detokenizer.step(token)))
        self._tokens += delta.tokens
        self._logprobs += delta.logprobs or ()
        self._surprises += delta.surprises
        self._text += delta.text
        text, n_tokens = self._text, len(self._tokens)

        if delta.finish_reason is None:
            # The newest token has not been fed back, so it has no scores yet. A token with no
            # text waits for one that has some, because gateways drop chunks without text.
            end = n_tokens - 1
            while end > start and not offsets[end - 1] < offsets[end] <= len(text):
                end -= 1
            if end <= start:
                return False
            self._released, delta.text = end, text[offsets[start] : offsets[end]]
        else:
            # Rows that came early are dropped too, so that the result does not depend on timing.
            rows.close(len(self._plan.prompt.tokens) + max(n_tokens - 1, 0))
            end = n_shown(offsets[:-1], len(text), delta.finish_reason)
            self._released, delta.text = n_tokens, text[offsets[start] :]

        delta.tokens = self._tokens[start : self._released]
        delta.surprises = self._surprises[start : self._released]
        if delta.logprobs is not None:
            delta.logprobs = self._logprobs[start : self._released]
        texts = [text[offsets[i] : offsets[i + 1]] for i in range(start, end)]
        first, offset = self._n_said + start, self._length_said + offsets[start]
        add_readings(self._plan, delta, rows, first, offset, texts)
        return True
