"""Public data, for a full calibration that is given none of its own."""

import json
import logging
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from email.utils import mktime_tz, parsedate_tz
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx
from tenacity import RetryCallState, Retrying, retry_if_result
from tqdm import tqdm

from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import distinct, read_questions

log = logging.getLogger(__name__)

WIKIDATA = "https://query.wikidata.org/sparql"
WIKIPEDIA = "https://en.wikipedia.org/w/api.php"
SQUAD = "https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v2.0.json"
POPQA = "https://huggingface.co/datasets/akariasai/PopQA/resolve/main/test.tsv"
RAGTRUTH = "https://raw.githubusercontent.com/ParticleMedia/RAGTruth/main/dataset"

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
_TRIES, _FIRST_WAIT, _LONGEST_WAIT = 5, 5, 300  # The waits are in seconds.
_SHORTEST_LEAD = 300
_RANDOM_LEADS = {
    **{"action": "query", "format": "json", "formatversion": 2},
    **{"generator": "random", "grnnamespace": 0, "grnlimit": 20},
    **{"prop": "extracts", "exintro": 1, "explaintext": 1},
}


class Downloads:
    """Each is fetched once, and kept in `folder` as JSON Lines."""

    def __init__(self, folder: Path, contact: str = "") -> None:
        """`contact` is an email address or a URL, which goes to Wikimedia alone."""
        if not (contact.isascii() and contact.isprintable()):
            raise KnowsteerError(f"--contact takes one line of ASCII; got {contact!r}.")
        self._folder, self._contact, self._warned = folder, contact.strip(), False

    def wikidata(self) -> list[Path]:
        """A file of famous entities and one of obscure ones, for each of the paper's four types."""
        files = {}
        for kind, (_, links, _) in _TYPES.items():
            for fame, test in (("famous", f">= {links}"), ("obscure", f"<= {_OBSCURE_SITELINKS}")):
                files[f"{kind}_{fame}"] = self._entities(kind, test)
        return [self._kept(name, rows) for name, rows in tqdm(files.items(), "Wikidata")]

    def _entities(self, kind: str, fame: str) -> Iterator[dict[str, Any]]:
        definition, _, properties = _TYPES[kind]
        query = _QUERY.format(
            kind=definition,
            fame=fame,
            required=" ".join(
                f"FILTER EXISTS {{ ?item wdt:P{p} [] }}" for p in properties.values()
            ),
            limit=_PER_FILE,
            properties=" ".join(f'("{name}" wdt:P{p})' for name, p in properties.items()),
        )
        rows = self._wikimedia(WIKIDATA, query=query, format="json")["results"]["bindings"]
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

    def wikipedia(self, count: int) -> list[Path]:
        """The opening sections of random articles."""
        return [self._kept(f"wikipedia_{count}", self._leads(count))]

    def _leads(self, count: int) -> Iterator[dict[str, Any]]:
        found: dict[str, str] = {}
        with tqdm(desc="Wikipedia", total=count) as progress:
            for _ in range(count):  # Each call brings 20, so this bound is generous.
                pages = self._wikimedia(WIKIPEDIA, **_RANDOM_LEADS)["query"]["pages"]
                leads = {page["title"]: page.get("extract", "") for page in pages}
                found |= {k: text for k, text in leads.items() if len(text) >= _SHORTEST_LEAD}
                progress.update(min(len(found), count) - progress.n)
                if len(found) >= count:
                    break
        yield from ({"title": title, "text": text} for title, text in found.items())

    def popqa(self) -> list[Path]:
        return self._shuffled(POPQA, "popqa.tsv")

    def squad(self) -> list[Path]:
        return self._shuffled(SQUAD, "squad2.json")

    def ragtruth(self) -> list[Path]:
        """Answers from documents, in which people marked the unsupported spans (Niu et al.)."""

        def table(name: str) -> Iterator[dict[str, Any]]:
            return map(json.loads, _get(f"{RAGTRUTH}/{name}.jsonl").content.splitlines())

        def rows() -> Iterator[dict[str, Any]]:
            prompts = {row["source_id"]: _ragtruth_prompt(row) for row in table("source_info")}
            for row in table("response"):
                if row["quality"] == "good":  # The others are cut short, or decline in error.
                    spans = [{"start": x["start"], "end": x["end"]} for x in row["labels"]]
                    yield prompts[row["source_id"]] | {"answer": row["response"], "spans": spans}

        return [self._kept("ragtruth", rows())]

    def _shuffled(self, url: str, name: str) -> list[Path]:
        """A published set of questions, which comes sorted by relation or by article."""

        def rows() -> Iterator[dict[str, Any]]:
            (table := self._folder / name).write_bytes(_get(url).content)
            questions = distinct(read_questions([table]))
            random.Random(0).shuffle(questions)
            yield from (question.model_dump(exclude_defaults=True) for question in questions)

        return [self._kept(Path(name).stem, rows())]

    def _wikimedia(self, url: str, **params: Any) -> Any:
        if not self._contact and not self._warned:
            self._warned = True
            log.warning(
                "Wikimedia may slow or refuse a program that gives no contact. "
                "Give your email address or a URL with --contact."
            )
        return _get(url, self._contact, params).json()

    def _kept(self, name: str, rows: Iterator[dict[str, Any]]) -> Path:
        """`rows` must be a generator, so that nothing is fetched for a file that is there."""
        if (path := self._folder / f"{name}.jsonl").exists():
            return path
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            lines = [json.dumps(row) + "\n" for row in rows]
            cause = None if lines else "the source sent no usable row"
        except httpx.HTTPStatusError as error:
            cause = f"{error.request.url.host} answered {error.response.status_code}"
            if wait := error.response.headers.get("Retry-After"):
                cause += f", with Retry-After: {wait}"
        except httpx.HTTPError as error:
            cause = f"{error.request.url.host}: {error}"
        except (ValueError, KeyError) as error:
            cause = f"the answer is cut off, or has another form ({error!r})"
        if cause:
            raise KnowsteerError(f"Cannot fetch {path.name}: {cause}.")
        path.with_suffix(".part").write_text("".join(lines), "utf-8")
        return path.with_suffix(".part").replace(path)


