"""`knowsteer ask`, and the client's knowledge check and guard."""

import json
import sys

import pytest

from knowsteer_client import Client, MissingReceiptError
from knowsteer_server.cli import main
from support.mock import mock

QUESTION = "Who directed the movie Jaws?"


@pytest.fixture
def ask(real, capsys):
    def run(*words):
        main(["ask", *words, f"--url={real}", "--api-key=sesame", "--max-tokens=6"])
        return capsys.readouterr().out

    return run


def test_json_is_the_reply_and_the_text_says_the_same(ask, real):
    reply = json.loads(ask(QUESTION, "--steer", "known=2", "--json"))
    assert (reply["steering"][0]["alpha"], len(reply["token_scores"])) == (8, 6)
    text = ask(QUESTION, "--steer", "known=2")
    assert f"risk     {reply['knowledge']['risk']:.2f}" in text
    assert "steered  add known by 8, at layer 0" in text
    assert "\x1b" not in text
    with Client(real, api_key="sesame") as client:
        names = [each.text for each in client.knowledge(QUESTION).entities]
    assert names == [each["text"] for each in reply["knowledge"]["entities"]] != []


@pytest.mark.parametrize("words", [[QUESTION, "--guard"], ["--guard", QUESTION]])
def test_the_guard_alone_abstains(ask, words):
    text = ask(*words, "--max-risk=0")
    assert "I don't know.\n\n" in text
    assert "claim risk" in text
    assert "guard    fired (abstain)" in text


def test_a_terminal_gets_shading_and_none_of_the_models_control_codes(ask, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    text = ask("a \x1b[2J b", "--entity=\x1b[2J", "--score=epistemic")
    assert "\x1b[30;48;5;" in text.partition("shading  epistemic")[0]
    assert "entity   \ufffd[2J" in text


def test_a_server_that_ignores_the_guard_is_an_error():
    with mock() as server, Client(server.url) as client, pytest.raises(MissingReceiptError):
        client.chat(QUESTION, guard={"action": "abstain"})
