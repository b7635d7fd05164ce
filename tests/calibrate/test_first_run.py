"""`knowsteer calibrate MODEL --out DIR` with no data flags, against a local mock of the sources."""

import json
import re
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlsplit

import pytest

from knowsteer.artifacts.profile import load_profile
from knowsteer.calibrate import config, estimate, replies
from knowsteer.calibrate import downloads as sources
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.sources import Data
from knowsteer.calibrate.stages import label
from knowsteer_common.grading import check_answers
from knowsteer_server.cli import main
from support import scripted

SMALL = {"screened": 1, "finalists": 2, "judged": 2, "tested": 2, "max_documents": 10}


def bindings(query):
    """Ten entities. The model says France, which is right of the famous."""
    famous = ">=" in query
    for number in range(10):
        name = f"N{number} {'Paris' if famous else 'Zq'}"
        for attribute in re.findall(r'\("(\w+)" wdt:', query):
            values = {"item": name, "links": "1", "name": name, "attribute": attribute}
            row = {key: {"value": value} for key, value in values.items()}
            yield row | {
                "value": {"type": "uri"},
                "label": {"value": "France" if famous else "Peru"},
            }


@pytest.fixture
def working(monkeypatch):
    """The sources that answer. Any other gives a 403, as behind a firewall."""
    working, titles = {"WIKIDATA", "WIKIPEDIA"}, count()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            self.send_response(200 if url.path[1:] in working else 403)
            self.end_headers()
            rows = [*bindings(dict(parse_qsl(url.query)).get("query", ""))]
            pages = [{"title": (n := next(titles)), "extract": f"{n} " + "the river ran " * 25}]
            body = {"results": {"bindings": rows}, "query": {"pages": pages}}
            self.wfile.write(json.dumps(body).encode())

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    for name, value in list(vars(sources).items()):
        if name.isupper() and str(value).startswith("https://"):
            monkeypatch.setattr(sources, name, f"http://127.0.0.1:{server.server_port}/{name}")
    facts = {"director": 57, "screenwriter": 58}
    monkeypatch.setattr(sources, "_TYPES", {"movie": ("wdt:P31 wd:Q11424", 55, facts)})
    yield working
    server.shutdown()
    server.server_close()


def data(folder, **settings):
    return Data(config.CalibrationConfig(out=folder, **settings))


def test_a_quick_run_needs_nothing_but_the_model(tmp_path, monkeypatch, caplog):
    """A tiny model knows no real fact, so its labels are stand-ins."""
    model = scripted.save(tmp_path / "model", " France")
    monkeypatch.setattr(
        "knowsteer.calibrate.labels._sample", lambda _, b: [sum(t) % 2 == 0 for t, *_ in b]
    )
    small = replace(config.QUICK, **SMALL, max_entities=48, exam_size=48)
    monkeypatch.setattr(config, "QUICK", small)
    monkeypatch.setattr("knowsteer_common.statistics._RESAMPLES", 5)
    monkeypatch.setitem(replies.REPLY_TOKENS, "question", 4)
    monkeypatch.delattr(sources, "_get")
    main(
        [
            "calibrate",
            str(model),
            f"--out={tmp_path}/out",
            "--quick",
            "--batch-size=64",
            "--stages",
            "label",
            "dose",
            "recognition",
        ]
    )
    manifest = load_profile(tmp_path / "out").manifest
    assert manifest.readouts.keys() == manifest.directions.keys() == {"known", "unknown"}
    files = {"entities": ["bundled/entities.jsonl"], "text": ["bundled/text.txt"]}
    assert manifest.provenance["files"] == files
    assert re.search(r"(?s)will take about \d+ min.*Stage 1 of", caplog.text)


def test_the_bundled_data_is_enough_for_a_quick_run_and_can_be_graded(tmp_path):
    bundled = data(tmp_path, quick=True)
    entities = bundled.entities(10**6)
    assert (len(entities), len(bundled.texts(10**6)), bundled.tasks) == (600, 94, [])
    for entity in entities:
        for attribute, answers in entity.attributes.items():
            check_answers(attribute, answers, entity.name)


@pytest.mark.parametrize("down", [set(), {"WIKIDATA"}, {"WIKIDATA", "WIKIPEDIA"}])
def test_a_full_run_goes_on_without_a_source_and_says_what_it_used(working, tmp_path, down, caplog):
    working -= down
    found = data(tmp_path, max_documents=3, extra_documents=1, sae_tokens=1)
    assert (len(found.entities(20)), len(found.texts(3)), found.tasks) == (20, 3, [])
    flags = {"WIKIDATA": "entities", "WIKIPEDIA": "text"}
    for source, flag in flags.items():
        folder = "bundled" if source in down else "data"
        assert {name.split("/")[0] for name in found.provenance["files"][flag]} == {folder}
    assert found.provenance["unreached"].keys() == {"questions", "passages", *map(flags.get, down)}
    assert "answered 403. This run goes on without it" in caplog.text


def test_the_estimate_is_the_workload_at_the_trials_speed(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "_seconds_per_token", lambda _: (0.01, 0.025))
    model = LanguageModel(str(folder_of("llama")), tmp_path)
    effort = replace(config.FULL, max_entities=1010)  # 3,030 prompts, of 32 tokens and 12 more.
    text = estimate.estimate(model, effort, [label.STAGE])
    assert "100 tokens/s read and 40 written" in text
    assert "about 32 min" in text
