"""Showing an answer, and what the model knew, in a terminal."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from knowsteer_client.replies import GuardReport, Knowledge, Reply, Sentence, TokenScores
from knowsteer_common.errors import KnowsteerError

_SHADES = (229, 222, 215, 208)  # Of one hue and ever darker, for scores from a fifth upwards.
_BASES = {"documents": "by the documents", "memory": "by memory", "none": "not taken as fact"}
_STEERED = ", as moved by the steering"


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


def shown(
    chunks: Iterable[Reply], score: str | None, documents: Sequence[str] = ()
) -> Iterator[str]:
    """The pieces to print as a stream arrives, given the names of the request's documents.

    Tokens are shaded by `score`, if one is given.
    """
    seen, shaded = [], False
    for chunk in chunks:
        seen.append(chunk)
        text = chunk.reasoning + chunk.text + chunk.refusal
        # A guard's own message has no tokens.
        if score and text and "".join(token.token for token in chunk.token_scores) == text:
            shaded = True
            yield "".join(
                _shaded(token.token, _value(token, score)) for token in chunk.token_scores
            )
        else:
            yield printable(text)
    yield "\n\n"
    if shaded:
        steps = "".join(_shaded(f" {step / 5:.1f} ", step / 5) for step in range(5))
        yield f"shading  {printable(str(score))}: {steps}\n"
    yield from (printable(line) + "\n" for line in _findings(seen, documents))


def _value(token: TokenScores, score: str) -> float:
    value = token.model_dump().get(score)
    return value if isinstance(value, float) else 0


def _shaded(text: str, value: float) -> str:
    step, text = min(int(value * 5), len(_SHADES)), printable(text)
    return f"\x1b[30;48;5;{_SHADES[step - 1]}m{text}\x1b[0m" if step > 0 else text


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _findings(chunks: list[Reply], documents: Sequence[str]) -> Iterator[str]:
    for chunk in chunks[:1]:
        yield from _of_prompt(chunk.knowledge) if chunk.knowledge else ()
        for item in chunk.steering:
            size = "" if item.alpha is None else f" by {item.alpha:g}"
            layers = ", ".join(map(str, item.layers))
            done = "steered" if item.applied else "skipped"
            yield f"{done}  {item.op} {item.direction or 'a vector'}{size}, at layer {layers}"
    text = "".join(chunk.text for chunk in chunks)
    for sentence in (each for chunk in chunks for each in chunk.sentences):
        yield from _of_sentence(sentence, text, documents)
    for chunk in chunks:
        yield from (f"claim    {claim.text}: risk {_number(claim.risk)}" for claim in chunk.claims)
        if chunk.answer_risk is not None:
            steered = any(each.steered for each in chunks)
            yield f"answer   risk {_number(chunk.answer_risk)}{_STEERED if steered else ''}"
    if reports := [chunk.guard for chunk in chunks if chunk.guard]:
        yield _of_guard(reports[-1])


def _of_sentence(sentence: Sentence, text: str, documents: Sequence[str]) -> Iterator[str]:
    basis = _BASES.get(sentence.basis or "", "not read")
    own = " ".join(text[sentence.start : sentence.end].split())
    yield f'sentence risk {_number(sentence.risk)}, {basis}: "{own}"'
    for source in sentence.sources[:1]:
        place = (
            f"message {source.message}" if source.document is None else documents[source.document]
        )
        yield f'  source {place}: "{" ".join(source.text.split())}"'
    if sentence.basis == "documents" and not sentence.sources:
        yield "  source none"


def _of_prompt(knowledge: Knowledge) -> Iterator[str]:
    yield f"risk     {_number(knowledge.risk)}{_STEERED if knowledge.steered else ''}"
    if knowledge.answerable is not None:
        yield f"context  holds the answer with chance {_number(knowledge.answerable)}"
    for entity in knowledge.entities:
        scores = (f"{name} {_number(entity[name])}" for name in ("known", "unknown", "keen"))
        yield f"entity   {entity.text}: {', '.join(scores)}"
    yield from (f"warning  {warning}" for warning in knowledge.warnings)


def _of_guard(guard: GuardReport) -> str:
    outcome = f"fired ({guard.action})" if guard.triggered else "passed"
    score = "claim risk" if guard.score == "claims" else guard.score
    parts = [f"{score} {_number(guard.value)}", f"threshold {guard.threshold:.2f}"]
    if guard.reason == "unreadable":
        parts[0] = f"{score} could not be read"
    if guard.claim and guard.claim.text:
        parts.append(f'at "{guard.claim.text}"')
    if guard.retries:
        parts.append(f"{guard.retries} sampled again")
    if guard.abstained and guard.action != "abstain":
        parts.append("then abstained")
    return f"guard    {outcome}: {', '.join(parts)}"
