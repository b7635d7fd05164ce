"""Limits, hostile bodies, and clients that misbehave, on the shared servers."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
import schemathesis
import torch
from hypothesis import HealthCheck, Phase, given, settings

from knowsteer.models.attention import KvPool
from knowsteer.models.sampling import Sampler
from knowsteer_server.engines.transformers.engine import StepLoop
from knowsteer_server.engines.transformers.scheduler import Scheduler
from knowsteer_server.http.body import MAX_BODIES, MAX_BODY, MAX_BRACKETS, MAX_COMMAS, MAX_DEPTH
from knowsteer_server.http.responses import STREAM_ERROR
from support import servers
from support.served import MODEL, QUESTION, Served, push
from support.servers import eventually
from support.setups import served_by

CHAT = "/v1/chat/completions"
both = served_by("llama", engines=["transformers", "vllm", "gpu"])
LONG = {"steering": push(0), "scores": True, "ignore_eos": True}


@pytest.mark.parametrize(
    ("text", "param", "words"),
    [
        ('"entities": ["a", "\\udc00"]', "entities[1]", "lone surrogate"),
        ('"stop": "\\ud800"', "stop", "lone surrogate"),
        ('"steering": [{"vector": [NaN], "alpha": 1}]', "steering[0].vector[0]", "finite"),
        ('"guard": {"action": "flag", "max_risk": Infinity}', "guard.max_risk", "finite"),
        ('"user": ' + "[" * 300 + "]" * 300, None, f"more than {MAX_DEPTH} deep"),
        (f'"top_k": {2**65}', "top_k", "64 bits"),
        ('"temperature": NaN', "temperature", "finite"),
        ('"messages": [' + ",".join(["{}"] * 10_001) + "]", "messages", "at most 10000"),
        ('"n": 5000', "n", "at most 4096"),
    ],
    ids=lambda value: str(value)[:20],
)
@both
def test_what_json_should_not_hold_is_named(served, text, param, words):
    body = f'{{"messages": {json.dumps(QUESTION)}, {text}}}'
    response = httpx.post(served.url + CHAT, content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


@both
def test_a_large_body_is_refused_before_it_is_sent(served):
    with served.connect(CHAT, b"", length=MAX_BODY + 1) as connection:
        assert b" 413 " in connection.recv(1000)
    unsized = (b" " * 2**20 for _ in range(33))
    assert httpx.post(served.url + CHAT, content=unsized, timeout=60).status_code == 413
    assert served.post(CHAT, messages=[[]] * MAX_BRACKETS).status_code == 413
    assert served.post(CHAT, messages="," * (MAX_COMMAS + 1)).status_code == 413


@both
def test_bodies_in_flight_have_a_total_limit_that_spares_small_ones(served):
    large = {"messages": QUESTION, "max_tokens": 1, "user": "a" * 2**17}
    with ExitStack() as stalled:
        for _ in range(MAX_BODIES // MAX_BODY):
            stalled.enter_context(served.connect(CHAT, bytes(MAX_BODY - 1), length=MAX_BODY))
        eventually(lambda: served.post(CHAT, **large).status_code == 429)
        assert served.chat().choices
    eventually(lambda: served.post(CHAT, **large).status_code == 200)


@pytest.mark.parametrize(
    "fields",
    [
        lambda text: {text: 1},
        lambda text: {"guard": {text: 1}},
        lambda text: {"model": text},
        lambda text: {"scores": [text]},
        lambda text: {"entities": [text]},
        lambda text: {"temperature": text},
        lambda text: {"messages": [{"role": "user", "content": [{"type": text}]}]},
        lambda text: {"tools": [{"type": "function", "function": {"name": text}}]},
    ],
    ids=lambda fields: str(fields("")),
)
@both
def test_no_response_repeats_a_huge_field(served, fields):
    response = served.post(CHAT, **{"messages": QUESTION, "max_tokens": 1} | fields("x" * 2**22))
    assert response.status_code < 500
    assert len(response.content) < 20_000


@pytest.mark.parametrize("stream", [False, True])
@both
def test_a_client_that_leaves_frees_its_work(served, stream):
    gone = 'knowsteer_requests_total{route="/v1/completions",status="499"}'
    eventually(served.is_idle)
    before = served.metric(gone)
    body = {"prompt": [5], "n": 64, "max_tokens": 300, "stream": stream, **LONG}
    with served.connect("/v1/completions", json.dumps(body).encode()):
        eventually(lambda: served.metric("knowsteer_slots_in_use"))
        assert served.metric("knowsteer_in_flight") == 64
        eventually(lambda: served.metric("knowsteer_queue_depth"))
        check_load(served, 1)
    eventually(lambda: served.metric(gone) == before + 1)
    eventually(served.is_idle)
    check_load(served, 0)


def check_load(served, count):
    if served.engine == "vllm":
        assert httpx.get(f"{served.url}/load").json() == {"server_load": count}


@both
def test_no_request_makes_the_server_fetch_read_or_run_anything(served, tmp_path):
    (tmp_path / "a.png").write_text("a")
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"
        parts = [
            {"type": kind, kind: {"url": place}}
            for kind in ("image_url", "audio_url", "video_url")
            for place in (url, (tmp_path / "a.png").as_uri())
        ]
        bodies = [{"messages": [{"role": "user", "content": [part]}]} for part in parts]
        bodies += [
            {"chat_template": "{{ 1 }}"},
            {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            {"steering": [{"direction": str(tmp_path / "a.png")}]},
            {"steering": [{"sae": url, "latent": 0}]},
            {"model": url},
        ]
        for body in bodies:
            response = served.post(CHAT, **{"messages": QUESTION, "max_tokens": 1} | body)
            assert response.is_client_error, (body, response.text)
        assert served.post("/v1/completions", prompt_embeds="AAAA").is_client_error
        for path in ("/v1/load_lora_adapter", "/collective_rpc"):
            assert served.post(path, lora_name="a", lora_path=url).status_code == 404
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/knowledge"])
@both
def test_schemathesis_finds_no_server_error(served, embedded, path):
    own = httpx.get(f"{served.url}/openapi.json").json()
    assert "KnowsteerItem" in own["components"]["schemas"]
    operation = schemathesis.openapi.from_url(f"{embedded.url}/openapi.json")[path]["POST"]
    sound = {"prompt": "a movie"} if path == "/v1/completions" else {"messages": QUESTION}
    sound = {"input": QUESTION} if path == "/v1/responses" else sound
    valid, invalid = (operation.as_strategy(mode) for mode in schemathesis.GenerationMode)
    statuses = set()

    @settings(max_examples=40, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(valid | invalid)
    def send(case):
        responses = [case.call(base_url=served.url)]
        # Few whole bodies get past the first check, so each field is also tried in a sound one.
        for key, value in case.body.items() if isinstance(case.body, dict) else ():
            short = {} if path == "/v1/knowledge" else {"max_tokens": 2}
            body = json.dumps({**sound, **short, key: value})
            responses.append(http.post(served.url + path, content=body))
        for response in responses:
            assert response.status_code < 500, (response.text, case.body)
            assert STREAM_ERROR not in response.content
            statuses.add(response.status_code)

    with httpx.Client(timeout=300, headers={"content-type": "application/json"}) as http:
        send()
    assert {200, 400} <= statuses


def test_a_request_that_fails_in_the_engine_harms_no_other(embedded, monkeypatch):
    alone, sample = embedded.run([5, 6], push(1), count=300), Sampler.__call__
    step, shared = StepLoop._step, []

    def failing(sampler, logits):
        if sampler.top_k == 7:
            raise RuntimeError("no luck")
        return sample(sampler, logits)

    def noted(loop):
        shared.append(len(loop._scheduler.running) > 1)
        time.sleep(0 if any(shared) else 0.02)
        step(loop)

    monkeypatch.setattr(Sampler, "__call__", failing)
    monkeypatch.setattr(StepLoop, "_step", noted)
    with ThreadPoolExecutor() as pool:
        healthy = pool.submit(embedded.run, [5, 6], push(1), count=300)
        eventually(lambda: shared)
        assert embedded.post("/v1/completions", prompt="a", top_k=7).status_code == 500
    assert any(shared)
    assert healthy.result()["choices"][0]["text"] == alone["choices"][0]["text"]


def test_the_embedded_engine_outlives_running_out_of_memory(folder_of, monkeypatch):
    """Memory runs out whenever the key-value pool is large, and then whatever its size."""
    store, most = KvPool.store, 260

    def scarce(pool, *args):
        if len(stored := store(pool, *args)) > most:
            raise torch.OutOfMemoryError("out of memory")
        return stored

    monkeypatch.setattr(KvPool, "store", scarce)
    with servers.in_thread(folder_of("llama"), flags=[f"--served-model-name={MODEL}"]) as url:
        served = Served(url, "transformers", "llama", [])
        before = served.complete([5, 6], extra={"steering": push(0)}).choices
        failed = served.post("/v1/completions", prompt=[5] * 300, steering=push(0))
        assert (failed.status_code, "out of memory" in failed.text) == (500, True)
        assert served.complete([5, 6], extra={"steering": push(0)}).choices == before
        eventually(served.is_idle)

        most = 0
        assert served.post("/v1/completions", prompt=[5]).status_code == 500
        eventually(lambda: httpx.get(f"{url}/health").status_code == 503)
        most = 260
        eventually(lambda: httpx.get(f"{url}/health").status_code == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_cut_off_at_shutdown_gets_openais_error(folder_of, monkeypatch, stream):
    step, body = StepLoop._step, {"prompt": [5], "max_tokens": 300, "ignore_eos": True}
    monkeypatch.setattr(StepLoop, "_step", lambda loop: (time.sleep(0.1), step(loop)))
    flags = [f"--served-model-name={MODEL}", "--shutdown-timeout=1"]
    with ThreadPoolExecutor() as pool, servers.in_thread(folder_of("llama"), flags=flags) as url:
        served = Served(url, "transformers", "llama", [])
        cut = pool.submit(served.post, "/v1/completions", stream=stream, **body)
        eventually(lambda: served.metric("knowsteer_in_flight"))
    response = cut.result()
    text = response.text.split("data: ")[-2] if response.is_success else response.text
    assert json.loads(text)["error"]["message"] == "The server is shutting down."
    assert stream or response.status_code == 503


def test_a_dead_embedded_engine_fails_health_and_ends_its_streams(folder_of, monkeypatch):
    with servers.in_thread(folder_of("llama"), flags=[f"--served-model-name={MODEL}"]) as url:
        served = Served(url, "transformers", "llama", [])
        served.check_death(lambda: monkeypatch.setattr(Scheduler, "retire", None))
        assert served.post(CHAT, messages=QUESTION).status_code == 503
