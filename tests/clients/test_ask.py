"""`knowsteer ask`, and the client's knowledge check and guard."""

import json
import sys

import pytest

from knowsteer_client import Client, MissingReceiptError, Reply
from knowsteer_client.terminal import shown
from knowsteer_server.cli import main
from support.mock import completion, mock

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


def test_documents_give_each_sentence_a_basis_and_its_sources(real):
    text, answer = "It is a song. France is the city.", "France is the city. Jaws is 77."
    with Client(real, api_key="sesame") as client:
        check = client.claims(QUESTION, answer, documents=text, extra={"guard": {}})
        recalled = client.claims(QUESTION, answer, documents=[{"text": text}], grounded=False)
        options = {"documents": [text], "claims": True, "max_tokens": 8, "temperature": 0}
        whole, chunks = client.chat(QUESTION, **options), list(client.stream(QUESTION, **options))
        assert client.knowledge(QUESTION, documents=text).answerable is not None
    (source,), unsupported = (sentence.sources for sentence in check.sentences)
    assert (source.document, text[source.start : source.end]) == (0, "France is the city.")
    assert (unsupported, check.guard.basis) == ([], "documents")
    assert {sentence.basis for sentence in recalled.sentences} == {"memory"}
    streamed = [(each.start, each.end) for chunk in chunks for each in chunk.sentences]
    assert streamed == [(each.start, each.end) for each in whole.sentences] != []


def test_a_document_is_sent_apart_and_each_sentence_is_shown(ask, tmp_path):
    (path := tmp_path / "manual.txt").write_bytes(b"\xef\xbb\xbfIt is a song.\r\n")
    reply = json.loads(ask(QUESTION, f"--document={path}", "--json"))
    (sentence, *_), text = reply["sentences"], ask(QUESTION, f"--document={path}")
    assert f"sentence risk {sentence['risk']:.2f}, by the documents: " in text


def test_a_sentence_is_shown_with_the_file_that_it_rests_on():
    source = {"document": 1, "start": 0, "end": 10, "text": "It is\nred."}
    first = {"index": 0, "start": 0, "end": 4, "risk": 0.03, "basis": "documents"}
    second = first | {"index": 1, "start": 5, "end": 10, "risk": 0.9}
    chunks = [
        Reply(text="Red. Ch", sentences=[first | {"sources": [source]}]),
        Reply(text="ic.", sentences=[second]),
    ]
    assert "".join(shown(chunks, None, ["a.txt", "b.txt"])).splitlines()[2:] == [
        'sentence risk 0.03, by the documents: "Red."',
        '  source b.txt: "It is red."',
        'sentence risk 0.90, by the documents: "Chic."',
        "  source none",
    ]


def test_a_server_that_gives_no_sentences_may_have_dropped_the_documents():
    def older(request):
        return completion(request, "Yes.", message={"claims": [], "answer_risk": 0.1})

    with mock(older) as server, Client(server.url) as client:
        assert client.chat(QUESTION, claims=True).answer_risk == 0.1
        with pytest.raises(MissingReceiptError, match="documents"):
            client.chat(QUESTION, claims=True, documents="Text.")
