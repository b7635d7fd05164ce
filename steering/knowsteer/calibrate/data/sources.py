"""Public data, for a calibration that is given no files. Downloads are kept as JSON Lines."""

import json
import random
import re
import sysconfig
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

from knowsteer.calibrate.data.files import read_questions
from knowsteer_common.errors import KnowsteerError

WIKIDATA = "https://query.wikidata.org/sparql"
WIKIPEDIA = "https://en.wikipedia.org/w/api.php"
POPQA = "https://huggingface.co/datasets/akariasai/PopQA/resolve/main/test.tsv"

# For each type: what makes an item one, the sitelinks of a famous one, and its properties.
_TYPES = {
    "player": ("wdt:P106 wd:Q3665646", 35, {"birthplace": 19, "birth_year": 569, "teams": 54}),
    "movie": (
        "wdt:P31 wd:Q11424",
        55,
        {"director": 57, "release_year": 577, "genre": 136, "cast": 161},
    ),
    "city": (
        "wdt:P31|wdt:P31/wdt:P279 wd:Q515",
        120,
        {"country": 17, "population": 1082, "coordinates": 625},
    ),
    "song": (
        "wdt:P31|wdt:P7937 wd:Q7366",
        20,
        {"performer": 175, "publication_year": 577, "genre": 136},
    ),
}
_OBSCURE_SITELINKS, _PER_FILE = 4, 600
# Wikidata files a name that many languages share under "mul".
_QUERY = """
PREFIX wd: <http://www.wikidata.org/entity/>
PREFIX wdt: <http://www.wikidata.org/prop/direct/>
PREFIX wikibase: <http://wikiba.se/ontology#>
PREFIX rdfs: <http://www.w3.org/2000/01/rdf-schema#>
SELECT ?item ?links ?name ?attribute ?value ?label WHERE {{
  {{ SELECT DISTINCT ?item ?links WHERE {{
    ?item {kind}; wikibase:sitelinks ?links. FILTER(?links {fame}) {required}
  }} LIMIT {limit} }}
  ?item rdfs:label ?name. FILTER(LANG(?name) IN ("en", "mul"))
  VALUES (?attribute ?property) {{ {properties} }}
  ?item ?property ?value.
  OPTIONAL {{ ?value rdfs:label ?label. FILTER(LANG(?label) IN ("en", "mul")) }}
}}"""
_TRIES, _LONGEST_WAIT = 5, 120
_SHORTEST_LEAD = 300


def wikidata(folder: Path) -> list[Path]:
    """A file of famous entities and one of obscure ones, for each of the paper's four types."""
    files = {}
    for kind, (_, links, _) in _TYPES.items():
        for fame, test in (("famous", f">= {links}"), ("obscure", f"<= {_OBSCURE_SITELINKS}")):
            files[folder / f"{kind}_{fame}.jsonl"] = partial(_entities, kind, test)
    return [_kept(path, rows, "--entities") for path, rows in tqdm(files.items(), "Wikidata")]


def _entities(kind: str, fame: str) -> Iterator[dict[str, Any]]:
    definition, _, properties = _TYPES[kind]
    query = _QUERY.format(
        kind=definition,
        fame=fame,
        required=" ".join(f"FILTER EXISTS {{ ?item wdt:P{p} [] }}" for p in properties.values()),
        limit=_PER_FILE,
        properties=" ".join(f'("{name}" wdt:P{p})' for name, p in properties.items()),
    )
    rows = _get(WIKIDATA, query=query, format="json").json()["results"]["bindings"]
    items: dict[str, tuple[int, str]] = {}
    facts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for row in rows:
        item, attribute = row["item"]["value"], row["attribute"]["value"]
        if item not in items or row["name"].get("xml:lang") == "en":
            items[item] = int(row["links"]["value"]), row["name"]["value"]
        if answer := _answer(attribute, row):
            facts[item][attribute].add(answer)
    for item, (_, name) in sorted(items.items(), key=lambda pair: (-pair[1][0], pair[0])):
        if facts[item].keys() == properties.keys():
            attributes = {key: sorted(answers) for key, answers in facts[item].items()}
            yield {"type": kind, "name": name, "attributes": attributes}


