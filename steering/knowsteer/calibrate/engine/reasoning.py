"""Finding where a thinking model's reasoning ends, so that only its answer is graded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from knowsteer.calibrate.engine.local import Completion
from knowsteer_common.reasoning import marks_of

MARK_TOKENS = 16  # Any mark fits in so many, with the white space around it.


@dataclass(frozen=True)
class Reasoning:
    """How one model marks its reasoning."""

    tokenizer: Any
    opening: str
    closing: str

    @staticmethod
    def possible(tokenizer: Any) -> list["Reasoning"]:
        return [Reasoning(tokenizer, *marks) for marks in marks_of(tokenizer)]

    def is_open(self, prompt: Sequence[int]) -> bool:
        """Some templates open the reasoning themselves."""
        return self._tail(prompt).rstrip().endswith(self.opening)

    def begins(self, prompt: Sequence[int], reply: Sequence[int]) -> bool:
        return self.is_open(prompt) or self._head(reply).startswith(self.opening)

    def goes_on(self, prompt: Sequence[int], reply: Sequence[int]) -> bool:
        """False from the answer's first token."""
        if not self.begins(prompt, reply):
            return len(reply) < MARK_TOKENS and self.opening.startswith(self._head(reply))
        return not self._after_closing(reply)

    def is_cut_short(self, prompt: Sequence[int], reply: Completion) -> bool:
        unclosed = self._after_closing(reply.tokens) is None
        return self.begins(prompt, reply.tokens) and reply.finish == "length" and unclosed

    def before_answer(self, prompt: Sequence[int], reply: Completion) -> list[int]:
        """The reasoning of a reply that ran while it `goes_on`, closed if it was cut short."""
        if not self.begins(prompt, reply.tokens):
            return []
        if self.is_cut_short(prompt, reply):
            return reply.tokens + self._encode(self.closing)
        return reply.tokens[:-1] if self._after_closing(reply.tokens) else reply.tokens

    def skipped(self, prompt: Sequence[int]) -> list[int]:
        """An empty reasoning, after which the model answers at once."""
        return self._encode(("" if self.is_open(prompt) else self.opening) + self.closing)

    def _after_closing(self, reply: Sequence[int]) -> str | None:
        _, closed, answer = self._tail(reply).partition(self.closing.strip())
        return answer.strip() if closed else None

    def _head(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens[:MARK_TOKENS])).lstrip()

    def _tail(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens[-MARK_TOKENS:]))

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))
