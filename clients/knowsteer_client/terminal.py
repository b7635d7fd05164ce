"""Showing an answer, and what the model knew, in a terminal."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TextIO

from knowsteer_client.replies import Reply, TokenScores
from knowsteer_common.errors import KnowsteerError

_SHADES = (229, 222, 215, 208)  # Of one hue and ever darker, for scores from a fifth upwards.


def printable(text: str) -> str:
    """Text from a model, a server or a file must not reach the terminal as a control code."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def write(text: str, stream: TextIO) -> None:
    """A reader that leaves early, as `head` does, is no fault, and the command goes on."""
    encoding = stream.encoding or "utf-8"
    try:
        print(
            text.encode(encoding, "backslashreplace").decode(encoding),
            end="",
            file=stream,
            flush=True,
        )
    except OSError as error:
        # Or Python would fail on it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise KnowsteerError(f"Cannot write the output: {error.strerror}.") from None


class ProgressLine:
    """A count that a terminal shows in place, five times a second."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._shown_at = total, 0, 0.0

    def add(self) -> None:
        self._done += 1
        if time.monotonic() > self._shown_at + 0.2 and sys.stderr.isatty():
            self._shown_at = time.monotonic()
            write(f"\r{self._done:,} of {self._total:,} requests", sys.stderr)

    def clear(self) -> None:
        if self._shown_at:
            write("\r\x1b[K", sys.stderr)


def shown(chunks: Iterable[Reply], score: str | None) -> Iterator[str]:
    """The pieces to print as a stream arrives. Tokens are shaded by `score`, if one is given."""
    first, shaded = None, False
    for chunk in chunks:
        first = first or chunk
        if score and chunk.token_scores:
            shaded = True
            yield "".join(
                _shaded(token.token, _value(token, score)) for token in chunk.token_scores
            )
        else:
            yield printable(chunk.reasoning + chunk.text + chunk.refusal)
    yield "\n\n"
    if shaded:
        steps = "".join(_shaded(f" {step / 5:.1f} ", step / 5) for step in range(5))
        yield f"shading  {printable(str(score))}: {steps}\n"
    yield from (printable(line) + "\n" for line in (_findings(first) if first else ()))


def _value(token: TokenScores, score: str) -> float:
    value = token.model_dump().get(score)
    return value if isinstance(value, float) else 0


def _shaded(text: str, value: float) -> str:
    step, text = min(int(value * 5), len(_SHADES)), printable(text)
    return f"\x1b[30;48;5;{_SHADES[step - 1]}m{text}\x1b[0m" if step > 0 else text


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _findings(reply: Reply) -> Iterator[str]:
    if reply.knowledge:
        yield f"risk     {_number(reply.knowledge.risk)}"
        for entity in reply.knowledge.entities:
            scores = (f"{name} {_number(entity[name])}" for name in ("known", "unknown", "keen"))
            yield f"entity   {entity.text}: {', '.join(scores)}"
    for item in reply.steering:
        size = "" if item.alpha is None else f" by {item.alpha:g}"
        layers = ", ".join(map(str, item.layers))
        yield f"steered  {item.op} {item.direction or 'a vector'}{size}, at layer {layers}"
    if guard := reply.guard:
        outcome = f"fired ({guard.action})" if guard.triggered else "passed"
        yield f"guard    {outcome}: risk {_number(guard.value)}, threshold {guard.threshold:.2f}"
