"""The typed client, against a real server and against faults."""

import asyncio
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import knowsteer_client
from knowsteer import KnowsteerError
from knowsteer_client import AsyncClient, Client, MissingReceiptError, ServerError
from knowsteer_client.replies import Events
from support.mock import Raw, completion, mock

QUESTION = "Who directed the movie Jaws?"
STEERED = {"steering": [{"direction": "unknown"}]}
OPTIONS = {**STEERED, "entities": ["Jaws"], "temperature": 0, "max_tokens": 5, "logprobs": True}


@pytest.fixture(params=["sync", "async", "sync stream", "async stream"])
def ask(request):
    """All the replies to one question, by each of the four ways."""

    async def asynchronously(url, api_key, transport, options):
        async with AsyncClient(url, api_key=api_key, transport=transport) as client:
            if "stream" in request.param:
                return [chunk async for chunk in client.stream(QUESTION, **options)]
            return [await client.chat(QUESTION, **options)]

    def ask(url, api_key=None, transport=None, **options):
        if "async" in request.param:
            return asyncio.run(asynchronously(url, api_key, transport, options))
        with Client(url, api_key=api_key, transport=transport) as client:
            if "stream" in request.param:
                return list(client.stream(QUESTION, **options))
            return [client.chat(QUESTION, **options)]

    return ask


def test_the_public_surface():
    assert knowsteer_client.__all__ == [
        *("AnswerCheck", "AsyncClient", "Claim", "Client", "Direction", "EntityScores"),
        *("GuardReport", "Knowledge", "Latent", "MissingReceiptError", "ReceiptItem", "Reply"),
        *("Sentence", "ServerError", "Source", "TokenScores"),
    ]


def test_scores_and_the_receipt_are_objects(real, ask):
    replies = ask(f"{real}/v1/", "sesame", scores=["known", "profile:1/7"], **OPTIONS)
    tokens = [token for reply in replies for token in reply.token_scores]
    assert "".join(t.token for t in tokens) == "".join(reply.text for reply in replies)
    assert len(tokens) == replies[-1].completion_tokens == sum(len(r.logprobs) for r in replies)
    assert 0 < tokens[0].known == tokens[0]["known"] < 1
    with Client(real, api_key="sesame") as client:
        body = {"model": client.model(), "messages": [{"role": "user", "content": QUESTION}]}
    body |= {"scores": ["known", "profile:1/7"], **OPTIONS}
    raw = httpx.post(
        f"{real}/v1/chat/completions", json=body, headers={"authorization": "Bearer sesame"}
    )
    sent = raw.json()["choices"][0]["message"]["token_scores"]
    for name in ("known", "profile:1/7"):
        assert [t[name] for t in tokens] == pytest.approx([row[name] for row in sent], abs=1e-4)
    assert tokens[0].epistemic is None
    first = replies[0]
    assert (first.steering[0].direction, first.steering[0].alpha) == ("unknown", 6)
    assert first.knowledge.entities[0].text == "Jaws"
    assert 0 < first.knowledge.risk < 1


def test_a_refused_request_keeps_the_servers_message(real, ask):
    with pytest.raises(ServerError, match="no direction is named 'nope'") as caught:
        ask(real, "sesame", steering=[{"direction": "nope"}])
    assert caught.value.status == 400


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        (STEERED, {"steering": None}),
        (
            STEERED,
            {"steering": [{"op": "add", "layers": [0], "start": 0, "end": 1, "at_load": True}]},
        ),
        ({"scores": True}, {"knowledge": None}),
    ],
)
def test_a_missing_receipt_raises(ask, options, fields):
    with (
        mock(lambda r: completion(r, "Paris.", **fields)) as server,
        pytest.raises(MissingReceiptError),
    ):
        ask(server.url, **options)


@pytest.mark.parametrize(
    "answer",
    [None, Raw(200, b"<html>"), Raw(200, b'{"choices": 7}'), Raw(200, b'data: {"error": "x"}\n\n')],
)
def test_a_broken_answer_raises(ask, answer):
    with mock(lambda _: answer) as server, pytest.raises(ServerError):
        ask(server.url)


@pytest.mark.parametrize(("url", "key"), [("127.0.0.1:1", None), ("http://127.0.0.1:1", "a\nb")])
def test_a_bad_url_or_key_is_named(url, key):
    with pytest.raises(KnowsteerError, match=r"URL|key"):
        Client(url, api_key=key)


@given(st.text(st.sampled_from("a \n\r\u2028\x85\u00e9\U0001f600")), st.integers(1, 50))
def test_a_stream_is_the_same_however_its_bytes_arrive(text, size):
    raw, events = completion({"stream": True}, text).body, Events({})
    replies = [r for at in range(0, len(raw), size) for r in events.feed(raw[at : at + size])]
    events.close()
    assert "".join(reply.text for reply in replies) == text


def test_a_stream_that_is_cut_short_raises():
    events = Events({})
    chunk = json.dumps({"choices": [{"delta": {"content": "Par"}}]})
    assert [reply.text for reply in events.feed(f"data:{chunk}\r\n\r\n".encode())] == ["Par"]
    with pytest.raises(ServerError, match="ended before"):
        events.close()


def test_a_transport_carries_every_request(ask):
    seen = []

    def handle(request):
        seen.append((request.url.path, request.headers["authorization"]))
        if request.method == "GET":
            return httpx.Response(200, json={"data": [{"id": "m"}]})
        return httpx.Response(200, content=completion(json.loads(request.content), "Paris.").body)

    with mock() as unused:
        replies = ask(unused.url, "key", httpx.MockTransport(handle))
    assert ("".join(reply.text for reply in replies), unused.keys) == ("Paris.", set())
    assert seen == [("/v1/models", "Bearer key"), ("/v1/chat/completions", "Bearer key")]


def test_a_busy_or_restarting_server_is_waited_for_and_a_faulty_request_is_not(monkeypatch):
    monkeypatch.setattr("knowsteer_client.client.PAUSE", 0.001)

    async def asynchronously(url):
        async with AsyncClient(url) as client:
            return await client.request("POST", "completions", {}, patience=60)

    answers = [Raw(503), None, Raw(429), Raw(200, b"yes"), Raw(500)]
    with (
        mock(lambda _: answers.pop(0) if answers else None) as server,
        Client(server.url) as client,
    ):
        assert client.request("POST", "completions", {}, patience=60) == b"yes"
        with pytest.raises(ServerError, match="gave 500"):
            client.request("POST", "completions", {}, patience=60)
        assert (len(server.requests), server.paths) == (5, {"/v1/completions"})
        with pytest.raises(ServerError, match="No answer"):
            client.request("POST", "completions", {}, patience=0.01)
        answers += [Raw(502), Raw(200, b"again")]
        assert asyncio.run(asynchronously(server.url)) == b"again"
