"""Print the table of entities that a quick calibration uses, from two larger sets of tables.

Names and facts come only from Wikidata's tables. The famous ones just say which rows to take, and
add a city's population, which is in the public domain.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
_ATTRIBUTES = {
    "movie": ("director", "release_year", "genre"),
    "city": ("country", "population", "coordinates"),
    "song": ("performer", "publication_year", "genre"),
}
# One round of twelve rows. A capital marks a famous one.
_ROUND, _N_ROUNDS = "Movie City movie city Movie City Song song Movie City movie city", 50
_PER_COUNTRY, _LARGEST_OBSCURE_CITY = 4, 60_000


def _read(folder: Path, kind: str) -> list[Row]:
    return [*map(json.loads, (folder / f"{kind}.jsonl").read_bytes().splitlines())]


def _famous(rows: list[Row], ranked: list[Row]) -> Iterator[Row]:
    by_name = {row["name"]: row for row in rows}
    for known in ranked:
        if not (row := by_name.get(known["name"])):
            continue
        ours, theirs = row["attributes"], known["attributes"]
        if row["type"] == "song":  # A famous song has no id, and many songs share a name.
            if set(ours["performer"]) & set(theirs["performer"]):
                yield row
        elif row["id"] == known["id"]:
            if row["type"] == "city":
                ours["population"] = [*dict.fromkeys(ours["population"] + theirs["population"])]
            yield row


def _obscure(rows: list[Row], ranked: list[Row]) -> Iterator[Row]:
    names, countries = {row["name"] for row in ranked}, Counter[str]()
    for row in (each for each in rows if each["name"] not in names):
        if row["type"] == "city":
            countries[country := row["attributes"]["country"][0]] += 1
            population = int(row["attributes"]["population"][0])
            if countries[country] > _PER_COUNTRY or population > _LARGEST_OBSCURE_CITY:
                continue
        yield row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.bundled_entities", description=__doc__)
    parser.add_argument("wikidata", type=Path, help="a folder of TYPE.jsonl, in a random order")
    parser.add_argument("famous", type=Path, help="the same, with the most famous first")
    args = parser.parse_args()
    pools, used = dict[str, Iterator[Row]](), set[str]()
    for kind in _ATTRIBUTES:
        tables = _read(args.wikidata, kind), _read(args.famous, kind)
        pools[kind.title()], pools[kind] = _famous(*tables), _obscure(*tables)
    for pool in _ROUND.split() * _N_ROUNDS:
        row = next(each for each in pools[pool] if each["name"].casefold() not in used)
        used.add(row["name"].casefold())
        kept = {key: row[key] for key in ("type", "name", "id")}
        kept["attributes"] = {name: row["attributes"][name] for name in _ATTRIBUTES[row["type"]]}
        print(json.dumps(kept, ensure_ascii=False))


if __name__ == "__main__":
    main()
