"""A running tiny model, the real `openai` client for it, and checks against the reference."""

import re
import socket

import httpx
import httpx2
import numpy as np
import openai
import pytest
import safetensors.numpy

from support import tiny
from support.reference import Reference

MODEL = "tiny"
TOLERANCE = 2e-3  # On log-probabilities and scores, in float32.
FLOAT16, BFLOAT16 = 0.04, 0.2  # The same, in 16 bits.
QUESTION = [{"role": "user", "content": "Who directed the movie Jaws?"}]
_HTTP = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


def prompt_of(length, seed):
    return np.random.default_rng(seed).integers(3, tiny.VOCABULARY, length).tolist()


def push(seed, alpha=5, **rest):
    return [{"random": seed, "alpha": alpha, "layers": [seed % 2], **rest}]


def close(actual, expected):
    """Equal, with numbers at any depth within the tolerance."""
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(
            close(actual[k], expected[k]) for k in expected
        )
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(close, actual, expected))
    if isinstance(expected, float) and actual is not None:
        return actual == pytest.approx(expected, abs=TOLERANCE)
    return actual == expected


class Served:
    def __init__(self, url, engine, family, edits, log=None, key="none"):
        self.url, self.engine, self.family, self.edits, self.log = url, engine, family, edits, log
        # The default of 5 s is also the servers', so one could close a connection as it is reused.
        http = openai.DefaultHttpxClient(limits=httpx2.Limits(keepalive_expiry=1))
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300, http_client=http
        )
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self.tokenizer = tiny.tokenizer(family)
        model = tiny.model(family)
        self.reference = Reference(model, tiny.profile(model.config))

    def post(self, path, **body):
        body = {"model": MODEL, **body}
        return httpx.post(self.url + path, json=body, headers=self._headers, timeout=300)

    def send(self, method, path, **body):
        return _HTTP.request(method, self.url + path, json=body or None, headers=self._headers)

    def activations(self, **body):
        reply = self.post("/v1/activations", **body)
        assert reply.status_code == 200, reply.text
        return safetensors.numpy.load(reply.content)

    def connect(self, path, body, length=None):
        """A bare socket that has sent this POST, and read nothing."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), 120)
        headers = self._headers | {"Host": "localhost", "Content-Length": length or len(body)}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + body)
        return connection

    def chat(self, messages=QUESTION, *, extra=None, **options):
        options = {"model": MODEL, "temperature": 0, "max_tokens": 6} | options
        return self.client.chat.completions.create(messages=messages, extra_body=extra, **options)

    def complete(self, prompt, *, extra=None, **options):
        options = {"model": MODEL, "temperature": 0, "max_tokens": 6} | options
        return self.client.completions.create(prompt=prompt, extra_body=extra, **options)

    def rendered(self, messages=QUESTION):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )

    def chat_tokens(self, messages=QUESTION):
        return self.tokenizer.encode(self.rendered(messages), add_special_tokens=False)

    def token_at(self, text, character):
        return self.tokenizer(text, add_special_tokens=False).char_to_token(character)

    def metrics(self):
        return _HTTP.get(f"{self.url}/metrics").text

    def metric(self, name):
        line = rf"^{re.escape(name)}(?:{{.*}})? (\S+)$"
        return sum(map(float, re.findall(line, self.metrics(), re.MULTILINE)))

    def is_idle(self):
        gauges = [f"knowsteer_{name}" for name in ("in_flight", "queue_depth", "slots_in_use")]
        return not any(map(self.metric, [*gauges, "vllm:num_requests_running"]))

    def check_death(self, kill):
        extra = {"scores": True, "ignore_eos": True}
        with self.complete(
            [5, 6], max_tokens=300, n=16, temperature=1, stream=True, extra=extra
        ) as stream:
            next(stream)
            kill()
            with pytest.raises(openai.APIError, match=r"(?i)engine"):
                list(stream)
        assert httpx.get(f"{self.url}/health").status_code == 503

    def run(self, prompt, steering=(), count=6, **extra):
        """A greedy, scored completion of token ids, as a dict. It never stops early."""
        extra = {"steering": list(steering), "scores": True, "ignore_eos": True} | extra
        reply = self.complete(prompt, max_tokens=count, logprobs=1, extra=extra).model_dump()
        for choice in reply["choices"]:  # `check` goes by the receipt, and by what came back.
            assert len(choice["steering"]) >= len(self.edits) + len(extra["steering"])
            assert len(choice["logprobs"]["token_logprobs"]) == count
        return reply

    def check(self, prompt, choice, steering=()):
        """Hold a choice from `run` to the reference, under the steps that its receipt names."""
        vectors = iter(item["vector"] for item in steering if "vector" in item)
        steps = [s | {"vector": next(vectors)} if "vector" in s else s for s in choice["steering"]]
        logprobs = choice["logprobs"]["token_logprobs"]
        tokens = prompt + self.reference.greedy(prompt, steps, len(logprobs))
        run = self.reference.run(tokens[:-1], steps)
        expected = [float(run.logprobs[i - 1, tokens[i]]) for i in range(len(prompt), len(tokens))]
        assert logprobs == pytest.approx(expected, abs=TOLERANCE)
        assert len(choice["token_scores"]) == len(logprobs)
        self.check_scores(choice["token_scores"], run, len(prompt))
        self.check_scores(choice["knowledge"].get("prompt_scores", []), run, 0)
        assert close(
            choice["knowledge"]["risk"], self.reference.score("risk", run, len(prompt) - 1)
        )
        return tokens[len(prompt) :]

    def check_roughly(self, prompt, choice, within):
        """For 16 bits, where a greedy token can differ. The choice must have `token_ids`.

        Returns how far the steering moved a log-probability.
        """
        tokens = prompt + choice["token_ids"]
        run = self.reference.run(tokens[:-1], choice["steering"])
        expected = [float(run.logprobs[i - 1, tokens[i]]) for i in range(len(prompt), len(tokens))]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=within)
        for position, entry in enumerate(choice["token_scores"], len(prompt)):
            for name in ("known", "unknown", "epistemic"):
                score = self.reference.score(name, run, position)
                assert entry[name] == pytest.approx(score, abs=within)
        plain = self.reference.run(tokens[:-1]).logprobs
        return float(
            (plain - run.logprobs)[range(len(tokens) - 1), tokens[1:]][len(prompt) - 1 :]
            .abs()
            .max()
        )

    def check_scores(self, entries, run, first):
        for index, entry in enumerate(entries):
            assert entry["index"] == index
            names = entry.keys() - {"index", "token", "offset"}
            assert names
            for name in names:
                expected = self.reference.score(name, run, first + index)
                assert close(entry[name], expected), (name, index, entry[name], expected)
