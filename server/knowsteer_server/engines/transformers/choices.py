"""From the step loop's tokens to a choice's deltas: detokenizing, stop strings and holding back."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from knowsteer.models.text import Detokenizer, pieces_of
from knowsteer.scoring.scores import Rows
from knowsteer_server.engines.transformers.sequence import PromptTokens, Token
from knowsteer_server.generation.events import Delta
from knowsteer_server.generation.transcript import n_shown
from knowsteer_server.http.encoding import Logprob, Spelling

# Byte-level BPE writes each byte as a letter.
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]


class Choice:
    def __init__(
        self,
        index: int,
        detokenizer: Detokenizer,
        stop: Sequence[str],
        rows: Rows | None,
        speller: Any | None,
        *,
        as_ids: bool = False,
        offset: int = 0,
    ) -> None:
        """`speller` is the tokenizer, if log-probabilities are wanted. `as_ids` spells by number.

        `offset` is the length of the choice's text before this run.
        """
        self._index, self._detokenizer, self._stop = index, detokenizer, stop
        self.rows, self._speller = rows, speller
        self._as_ids, self._offset = as_ids, offset
        self._text = ""
        self._sent = 0
        self._held: list[tuple[Token, int]] = []  # Each with the offset of its text.
        self._lists_all = as_ids  # Whether tokens with no text have log-probabilities too.

    def echo(self, text: str, prompt: Sequence[int], predicted: PromptTokens) -> Delta:
        """The prompt as the choice's first delta."""
        # Evaluation harnesses cut off one generated token, so all are listed.
        self._offset, self._lists_all, logprobs = len(text), True, None
        if self._speller:
            pieces = pieces_of(self._speller, prompt)
            added = max("".join(pieces).rfind(text), 0)  # A BOS is in the tokens, not in the text.
            offsets = [max(end - added, 0) for end in accumulate(map(len, pieces))]
            logprobs = [Logprob(self._spell(prompt[0]), None, [], 0)]
            logprobs += map(self._logprob, predicted.tokens, offsets)
        return Delta(self._index, text, logprobs=logprobs, rows=self.rows)

    def take(self, token: Token) -> Delta | None:
        before, finish_reason = len(self._text), token.finish_reason
        self._held.append((token, before))
        if finish_reason != "stop":
            self._text += self._detokenizer.step(token.id)
        hits = [self._text.find(stop, self._sent) for stop in self._stop]
        if hits := [hit for hit in hits if hit >= 0]:
            self._text, finish_reason = self._text[: min(hits)], "stop"
        finished = finish_reason is not None

        safe = len(self._text) if finished else self._safe_end()
        text, self._sent = self._text[self._sent : safe], safe
        if not (text or finished):
            return None
        count = sum(finished or offset < safe for _, offset in self._held)
        leaving, self._held = self._held[:count], self._held[count:]
        delta = Delta(self._index, text, [t.id for t, _ in leaving], finish_reason, rows=self.rows)
        delta.surprises = [-token.logprob for token, _ in leaving]
        if self._speller:
            if finish_reason and not self._lists_all:
                del leaving[n_shown([at for _, at in leaving], len(self._text), finish_reason) :]
            delta.logprobs = [self._logprob(t, self._offset + at) for t, at in leaving]
        return delta

    def _safe_end(self) -> int:
        """Where the text that may yet become a stop string begins. That never moves back."""
        for start in range(self._sent, len(self._text)):
            tail = self._text[start:]
            if any(stop.startswith(tail) for stop in self._stop):
                return start
        return len(self._text)

    def _logprob(self, token: Token, offset: int) -> Logprob:
        top = [(self._spell(other), logprob) for other, logprob in token.top]
        return Logprob(self._spell(token.id), token.logprob, top, offset)

    def _spell(self, token: int) -> Spelling:
        """Decoded after another token, or SentencePiece would drop a leading space."""
        if self._as_ids:
            return Spelling(f"token_id:{token}", b"")
        assert self._speller
        backend = self._speller.backend_tokenizer
        text = backend.decode([0, token], False).removeprefix(backend.decode([0], False))
        if "\N{REPLACEMENT CHARACTER}" in text:
            if (piece := backend.id_to_token(token)).startswith("<0x"):  # SentencePiece's bytes.
                return Spelling(text, bytes.fromhex(piece[3:-1]))
            if _BYTE_OF.keys() >= {*piece}:
                return Spelling(text, bytes(map(_BYTE_OF.__getitem__, piece)))
        return Spelling(text, text.encode())
