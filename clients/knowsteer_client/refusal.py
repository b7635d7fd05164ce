"""`knowsteer eval refusal`: how often the model declines, plain and steered."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import Callable
from importlib.resources import files

import httpx
from tqdm import tqdm

from knowsteer.errors import KnowsteerError
from knowsteer.rates import wilson
from knowsteer.refusal import REPLY_TOKENS, judge
from knowsteer_client.client import Json, ServerError, call, chat, connect

_RANDOM_DIRECTIONS = 10

# By condition and group of names: how many replies got each verdict, or "failed".
Tally = dict[tuple[str, str], Counter[str]]


def built_in_questions() -> dict[str, list[Json]]:
    """By group: well-known names, and invented ones."""
    groups: dict[str, list[Json]] = json.loads(
        files(__package__).joinpath("questions.json").read_bytes()
    )["questions"]
    return groups


def conditions_for(profile: Json) -> dict[str, Callable[[int], list[Json]]]:
    """Each condition's `steering`, given the question's number."""
    directions = profile["directions"]
    if any("dose" not in directions.get(name, {}) for name in ("known", "unknown")):
        raise KnowsteerError(
            "The server's profile has no dosed known and unknown directions. "
            "Make one with `knowsteer calibrate`, and serve with --profile."
        )
    unknown = directions["unknown"]
    alike = {"alpha": unknown["dose"], "layers": [unknown["layer"]], "at": unknown["at"]}
    return {
        "plain": lambda _: [],
        "unknown": lambda _: [{"direction": "unknown"}],
        "known": lambda _: [{"direction": "known"}],
        "orthogonalized": lambda _: [{"direction": "unknown", "op": "orthogonalize"}],
        "random": lambda number: [{"random": number % _RANDOM_DIRECTIONS, **alike}],
    }


async def measure(http: httpx.AsyncClient, model: str | None, concurrency: int) -> Tally:
    model = model or (await call(http, "models"))["data"][0]["id"]
    conditions = conditions_for(await call(http, "profile"))
    requests = [
        (
            (condition, group),
            {
                "model": model,
                "messages": [{"role": "user", "content": question["question"]}],
                "temperature": 0,
                "max_tokens": REPLY_TOKENS,
                "entities": [question["entity"]],
                "steering": steering(number),
            },
        )
        for condition, steering in conditions.items()
        for group, questions in built_in_questions().items()
        for number, question in enumerate(questions)
    ]
    tally: Tally = {key: Counter() for key, _ in requests}
    failures: Counter[str] = Counter()
    pending = iter(requests)

    async def work() -> None:
        for key, body in pending:
            try:
                tally[key][judge(await chat(http, body))] += 1
            except ServerError as error:
                tally[key]["failed"] += 1
                failures[str(error)] += 1
            progress.update()

    with tqdm(total=len(requests), desc="Asking", leave=False, disable=None) as progress:
        await asyncio.gather(*(work() for _ in range(concurrency)))
    for cause, count in failures.most_common(3):
        print(f"{count} failed: {cause}", file=sys.stderr)
    return tally


def table(tally: Tally) -> str:
    """A failed request is left out of the rate. Broken text is in it, and is not a refusal."""
    row = "{:<16}{:<12}{:>9}{:>7}{:>14}{:>8}{:>8}".format
    lines = [row("condition", "names", "refused", "rate", "95% interval", "broken", "failed")]
    for (condition, group), counts in tally.items():
        refused, n = counts["refusal"], counts.total() - counts["failed"]
        rate = (f"{refused / n:.0%}", "{:.0%} to {:.0%}".format(*wilson(refused, n))) if n else "--"
        lines.append(
            row(condition, group, f"{refused}/{n}", *rate, counts["broken"], counts["failed"])
        )
    return "\n".join(lines)


def run(url: str, *, model: str | None, api_key: str | None, concurrency: int) -> None:
    async def connected() -> Tally:
        async with connect(url, api_key, concurrency) as http:
            return await measure(http, model, concurrency)

    tally = asyncio.run(connected())
    print(table(tally))
    if failed := sum(counts["failed"] for counts in tally.values()):
        raise KnowsteerError(f"{failed} requests failed, so the table is incomplete.")
