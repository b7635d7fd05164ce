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
from knowsteer.calibrate import config, estimate
from knowsteer.calibrate.collect import engine
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.data import sources
from knowsteer_server.cli import main
from support import scripted

SMALL = {"screened": 1, "finalists": 2, "judged": 2, "tested": 2, "documents": 10}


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


@pytest.fixture
def calibrate(tmp_path, monkeypatch):
    model = scripted.save(tmp_path / "model", " France")
    cues = "knowsteer.calibrate.collect.labels.unfinished_answer"
    monkeypatch.setattr(cues, lambda _, entity: f"{entity.name} is")
    monkeypatch.setattr("knowsteer_server.cli.calibrate.QUICK", replace(config.QUICK, **SMALL))
    monkeypatch.setattr("knowsteer_common.statistics._RESAMPLES", 5)
    command = ["calibrate", str(model), f"--out={tmp_path}/out", "--quick", "--batch-size=64"]
    return lambda *flags: main([*command, *flags])


def test_it_fetches_its_data_says_how_long_it_will_take_and_does_without_popqa(
    working, calibrate, tmp_path, caplog
):
    calibrate("--stages", "dose", "recognition", "uncertainty")
    manifest = load_profile(tmp_path / "out").manifest
    assert manifest.readouts.keys() == {"known", "unknown", "risk"}
    assert manifest.presets.keys() == {"cautious", "confident"}
    assert re.search(r"(?s)popqa.*goes on with.*will take about \d+ min.*Stage 1 of", caplog.text)


@pytest.mark.parametrize(
    ("source", "flags"), [("WIKIDATA", ["--entities", "--text"]), ("WIKIPEDIA", ["--text"])]
)
def test_a_failed_download_lists_what_to_give_before_the_model_is_loaded(
    working, calibrate, monkeypatch, source, flags
):
    working.remove(source)
    monkeypatch.delattr(engine, "load_model")
    with pytest.raises(SystemExit, match="answered 403") as stopped:
        calibrate()
    assert re.findall(r"\n  (--\w+) FILE", str(stopped.value)) == flags


def test_the_estimate_is_the_workload_at_the_trials_speed(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "_seconds_per_token", lambda _: (0.01, 0.02))
    model = LanguageModel(str(folder_of("llama")), tmp_path)
    effort = replace(config.FULL, entities=1000)  # 2,800 prompts, of 32 tokens and 12 more.
    text = estimate.estimate(model, effort, ["label"])
    assert "100 tokens/s read and 50 written" in text
    assert "about 27 min" in text
