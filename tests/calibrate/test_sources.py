"""The public sources' loaders, against a local mock. Its SPARQL runs on a real query engine."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
import rdflib

from knowsteer.calibrate import downloads as sources
from knowsteer.calibrate.answers import read_labelled
from knowsteer.calibrate.downloads import Downloads
from knowsteer.calibrate.sources import read_documents, read_entities, read_questions
from knowsteer_common import questions
from knowsteer_common.errors import KnowsteerError

PREFIXES = """
@prefix wd: <http://www.wikidata.org/entity/> .
@prefix wdt: <http://www.wikidata.org/prop/direct/> .
@prefix wikibase: <http://wikiba.se/ontology#> .
@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
@prefix xsd: <http://www.w3.org/2001/XMLSchema#> .
wd:Q1 rdfs:label "drama film"@en, "Filmdrama"@de . wd:Q2 rdfs:label "Shared Name"@mul .
wd:Q3 wdt:P279 wd:Q515 .
wd:Q4 wdt:P31 wd:Q11424; wikibase:sitelinks 300; rdfs:label "No Director"@en; wdt:P136 wd:Q1 .
"""
DATE = '"1975-06-20T00:00:00Z"^^xsd:dateTime'
FACTS = {
    "player": f"wdt:P106 wd:Q3665646; wdt:P19 wd:Q2; wdt:P569 {DATE}; wdt:P54 wd:Q2",
    "movie": f"wdt:P31 wd:Q11424; wdt:P57 wd:Q2, []; wdt:P577 {DATE}; "
    "wdt:P136 wd:Q1; wdt:P161 wd:Q2",
    "city": 'wdt:P31 wd:Q3; wdt:P17 wd:Q2; wdt:P1082 520000.0, 9; wdt:P625 "Point(-4.84 45.76)"',
    "song": f"wdt:P7937 wd:Q7366; wdt:P175 wd:Q2; wdt:P577 {DATE}; wdt:P136 wd:Q2",
}
ITEMS = "".join(
    f'wd:{kind}{links} {facts}; wikibase:sitelinks {links}; rdfs:label "{kind} {links}"@en, '
    '"other"@mul .\n'
    for kind, facts in FACTS.items()
    for links in (2, 10, 200)
)
POPQA = 'id\tsubj\tprop\tquestion\tpossible_answers\n1\tJaws\tdirector\tWho?\t"[""A"", ""B""]"\n'
ASKED = {"question": "how long", "passages": "passage 1:An hour.\n\npassage 2:Or two.\n\n"}
RAGTRUTH = {
    "source_info.jsonl": [
        {"source_id": "1", "task_type": "QA", "source_info": ASKED, "prompt": "Briefly"},
        {
            "source_id": "2",
            "task_type": "Summary",
            "source_info": "News.",
            "prompt": "Sum up:\nNews.",
        },
        {"source_id": "3", "task_type": "Data2txt", "source_info": {"stars": 3}}
        | {"prompt": "Instruction:\nDescribe it. Structured data:\n{'stars': 3}\nOverview:"},
    ],
    "response.jsonl": [
        {"source_id": source, "quality": quality, "response": "Six hours."}
        | {"labels": [{"start": 0, "end": 3, "text": "Six"}]}
        for source, quality in [("1", "good"), ("1", "truncated"), ("2", "good"), ("3", "good")]
    ],
}


@pytest.fixture
def agents():
    """The User-Agent of each request that the mock gets."""
    return []


@pytest.fixture
def mock(monkeypatch, agents):
    """Yields a list of faults, which the mock answers with first: a status, a body and any wait."""
    graph, faults, titles = (
        rdflib.Graph().parse(data=PREFIXES + ITEMS, format="turtle"),
        [],
        count(),
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            agents.append(self.headers["User-Agent"])
            status, body, *wait = faults.pop(0) if faults else (200, self.body(url.path, url.query))
            self.send_response(status if "knowsteer" in self.headers["User-Agent"] else 403)
            for value in filter(None, wait or ["0"]):
                self.send_header("Retry-After", value)
            self.end_headers()
            self.wfile.write(body)

        def body(self, path, query):
            query = dict(parse_qsl(query))
            if path == "/WIKIDATA":
                return graph.query(query["query"]).serialize(format="json")
            if path == "/SQUAD":
                asked = [{"question": "Who?", "answers": [], "is_impossible": True}]
                article = {"paragraphs": [{"context": "No one.", "qas": asked}]}
                return json.dumps({"data": [article]}).encode()
            if path.startswith("/RAGTRUTH/"):
                return "\n".join(map(json.dumps, RAGTRUTH[path.rpartition("/")[2]])).encode()
            if path == "/POPQA":
                return POPQA.encode()
            pages = [{"title": "Stub", "extract": "Short."}, {"title": "Empty"}]
            pages += [{"title": (n := next(titles)), "extract": f"{n} " + "word " * 70}]
            return json.dumps({"query": {"pages": pages}}).encode()

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    for name in ("WIKIDATA", "WIKIPEDIA", "POPQA", "SQUAD", "RAGTRUTH"):
        monkeypatch.setattr(sources, name, f"http://127.0.0.1:{server.server_port}/{name}")
    yield faults
    server.shutdown()
    server.server_close()


def test_wikidata_gives_famous_and_obscure_entities_of_each_type(mock, tmp_path):
    mock.append((429, b""))
    found = {
        each.name: each.attributes for each in read_entities(Downloads(tmp_path).wikidata(), 99)
    }
    assert found.keys() == {f"{kind} {links}" for kind in FACTS for links in (2, 200)}
    assert found["movie 2"] == {
        "director": ["Shared Name"],
        "release_year": ["1975"],
        "genre": ["drama"],
        "cast": ["Shared Name"],
    }
    assert found["city 200"] == {
        "country": ["Shared Name"],
        "population": ["520000", "9"],
        "coordinates": ["45.760, -4.840"],
    }


def test_squad_keeps_its_passages_and_its_unanswerable_questions(mock, tmp_path):
    (row,) = questions.read_questions(Downloads(tmp_path).squad())
    assert (row.context, row.question, row.answers) == ("No one.", "Who?", [])


def test_ragtruth_becomes_a_file_of_labelled_answers(mock, tmp_path):
    (path,) = Downloads(tmp_path).ragtruth()
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(row["question"], row["documents"]) for row in rows] == [
        ("how long", ["An hour.", "Or two."]),
        ("Sum up:", ["News."]),
        ("Describe it.", ["{'stars': 3}"]),
    ]
    assert [(each.source, each.unsupported) for each in read_labelled(path, 9)] == [
        (f"ragtruth_{task}", [(0, 3)]) for task in ("qa", "summary", "data2txt")
    ]


def test_popqa_and_wikipedia_are_fetched_once(mock, tmp_path):
    for _ in range(2):
        (row,) = read_questions(Downloads(tmp_path).popqa(), 9)
        assert (row.entity, row.relation, row.answers) == ("Jaws", "director", ["A", "B"])
        documents = read_documents(Downloads(tmp_path).wikipedia(3), 9)
        assert [text[:6] for text in documents] == ["0 word", "1 word", "2 word"]
        mock.append((404, b""))


@pytest.mark.parametrize(
    ("faults", "words"),
    [([(503, b"")] * 5, "answered 503"), ([(200, b'{"query": {"pa')], "cut off")],
)
def test_a_failed_download_names_the_cause_and_keeps_nothing(mock, tmp_path, faults, words):
    mock.extend(faults)
    with pytest.raises(KnowsteerError, match=words):
        Downloads(tmp_path).wikipedia(3)
    assert not [*tmp_path.iterdir()]


def test_the_contact_goes_to_wikimedia_alone(mock, agents, tmp_path, caplog):
    downloads = Downloads(tmp_path, "https://example.org/contact")
    downloads.wikipedia(1)
    downloads.popqa()
    assert re.fullmatch(r"knowsteer/\S+ \(https://example.org/contact\) httpx/\S+", agents[0])
    assert re.fullmatch(r"knowsteer/\S+ httpx/\S+", agents[1])
    assert "--contact" not in caplog.text
    Downloads(tmp_path).wikipedia(2)
    assert caplog.text.count("--contact") == 1


def test_a_busy_source_is_never_asked_again_sooner_than_it_says(mock, tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(sources, "time", SimpleNamespace(sleep=waits.append, time=lambda: 0))
    mock.extend((429, b"", wait) for wait in (None, "200", "Thu, 01 Jan 1970 00:00:30 GMT"))
    assert len(read_documents(Downloads(tmp_path).wikipedia(1), 9)) == 1
    mock.append((429, b"", "3600"))
    with pytest.raises(KnowsteerError, match="answered 429, with Retry-After: 3600"):
        Downloads(tmp_path).wikipedia(2)
    assert waits == [5, 200, 30]
