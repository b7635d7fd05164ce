"""What the model claimed in earlier turns. It does not doubt what it copies from itself.

So a claim that it repeats is judged where it was first made. That costs a prefill of that turn,
and only an answer that repeats something pays it.
"""

from asyncio import Lock
from collections.abc import Awaitable, Callable, Sequence

from knowsteer.scoring.claims import Claim
from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.spans import find_spans
from knowsteer.scoring.words import Words, content, words_of
from knowsteer.steering.prompt import Message, message_text

MOST_TURNS = 8  # That are read again for one request.
_LONGEST_WORD = 40  # Characters. A word can have begun so far before the new text.
ReadTurn = Callable[[int], Awaitable[Sequence[Claim]]]


class EarlierClaims:
    def __init__(self, messages: Sequence[Message], evidence: Evidence) -> None:
        self.risks: dict[Words, float] = {}  # Of the turns that have been read.
        self._first_in: dict[str, int] = {}  # For each word of a claim, its message.
        self._read: set[int] = set()
        self._reading = Lock()
        for number, message in enumerate(messages):
            text = message_text(message) if message.get("role") == "assistant" else ""
            said = " ".join(text[span.start : span.end] for span in find_spans(text))
            for word in content(words_of(said)) - evidence.words - evidence.question:
                self._first_in.setdefault(word, number)

    async def catch_up(self, text: str, since: int, read: ReadTurn) -> None:
        """Read the turns that the answer's `text` has repeated something of, from `since` on."""
        if not self._first_in:
            return
        words = words_of(text[max(since - _LONGEST_WORD, 0) :]) & self._first_in.keys()
        async with self._reading:
            for number in sorted({self._first_in[word] for word in words} - self._read):
                if len(self._read) < MOST_TURNS:
                    for claim in await read(number):
                        risk = 1.0 if claim.risk is None else claim.risk
                        self.risks.setdefault(words_of(claim.text), risk)
                    self._read.add(number)