def _get(url: str, contact: str = "", params: dict[str, Any] | None = None) -> httpx.Response:
    """Waits as long as a busy source asks. If that is too long, it gives up."""
    agent = f"knowsteer/{version('knowsteer')} " + (f"({contact}) " if contact else "")
    headers = {"User-Agent": f"{agent}httpx/{httpx.__version__}"}
    retrying = Retrying(
        retry=retry_if_result(lambda response: response.status_code in (429, 502, 503, 504)),
        wait=_wait,
        stop=lambda state: state.attempt_number == _TRIES or _wait(state) > _LONGEST_WAIT,
        retry_error_callback=_response,
        sleep=time.sleep,
    )
    response = retrying(
        httpx.get, url, params=params, headers=headers, timeout=90, follow_redirects=True
    )
    return response.raise_for_status()


def _response(state: RetryCallState) -> Any:
    return state.outcome and state.outcome.result()


def _wait(state: RetryCallState) -> float:
    asked = _response(state).headers.get("Retry-After", "")
    if date := parsedate_tz(asked):
        return max(mktime_tz(date) - time.time(), 0)
    return float(asked if asked.isdecimal() else _FIRST_WAIT * 2 ** (state.attempt_number - 1))


def _ragtruth_prompt(row: dict[str, Any]) -> dict[str, Any]:
    given, task = row["source_info"], row["task_type"].lower()
    if task == "qa":
        passages = re.split(r"(?:^|\n)passage \d+:", given["passages"])
        question, documents = given["question"], [*filter(None, map(str.strip, passages))]
    else:
        instruction = row["prompt"].removeprefix("Instruction:").strip()
        question, documents = re.split(r"\n| Structured data:", instruction)[0], [str(given)]
    return {"source": row["source_id"], "task": task, "question": question, "documents": documents}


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
