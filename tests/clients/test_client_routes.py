"""The typed client and `knowsteer ask`: claims, the guard on the answer and the research routes."""

import asyncio
import inspect
import json
import re
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.numpy

from knowsteer import KnowsteerError
from knowsteer_client import AsyncClient, Client, MissingReceiptError, ServerError
from knowsteer_server.cli import main
from support import servers
from support.mock import completion, mock

QUESTION, ANSWER = "Who directed the movie Jaws?", "It was Ann Lee. She made it in 1975."
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def url(folder_of):
    folder = folder_of("llama")
    with servers.in_thread(folder, profile=folder / "profile", enable_research_api=True) as u:
        yield u


@pytest.fixture(params=["sync", "async"])
def call(request, url):
    """Calls one method of either client. A stream comes as a list."""

    async def asynchronously(name, args, options):
        async with AsyncClient(url) as client:
            made = getattr(client, name)(*args, **options)
            return [chunk async for chunk in made] if name == "stream" else await made

    def call(name, /, *args, **options):
        if request.param == "async":
            return asyncio.run(asynchronously(name, args, options))
        with Client(url) as client:
            made = getattr(client, name)(*args, **options)
            return list(made) if name == "stream" else made

    return call


def test_both_clients_have_the_same_methods():
    def methods(client):
        found = inspect.getmembers(client, inspect.isfunction)
        return {name: inspect.signature(f).parameters for name, f in found if name[0] != "_"}

    assert methods(Client) == methods(AsyncClient)


def test_an_existing_answers_claims(call):
    check = call("claims", QUESTION, ANSWER)
    assert [ANSWER[claim.start : claim.end] for claim in check.claims] == ["Ann Lee", "1975"]
    assert all(0 < risk < 1 for risk in (check.answer_risk, check.claims[0].risk))
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    assert call("claims", turns).claims[1].risk == pytest.approx(check.claims[1].risk, abs=1e-4)
    follow_up = [*turns, {"role": "user", "content": "When?"}]
    assert check.knowledge.answerable is None
    assert 0 < call("knowledge", follow_up).answerable < 1


@pytest.mark.parametrize("action", ["flag", "abstain", "retry"])
def test_a_stream_gives_the_risk_and_the_verdict_of_the_whole_reply(call, action):
    options = GREEDY | {"claims": True, "guard": {"on": "answer", "action": action, "max_risk": 0}}
    whole, chunks = (
        call("chat", QUESTION, seed=1, **options),
        call("stream", QUESTION, seed=1, **options),
    )
    (verdict,) = (chunk.guard for chunk in chunks if chunk.guard)
    (risk,) = (chunk.answer_risk for chunk in chunks if chunk.answer_risk is not None)
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert (whole.text.strip() == "I don't know.") == whole.guard.abstained == (action != "flag")
    assert (verdict.on, verdict.triggered, verdict.retries) == (
        "answer",
        True,
        3 * (action == "retry"),
    )
    assert (risk, verdict.value) == pytest.approx((whole.answer_risk, whole.guard.value), abs=1e-4)


@pytest.mark.parametrize("asked", [{"claims": True}, {"guard": {"on": "answer", "action": "flag"}}])
def test_a_reply_without_what_comes_last_is_an_error(asked):
    with (
        mock(lambda r: completion(r, "Ann.", knowledge={})) as server,
        Client(server.url) as client,
    ):
        with pytest.raises(MissingReceiptError):
            client.chat(QUESTION, **asked)
        with pytest.raises(MissingReceiptError):
            list(client.stream(QUESTION, **asked))


def test_an_unguarded_stream_fails_before_any_text():
    with mock() as server, Client(server.url) as client, pytest.raises(MissingReceiptError):
        next(client.stream(QUESTION, guard={"on": "answer", "action": "abstain"}))


