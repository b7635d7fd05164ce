"""One scored choice: it pairs tokens with their text and scores, and releases them together."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from knowsteer.models.text import Detokenizer
from knowsteer.scoring.scores import Scorer
from knowsteer_server.generation.events import Delta


def n_shown(starts: Sequence[int], length: int, finish_reason: str) -> int:
    """How many tokens, starting at these offsets, belong to a finished text of this length.

    An end token does not, nor does a token that lies wholly in a stop string.
    """
    if finish_reason != "stop" or not starts:
        return len(starts)
    return len(starts) - 1 if starts[-1] == length else bisect_left(starts, length)


class Transcript:
    def __init__(self, scorer: Scorer, n_prompt: int, detokenizer: Detokenizer) -> None:
        self._scorer, self._n_prompt, self._detokenizer = scorer, n_prompt, detokenizer
        self._tokens: list[int] = []
        self._logprobs: list[Any] = []
        self._offsets = [0]  # Where each token's text starts, and where the last one ends.
        self._text = ""
        self._released = 0

    def release(self, delta: Delta) -> bool:
        """Make `delta` hold what may leave now, with its scores, and say whether anything may.

        The engine's text can lag its tokens, since it holds back what may begin a stop string.
        """
        offsets, start, rows, n_prompt = self._offsets, self._released, delta.rows, self._n_prompt
        assert rows
        for token in delta.tokens:
            offsets.append(offsets[-1] + len(self._detokenizer.step(token)))
        self._tokens += delta.tokens
        self._logprobs += delta.logprobs or ()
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
            rows.close(n_prompt + max(n_tokens - 1, 0))
            end = n_shown(offsets[:-1], len(text), delta.finish_reason)
            self._released, delta.text = n_tokens, text[offsets[start] :]

        delta.tokens = self._tokens[start : self._released]
        if delta.logprobs is not None:
            delta.logprobs = self._logprobs[start : self._released]
        delta.scores = [
            self._scorer.token(
                rows,
                n_prompt + i,
                {"index": i, "token": text[offsets[i] : offsets[i + 1]], "offset": offsets[i]},
            )
            for i in range(start, end)
        ]
        return True
