"""What each action of the guard on the answer does to the true and false claims of biographies.

python -m benchmarks.biographies URL person.jsonl [--people 60]

The people are of the test split, and a claim counts only where their table settles it.
"""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from openai import OpenAI

from knowsteer.calibrate import exam
from knowsteer.calibrate.marking import Marker
from knowsteer.calibrate.sources import read_entities
from knowsteer_common.entities import Entity
from knowsteer_common.splits import split_of
from knowsteer_common.statistics import paired

_PROMPT = "Write a short biography of {}, starting with when and where they were born."
_ACTIONS = ("flag", "abstain", "retry")  # `flag` changes nothing, so it is the baseline.


class Told(NamedTuple):
    text: str
    cut_off: bool
    first_seconds: float


def tell(client: OpenAI, model: str, action: str, person: Entity) -> Told:
    began, text, first, finish = time.perf_counter(), "", 0.0, None
    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": _PROMPT.format(person.name)}],
        temperature=0,
        max_tokens=40,
        stream=True,
        extra_body={"guard": {"on": "answer", "action": action}},
    ):
        text, finish = text + (chunk.choices[0].delta.content or ""), chunk.choices[0].finish_reason
        first = first or (time.perf_counter() - began if text else 0)
    return Told(text, finish == "length", first)


def counts(marker: Marker, people: list[Entity], told: list[Told]) -> Iterator[tuple[int, int]]:
    """Each biography's false claims, and its true ones."""
    for person, each in zip(people, told, strict=True):
        task = replace(exam.description(person.type, person.name), entity=person)
        wrong = [mark.wrong for mark in marker.mark(task, each.text, each.cut_off).claims.values()]
        yield sum(wrong), len(wrong) - sum(wrong)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("file", type=Path)
    parser.add_argument("--people", type=int, default=60)
    args = parser.parse_args()
    everyone = read_entities([args.file], 10**6)
    held_out = [each for each in everyone if split_of(each.name) == "test"]
    people = held_out[:: max(len(held_out) // args.people, 1)][: args.people]
    client = OpenAI(base_url=f"{args.url}/v1", api_key="none", timeout=3600)
    model, marker, plain = client.models.list().data[0].id, Marker(everyone), None

    for action in _ACTIONS:
        with ThreadPoolExecutor(len(people)) as pool:
            told = list(pool.map(partial(tell, client, model, action), people))
        found = np.array([*counts(marker, people, told)])
        plain = found if plain is None else plain
        most = len(people[0].attributes)  # Claims in one biography. `paired` takes shares.
        changes = [paired(column / most)[1:3] for column in (found - plain).T]
        intervals = (np.array(changes) * most * len(people)).round().tolist()
        print(f"{action}: {found.sum(0)} false and true claims; their changes lie in {intervals}")
        print(f"  median wait for text: {np.median([each.first_seconds for each in told]):.1f} s")


if __name__ == "__main__":
    main()
