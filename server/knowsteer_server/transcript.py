"""One scored choice: it pairs tokens with their text and scores, and releases them together."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import Any

from knowsteer.models.text import Detokenizer
from knowsteer.scoring.scores import Rows, Scorer


def n_shown(starts: Sequence[int], length: int, finish_reason: str) -> int:
    """How many tokens, starting at these offsets, belong to a finished text of this length.

    An end token does not, nor does a token that lies wholly in a stop string.
    """
    if finish_reason != "stop" or not starts:
        return len(starts)
    return len(starts) - 1 if starts[-1] == length else bisect_left(starts, length)


class Transcript:
    def __init__(self, scorer: Scorer, rows: Rows, n_prompt: int, detokenizer: Detokenizer) -> None:
        self.rows = rows
        # The `token_scores` of each release, until the response takes them.
        self.releases: deque[list[dict[str, Any]]] = deque()
        self._scorer, self._n_prompt, self._detokenizer = scorer, n_prompt, detokenizer
        self._offsets = [0]  # Where each token's text starts, and where the last one ends.
        self._text = ""
        self._released = 0
        self.finished = False

    def advance(
        self, tokens: Sequence[int], text: str, finish_reason: str | None
    ) -> tuple[int, str] | None:
        """Take an engine's new tokens and text. Returns how many tokens, and what text, may leave.

        The engine's text can lag its tokens, since it holds back what may begin a stop string.
        """
        offsets, start = self._offsets, self._released
        for token in tokens:
            offsets.append(offsets[-1] + len(self._detokenizer.step(token)))
        self._text += text
        n_tokens = len(offsets) - 1

        if finish_reason is None:
            # The newest token has not been fed back, so it has no scores yet. A token with no
            # text waits for one that has some, because gateways drop chunks without text.
            end = n_tokens - 1
            while end > start and not offsets[end - 1] < offsets[end] <= len(self._text):
                end -= 1
            if end <= start:
                return None
            self._released, text_end = end, offsets[end]
        else:
            self.finished = True
            # Rows that came early are dropped too, so that the result does not depend on timing.
            self.rows.cut(self._n_prompt + max(n_tokens - 1, 0))
            end = n_shown(offsets[:-1], len(self._text), finish_reason)
            self._released, text_end = n_tokens, len(self._text)

        score, rows, text, n_prompt = self._scorer.token, self.rows, self._text, self._n_prompt
        self.releases.append(
            [
                score(
                    rows,
                    n_prompt + i,
                    {"index": i, "token": text[offsets[i] : offsets[i + 1]], "offset": offsets[i]},
                )
                for i in range(start, end)
            ]
        )
        return self._released - start, text[offsets[start] : text_end]
