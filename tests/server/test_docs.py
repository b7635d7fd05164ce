"""The docs' own examples, which later releases must keep working.

Those that need the real model are in test_default_model.py, and each guide has a test of its own.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from knowsteer_server import cli
from support import servers
from support.served import MODEL, QUESTION, Served

ROOT = Path(__file__).parents[2]
PAGES = {p.name: p.read_text("utf-8") for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(language, *pages):
    found = (re.findall(rf"```(?:{language})\n(.*?)```", PAGES[page], re.DOTALL) for page in pages)
    return [block for each in found for block in each]


def commands(name):
    """The words after this one, in each line of the shell that runs it."""
    text = "".join(blocks("sh|text", *sorted(PAGES)))
    text = re.sub(r"\s*\\\n\s*", " ", text)
    lines = re.findall(rf"^(?:\w+=\S+ )*(?:uv run (?:--\S+ \S+ )*)?{name} (.*)", text, re.MULTILINE)
    # One with brackets is a synopsis, and a gap comes before an explanation.
    return [line.partition("     ")[0] for line in lines if not re.search(r"\[[A-Za-z]", line)]


@pytest.fixture(scope="module")
def served(folder_of):
    folder, flags = folder_of("llama"), [f"--served-model-name={MODEL}"]
    settings = {"profile": folder / "profile", "enable_research_api": True}
    with servers.in_thread(folder, flags=flags, **settings) as url:
        yield Served(url, "transformers", "llama", [])


@pytest.mark.parametrize("line", commands("knowsteer"))
def test_each_command_parses(line):
    assert callable(cli._parse(shlex.split(line, comments=True)).run)


def json_examples():
    """Each request, with the response that follows it, if one does."""
    texts = blocks("json", "api.md", "guard.md")
    shown = [json.loads(text if text.startswith("{") else f"{{{text}}}") for text in texts]
    for request, after in zip(shown, [*shown[1:], {}], strict=True):
        is_verdict = "triggered" in request.get("guard", {})
        if request.keys() & {"messages", "guard"} and not (is_verdict or "choices" in request):
            responds = "choices" in after or "triggered" in after.get("guard", {})
            yield request, after if responds else {}


def missing(shown, actual, path=""):
    if isinstance(shown, dict) and isinstance(actual, dict):
        lost = [f"{path}.{key}" for key in shown.keys() - actual.keys()]
        shared = shown.keys() & actual.keys()
        return lost + [
            m for key in shared for m in missing(shown[key], actual[key], f"{path}.{key}")
        ]
    if isinstance(shown, list) and shown and actual:
        return missing(shown[0], actual[0], f"{path}[0]")
    return []


@pytest.mark.parametrize(("request_", "shown"), list(json_examples()), ids=lambda _: "")
def test_each_request_gets_the_fields_that_are_shown(served, request_, shown):
    body = {"messages": QUESTION, "max_tokens": 8, "temperature": 0} | request_ | {"model": MODEL}
    response = served.post("/v1/chat/completions", **body)
    assert response.status_code == 200, response.text
    assert missing(shown, response.json()) == []


CURLS = re.findall(
    r"^curl (?:-X (\w+) )?\S+:8000(\S+)\s.*?-d '(.*?)'$",
    "".join(blocks("sh", "api.md", "guard.md", "research.md")),
    re.MULTILINE | re.DOTALL,
)


@pytest.mark.parametrize(("method", "path", "body"), CURLS, ids=[path for _, path, _ in CURLS])
def test_each_curl_is_answered(served, method, path, body):
    fields = json.loads(re.sub(r'"layer": \d+', '"layer": 1', body))
    response = served.send(method or "POST", path, **fields)
    assert response.status_code == 200, response.text


def test_the_activations_example_runs(served):
    (code,) = blocks("python", "research.md")
    code = code.replace("http://127.0.0.1:8000", served.url).replace("8, 21", "0, 2")
    exec(code.replace("1.21", "1.2"), made := {})
    assert made["streams"]["1.2"].shape == (1, 64)


def test_every_documented_metric_is_served(served):
    rows = re.findall(r"^\| (`.*?) \|", PAGES["operations.md"].partition("## Metrics")[2], re.M)
    names = re.findall(r"`(\w+)`", " ".join(rows))
    assert len(names) > 10
    assert [name for name in names if f"# HELP knowsteer_{name} " not in served.metrics()] == []


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-m", "knowsteer_server"], [Path(sys.executable).with_name("knowsteer")]],
    ids=["module", "script"],
)
def test_the_command_runs(command):
    done = subprocess.run([*command, "serve", "--help"], capture_output=True, text=True, check=True)
    assert "--profile" in done.stdout
