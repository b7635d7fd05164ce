"""What an operator's flags do, on the real command. Each server's last test is its end."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import openai
import psutil
import pytest

from benchmarks.processes import started
from support import setups, tiny
from support.served import MODEL, QUESTION, Served
from support.servers import eventually

CHAT, KEY, SECRET = "/v1/chat/completions", "sesame-key", "xyzzy"


def engines(name):
    marks = {"vllm": pytest.mark.vllm, "gpu": pytest.mark.gpu}
    return ["transformers"] + [
        pytest.param(engine, marks=[mark, pytest.mark.xdist_group(f"{engine}-{name}")])
        for engine, mark in marks.items()
    ]


@contextmanager
def command(engine, folder, scratch, *flags):
    (scratch / "mine.json").write_text(json.dumps({"vector": [1] * tiny.D_MODEL, "layer": 1}))
    (scratch / "presets.json").write_text('{"loud": [{"direction": "mine", "strength": 9}]}')
    flags = [*flags, *setups.FLAGS, f"--profile={folder / 'profile'}", f"--directions={scratch}"]
    module, environment = "knowsteer_server", {"OMP_NUM_THREADS": "1"}
    if engine != "transformers":
        module, environment = setups.launcher(engine)
        flags += ["--enforce-eager", "--block-size=32", "--dtype=float32", *setups.MEMORY]
    flags.append(f"--engine={'vllm' if engine == 'gpu' else engine}")
    environment |= {"KNOWSTEER_API_KEY": KEY, "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1"}
    with started(module, ["serve", folder, *flags], scratch / "log", environment) as server:
        served = Served(server.ready(), engine, "llama", [], server.log, key=KEY)
        served.process = server.process
        yield served


class TestCaps:
    @pytest.fixture(scope="class", params=engines("caps"))
    @classmethod
    def capped(cls, request, folder_of, tmp_path_factory):
        flags = ["--max-strength=2", "--no-vectors", "--max-queue=128", "--client-timeout=2"]
        flags.append("--no-removals")
        scratch = tmp_path_factory.mktemp("capped")
        flags.append(f"--verdict-log={scratch / 'verdicts'}")
        with command(request.param, folder_of("llama"), scratch, *flags, "--guard=flag") as served:
            served.verdicts = scratch / "verdicts"
            yield served

    @pytest.mark.parametrize(
        ("items", "allowed"),
        [
            ([{"direction": "unknown", "strength": -2}], True),
            ([{"direction": "unknown", "strength": -2.1}], False),
            ([{"direction": "unknown", "alpha": 12.1}], False),
            ([{"direction": "unknown"}] * 3, False),
            ([{"direction": "unknown", "when": {"score": "known", "above": 1}}] * 3, False),
            ([{"direction": "unknown", "layers": "all"}], False),
            ([{"direction": "unknown", "op": "clamp", "value": 13}], False),
            ([{"direction": "unknown", "op": "clamp", "value": 0}], False),
            ([{"direction": "unknown", "op": "ablate"}], False),
            ([{"direction": "unknown", "op": "orthogonalize"}], False),
            ([{"direction": "mine", "strength": 2}], True),
            ([{"random": 0, "alpha": 8, "layers": [0]}], True),  # The smallest dose is 4.
            ([{"random": 0, "alpha": 9, "layers": [0]}], False),
            ([{"vector": [1] * tiny.D_MODEL, "alpha": 1, "layers": [0]}], False),
        ],
    )
    def test_strength_and_vectors(self, capped, items, allowed):
        response = capped.post(CHAT, messages=QUESTION, max_tokens=1, steering=items)
        assert response.status_code == (200 if allowed else 400)
        assert allowed or "this server" in response.text

    def test_a_preset_of_the_operators_own_vector_is_not_capped(self, capped):
        assert f"{MODEL}:loud" in [model.id for model in capped.client.models.list()]
        extra = {"scores": True, "ignore_eos": True}
        reply = capped.complete([5, 6], model=f"{MODEL}:loud", logprobs=1, extra=extra)
        choice = reply.model_dump()["choices"][0]
        assert (choice["steering"][0]["alpha"], choice["guard"]["action"]) == (72, "flag")
        capped.reference.profile.tensors["direction.mine"] = np.ones(tiny.D_MODEL) / 8
        capped.reference.profile.manifest.directions["mine"] = tiny.Direction(layer=1)
        capped.check([5, 6], choice)

    def test_the_key_guards_all_but_health_metrics_and_the_page(self, capped):
        for path in ("/health", "/metrics", "/", "/playground/main.js"):
            assert httpx.get(capped.url + path).status_code == 200
        for path in ("/v1/profile", "/openapi.json", "/docs", "/version", "/metrics/../v1/models"):
            assert httpx.get(capped.url + path).status_code == 401
        for path in (CHAT, "/v1/knowledge", "/tokenize", "/invocations", "/health"):
            assert httpx.post(capped.url + path, json={}).status_code == 401

    def test_a_full_queue_is_a_429(self, capped):
        body = {"prompt": [5], "n": 128, "max_tokens": 300, "ignore_eos": True}
        with capped.connect("/v1/completions", json.dumps(body).encode()):
            eventually(lambda: capped.metric("knowsteer_in_flight") == 128)
            with pytest.raises(openai.RateLimitError) as caught:
                capped.chat()
        assert caught.value.response.headers["retry-after"] == "1"
        eventually(capped.is_idle)

    @pytest.mark.slow
    def test_a_client_that_stalls_is_dropped(self, capped):
        with capped.connect(CHAT, b"{", length=100) as connection:
            assert b" 408 " in connection.recv(1000)
        gone = 'knowsteer_requests_total{route="/v1/completions",status="499"}'
        before = capped.metric(gone)
        # Each choice's first chunk holds 100 kB of scores, and the stream is never read.
        body = {"prompt": [5] * 300, "n": 128, "max_tokens": 2, "stream": True}
        body |= {"steering": [{"direction": "mine"}], "prompt_scores": True}
        body |= {"scores": ["known", "unknown", "epistemic", "entropy", "unknown_latent", "gated"]}
        with capped.connect("/v1/completions", json.dumps(body).encode()) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            eventually(lambda: capped.metric(gone) == before + 1)
            eventually(capped.is_idle)

    def test_sigterm_drains_and_the_log_holds_no_prompt_or_key(self, capped):
        said = [{"role": "user", "content": SECRET}]
        for fields in ({}, {"entities": [SECRET * 2]}, {"max_tokens": 999}, {"n": SECRET}):
            capped.post(CHAT, **{"messages": said, "max_tokens": 1} | fields)
        capped.post("/v1/completions", prompt=f"{SECRET} " * 200)
        assert capped.send("GET", f"/v1/latents?q={SECRET}").status_code == 200
        extra = {"steering": [{"direction": "mine"}], "scores": True, "ignore_eos": True}
        with capped.complete(
            [5], max_tokens=300, n=4, temperature=1, stream=True, extra=extra
        ) as stream:
            chunks = [next(stream)]
            capped.process.terminate()
            chunks += stream
        assert sum(len(choice.token_scores) for c in chunks for choice in c.choices) == 1200
        assert capped.process.wait(120) in (0, -signal.SIGTERM)
        assert "GET /v1/latents HTTP" in capped.log.read_text()
        assert not any(word in capped.log.read_text() for word in (SECRET, KEY))
        assert not any(word in capped.verdicts.read_text() for word in (SECRET, KEY))
        last = json.loads(capped.verdicts.read_text().splitlines()[-1])
        assert (last["id"], len(last["choices"])) == (chunks[0].id, 4)


class TestLock:
    @pytest.fixture(scope="class", params=engines("lock"))
    @classmethod
    def locked(cls, request, folder_of, tmp_path_factory):
        flags = ["--guard=abstain", "--max-risk=1", "--guard-message=Pass.", "--lock-guard"]
        flags += ["--orthogonalize=mine", "--guard-on=prompt"]
        if request.param != "transformers":
            flags.append("--sse-keep-alive-interval=1")
        scratch = tmp_path_factory.mktemp("locked")
        with command(request.param, folder_of("llama"), scratch, *flags) as served:
            yield served

    def test_it_judges_every_request_and_fires_when_it_cannot_read(self, locked):
        assert locked.chat().guard["triggered"] is False
        (unread,) = locked.complete([5]).choices
        assert (unread.text, unread.guard["reason"]) == ("Pass.", "unreadable")

    @pytest.mark.parametrize(
        "fields",
        [
            {"guard": {"action": "flag"}},
            {"steering": [{"direction": "known"}]},
            {"model": f"{MODEL}:cautious"},
            {"add_generation_prompt": False},
            {"chat_template_kwargs": {"add_generation_prompt": False}},
            {"truncate_prompt_tokens": 2},
        ],
        ids=lambda fields: next(iter(fields)),
    )
    def test_nothing_may_hide_the_risk(self, locked, fields):
        error = locked.post(CHAT, messages=QUESTION, **fields).json()["error"]
        assert ([error["param"]], "locked" in error["message"]) == (list(fields), True)

    def test_it_abstains_in_a_stream_that_is_kept_alive(self, locked):
        body = {"prompt": [5], "stream": True, "n": 2}
        engine = psutil.Process(locked.process.pid).children(recursive=True)
        with ThreadPoolExecutor() as pool:
            for process in engine:  # So that the prompt's scores come after a keep-alive comment.
                process.suspend()
            sent = pool.submit(locked.post, "/v1/completions", **body)
            time.sleep(3 if engine else 0)
            for process in engine:
                process.resume()
        lines = sent.result().text.splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert [choice["text"] for c in chunks for choice in c["choices"]] == ["Pass."] * 2
        assert (": keep-alive" in lines) == (locked.engine != "transformers")
        passed = list(locked.chat(stream=True))
        assert passed[0].guard["triggered"] is False
        text = "".join(chunk.choices[0].delta.content for chunk in passed)
        assert text == locked.chat().choices[0].message.content

    def test_no_other_route_gets_round_it(self, locked):
        assert "has a guard" in locked.post("/v1/messages", messages=QUESTION).text
        assert locked.post("/v1/responses", input="Hi", max_output_tokens=2).json()["guard"]
        assert "locked" in locked.post("/v1/responses", input="Hi", guard={}).text

    def test_it_warns_that_the_weights_differ(self, locked):
        assert "other weights: the weights are orthogonalized" in locked.log.read_text()

    def test_a_dead_vllm_fails_health_and_ends_its_streams(self, locked):
        if locked.engine == "transformers":
            pytest.skip("Its engine is a thread: see test_faults.py.")

        def kill():
            for child in psutil.Process(locked.process.pid).children(recursive=True):
                os.kill(child.pid, signal.SIGKILL)

        locked.check_death(kill)