def test_ask_sends_a_document_and_says_if_it_holds_the_answer(tmp_path, capsys):
    (tmp_path / "manual.txt").write_bytes(b"Ann made it.\r\nIn 1975.\r\n")
    with mock(lambda r: completion(r, "Ann.", knowledge={"answerable": 0.75})) as server:
        main(["ask", QUESTION, f"--url={server.url}", f"--document={tmp_path}/manual.txt"])
    (document,) = server.requests[0]["documents"]
    assert document.strip() == "Ann made it.\nIn 1975."
    assert "holds the answer with chance 0.75" in capsys.readouterr().out


def test_ask_shows_the_answers_risk_and_its_guard(url, capsys):
    words = ["ask", QUESTION, f"--url={url}", "--max-tokens=6"]
    main([*words, "--json"])
    reply = json.loads(capsys.readouterr().out)
    main(words)
    assert f"answer   risk {reply['answer_risk']:.2f}" in capsys.readouterr().out
    main([*words, "--guard=retry", "--max-risk=0"])
    text = capsys.readouterr().out
    assert "I don't know.\n" in text
    assert "fired (retry)" in text
    assert "3 sampled again, then abstained" in text


def test_activations_are_the_arrays_that_safetensors_reads(call, url):
    texts, options = [QUESTION, "Why?"], {"layers": [0, 2], "include": ["entropy", "tokens"]}
    found = call("activations", texts, **options)
    chats = [[{"role": "user", "content": text}] for text in texts]
    sent = safetensors.numpy.load(
        httpx.post(f"{url}/v1/activations", json={"messages": chats, **options}).content
    )
    ours = {f"{i}.{key}": array for i, each in enumerate(found) for key, array in each.items()}
    assert ours.keys() == sent.keys()
    for name, array in ours.items():
        np.testing.assert_allclose(array, sent[name], atol=1e-4, strict=True)
    (last,) = call("activations", chats[1], layers=np.arange(3), at="last")
    np.testing.assert_allclose(last[2], found[1][2][-1:], atol=1e-4)


def test_directions_and_readouts_are_put_used_saved_and_deleted(call, tmp_path):
    first, second = call("activations", prompt=["See Jaws", "See Emma"], layers=[1], at="last")
    vector = first[1][0] - second[1][0]
    made = call("put_direction", "pairs", positive=["See Jaws"], negative=["See Emma"], layer=1)
    assert call("put_direction", "mine", vector, layer=1)["dose"] == pytest.approx(
        made["dose"], 1e-3
    )
    call("put_readout", "probe", np.zeros((1, len(vector))), np.array([2.0]), layer=1)
    reply = call("chat", QUESTION, steering=[{"direction": "mine"}], scores=["probe"], **GREEDY)
    assert reply.token_scores[0]["probe"] == pytest.approx(1 / (1 + np.exp(-2)), abs=1e-4)

    call("save_profile", tmp_path / "saved")
    assert "mine" in json.loads((tmp_path / "saved/profile.json").read_text())["directions"]
    with pytest.raises(KnowsteerError, match="holds other files"):
        call("save_profile", tmp_path / "saved")
    for kind, name in (("direction", "mine"), ("direction", "pairs"), ("readout", "probe")):
        call(f"delete_{kind}", name)
        assert name not in call("profile")[f"{kind}s"]
    with pytest.raises(ServerError, match="404"):
        call("delete_direction", "mine?x=1")


@pytest.mark.parametrize(("vector", "words"), [(np.ones((2, 3)), "one row"), ([np.nan], "NaN")])
def test_what_is_no_vector_is_named(call, vector, words):
    with pytest.raises(KnowsteerError, match=words):
        call("put_direction", "mine", vector, layer=1)


def test_the_typed_clients_examples_in_the_docs_run(url, capsys):
    page = (Path(__file__).parents[2] / "docs/clients.md").read_text()
    examples = re.findall(r"```python\n(from knowsteer_client.*?)```", page, re.DOTALL)
    for code in examples:
        exec(code.replace("http://127.0.0.1:8000", url), {})
    printed = capsys.readouterr().out
    assert (len(examples), "The guard fired:" in printed) == (2, True)
    assert "['Roman Polanski']" in printed