def _answer(attribute: str, row: dict[str, Any]) -> str | None:
    if row["value"]["type"] != "literal":  # An item, or Wikidata's mark for an unknown value.
        label: str = row.get("label", {}).get("value", "")
        return label.removesuffix(" film") if attribute == "genre" else label
    value: str = row["value"]["value"]
    if attribute == "coordinates":
        point = re.fullmatch(r"Point\((\S+) (\S+)\)", value)
        return point and f"{float(point[2]):.3f}, {float(point[1]):.3f}"
    number = re.match(r"\+?0*([0-9]+)", value)  # A quantity, or the year of a date.
    return number and number[1]


def popqa(folder: Path) -> list[Path]:
    """Shuffled, since the original is sorted by relation."""

    def rows() -> Iterator[dict[str, Any]]:
        (table := folder / "popqa.tsv").write_bytes(_get(POPQA).content)
        questions = read_questions([table], 10**6)
        random.Random(0).shuffle(questions)
        return (question.model_dump() for question in questions)

    return [_kept(folder / "popqa.jsonl", rows, "--questions")]


def wikipedia(folder: Path, count: int) -> list[Path]:
    """The opening sections of random articles."""

    def rows() -> Iterator[dict[str, Any]]:
        found: dict[str, str] = {}
        with tqdm(desc="Wikipedia", total=count) as progress:
            for _ in range(count):  # Each call brings 20, so this bound is generous.
                pages = _get(
                    WIKIPEDIA,
                    **{"action": "query", "format": "json", "formatversion": 2},
                    **{"generator": "random", "grnnamespace": 0, "grnlimit": 20},
                    **{"prop": "extracts", "exintro": 1, "explaintext": 1},
                ).json()["query"]["pages"]
                leads = {page["title"]: page.get("extract", "") for page in pages}
                found |= {k: text for k, text in leads.items() if len(text) >= _SHORTEST_LEAD}
                progress.update(min(len(found), count) - progress.n)
                if len(found) >= count:
                    break
        return ({"title": title, "text": text} for title, text in found.items())

    return [_kept(folder / f"wikipedia_{count}.jsonl", rows, "--text")]


def python_code(count: int) -> list[str]:
    """Passages from the middle of the modules of Python's own library."""
    passages = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text("utf-8")
        if (start := source.find("\ndef ", len(source) // 3)) >= 0:
            passages.append(source[start + 1 : start + 2000])
    return passages[:count]


def _kept(path: Path, rows: Callable[[], Iterable[dict[str, Any]]], flag: str) -> Path:
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lines = [json.dumps(row) + "\n" for row in rows()]
        cause = None if lines else "the source sent no usable row"
    except httpx.HTTPStatusError as error:
        cause = f"{error.request.url.host} answered {error.response.status_code}"
    except httpx.HTTPError as error:
        cause = f"{error.request.url.host}: {error}"
    except (ValueError, KeyError) as error:
        cause = f"the answer is cut off, or has another form ({error!r})"
    if cause:
        raise KnowsteerError(f"Cannot fetch {path.name}: {cause}. Try again, or give {flag} FILE.")
    path.with_suffix(".part").write_text("".join(lines), "utf-8")
    return path.with_suffix(".part").replace(path)


def _get(url: str, **params: Any) -> httpx.Response:
    """Waits as long as a busy source asks."""
    headers = {"User-Agent": f"knowsteer/{version('knowsteer')} httpx/{httpx.__version__}"}
    for attempt in range(1, _TRIES + 1):
        response = httpx.get(
            url, params=params or None, headers=headers, timeout=90, follow_redirects=True
        )
        if response.status_code not in (429, 502, 503, 504) or attempt == _TRIES:
            break
        wait = response.headers.get("Retry-After", "")
        time.sleep(min(int(wait) if wait.isdecimal() else 2**attempt, _LONGEST_WAIT))
    return response.raise_for_status()
