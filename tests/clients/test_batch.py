"""`knowsteer batch`, with its tables read as a user of pandas would read them."""

import json

import pandas
import pytest
from pandas._libs.parsers import STR_NA_VALUES

from knowsteer_client import Client
from knowsteer_server.cli import main
from support.mock import CLAIMS_PROFILE, Raw, completion, mock


@pytest.fixture
def batch(tmp_path):
    """Runs it on a file with this text. Gives the error, if any, and a reader of the tables."""

    def run(url, text, *flags, name="prompts.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        try:
            main(["batch", str(tmp_path / name), f"--url={url}", f"--out={tmp_path}/out", *flags])
        except SystemExit as stop:
            return stop.code, read
        return None, read

    def read(table):
        return pandas.read_csv(tmp_path / "out" / f"{table}.csv")

    return run


def scored(request, tokens=("It", " is", "."), **message):
    rows = [{"index": i, "token": token, "known": i / 100} for i, token in enumerate(tokens)]
    return completion(request, "".join(tokens), message={"token_scores": rows, **message})


def test_the_tables_hold_what_a_real_server_gives(batch, real):
    prompts, names = ["Who directed Jaws?", "Hello, you"], ["known", "profile:1/7"]
    flags = ["--api-key=sesame", "--max-tokens=5", "--steer=unknown=2", "--claims"]
    text = f'ID,Prompt\na,{prompts[0]}\nb,"{prompts[1]}"\n'
    error, read = batch(real, text, *flags, "--prompt-scores", "--scores", *names)
    replies, tokens = read("replies"), read("tokens")
    assert (error, [*replies.id], [*replies.steered]) == (None, ["a", "b"], [True, True])
    with Client(real, api_key="sesame") as client:
        for row, prompt in enumerate(prompts):
            reply = client.chat(
                prompt,
                steering=[{"direction": "unknown", "strength": 2}],
                scores=names,
                **dict.fromkeys(("prompt_scores", "claims", "logprobs"), True),
                temperature=0,
                max_tokens=5,
            )
            parts = {"prompt": reply.knowledge.prompt_scores, "reply": reply.token_scores}
            for part, sent in parts.items():
                own = tokens[(tokens.row == row) & (tokens.part == part)]
                assert [*own.token_json.map(json.loads)] == [token.token for token in sent]
                expected = pandas.DataFrame(sent)[names].to_numpy(float)
                assert own[names].to_numpy() == pytest.approx(expected, abs=2e-3, nan_ok=True)
            assert [*own.logprob] == pytest.approx(reply.logprobs, abs=2e-3)
            assert replies.answer_risk[row] == pytest.approx(reply.answer_risk, abs=2e-3)
            assert (read("claims").row == row).sum() == len(reply.claims)


def test_no_text_is_lost_to_pandas_or_run_by_a_spreadsheet(batch):
    kept = [" ", "\n", "\r", "\r\n", "\t", '"', ",", "=", " -", "'s", " NA", "é"]
    marked = [*sorted(STR_NA_VALUES - {""}), "=A1", "-x", "@x", "'NA"]
    text = "prompt,shift,note,reply\n=1+1,-2,=cmd(),old\nNA,-0.5,fine,older\n"
    with mock(lambda request: scored(request, [*marked, *kept])) as server:
        _, read = batch(server.url, text)
    tokens, replies = read("tokens").query("row == 1"), read("replies")
    assert [*tokens.token] == [*(f"'{token}" for token in marked), *kept]
    assert [*tokens.token_json.map(json.loads)] == [*marked, *kept]
    assert tokens.known.dtype == float
    assert [*replies.prompt] == ["'=1+1", "'NA"]
    assert ([*replies["shift"]], [*replies.note]) == ([-2, -0.5], ["'=cmd()", "fine"])
    assert [*replies.input_reply] == ["old", "older"]
    assert {request["messages"][0]["content"] for request in server.requests} == {"=1+1", "NA"}


def test_a_failed_prompt_keeps_its_row_and_only_it_is_sent_again(batch):
    def answer(request):
        return (
            Raw(400, b"too long") if request["messages"][0]["content"] == "1" else scored(request)
        )

    with mock(answer) as server:
        error, read = batch(server.url, "question\n0\n1\n2\n")
        assert "1 requests failed" in error
        assert [*read("replies").error.str.contains("too long", na=False)] == [False, True, False]
        server.answer = scored
        error, read = batch(server.url, "question\n0\n1\n2\n")
    assert (error, len(server.requests), "error" in read("replies")) == (None, 4, False)
    assert [*read("replies").prompt] == [0, 1, 2]
    assert [*read("tokens").row] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("cells", "documents"),
    [
        ({"context": "It is red."}, [{"text": "It is red."}]),
        ({"Document": ["One.", "Two."]}, [{"text": "One."}, {"text": "Two."}]),
        ({"documents": [{"title": "A", "text": "B", "id": 7}]}, [{"title": "A", "text": "B"}]),
        ({"context": '{"Price": 3}'}, [{"text": '{"Price": 3}'}]),
        ({"context": ""}, None),
    ],
)
def test_a_context_goes_as_documents(batch, cells, documents):
    source = {"document": 0, "start": 0, "end": 2, "text": "=B"}
    sentence = {
        "index": 0,
        "start": 3,
        "end": 6,
        "risk": 0.25,
        "basis": "documents",
        "sources": [source],
    }
    found = {"claims": [], "sentences": [sentence], "answer_risk": 0.25}
    row = json.dumps({"prompt": "Why?", "system": "Be brief.", **cells})
    with mock(lambda request: scored(request, **found), CLAIMS_PROFILE) as server:
        _, read = batch(server.url, row, "--claims", name="prompts.jsonl")
    (request,) = server.requests
    assert [turn["content"] for turn in request["messages"]] == ["Be brief.", "Why?"]
    assert request.get("documents") == documents
    shown = read("sentences")[["text", "risk", "basis", "source"]]
    assert shown.to_numpy().tolist() == [["is.", 0.25, "documents", "'=B"]]


@pytest.mark.parametrize(
    ("text", "flag", "words"),
    [
        ("text\nWhy?\n", "--limit=1", "no header with a column named question"),
        ("prompt,id\nWhy?,1\n,2\n", "--limit=2", "line 3: question"),
        ("prompt,entity\nWhy?,Jaws\n", "--limit=1", "--column entity="),
        ("prompt\nWhy?\n", "--scores=knwon", "no score named 'knwon'"),
        ("prompt\nWhy?\n", "--steer=unkown", "No direction is named unkown"),
        ("prompt\nWhy?\n", "--claims", "needs a profile with claims"),
    ],
)
def test_a_mistake_is_named_before_any_request(batch, tmp_path, text, flag, words):
    with mock() as server:
        assert words in batch(server.url, text, flag)[0]
    assert not server.requests
    assert not (tmp_path / "out").exists()
