"""From token ids to the text that each token adds."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from tokenizers.decoders import DecodeStream


class Detokenizer:
    """A character split over several tokens belongs to the last of them; the others add ""."""

    def __init__(
        self, tokenizer: Any, *, after: Sequence[int] = (), skip_special: bool = False
    ) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._skip_special = skip_special
        self._stream = DecodeStream(ids=list(after), skip_special_tokens=skip_special)

    def step(self, token: int) -> str:
        try:
            return self._stream.step(self._backend, token) or ""
        except Exception as error:  # The library raises no narrower type.
            if not str(error).startswith("Invalid prefix"):
                raise
            # Stray bytes made earlier text decode differently. Start afresh, as vLLM does.
            self._stream = DecodeStream(skip_special_tokens=self._skip_special)
            return self._stream.step(self._backend, token) or ""


def continuing(tokenizer: Any, prompt: Sequence[int], *, skip_special: bool = True) -> Detokenizer:
    """For the completion of a prompt. Its last tokens decide whether a first word has a space."""
    tail = prompt[-8:]
    # After an unfinished character, the stream would repeat the tail as new text.
    unfinished = tokenizer.decode(tail, skip_special_tokens=True).endswith("\ufffd")
    return Detokenizer(tokenizer, after=() if unfinished else tail, skip_special=skip_special)


def pieces_of(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """The text of each token, special ones included."""
    return list(map(Detokenizer(tokenizer).step, tokens))


def tokenized(tokenizer: Any, text: str) -> tuple[list[int], list[str]]:
    """Its tokens, and the characters of each. A split character belongs to its last token."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    spans = encoded["offset_mapping"]
    cuts = [min(end, start) for (_, end), (start, _) in pairwise(spans)]
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])] if spans else []
    return encoded["input_ids"], pieces
