"""A scripted OpenAI-compatible server on loopback, for faults that a real one will not show."""

import json
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_LATENT = {"sae": "profile:2", "latent": 1}
PROFILE = {
    "directions": {
        "known": {"layer": 2, "at": "prompt_end", "dose": 3.0},
        "unknown": {"layer": 2, "at": "prompt_end", "dose": 7.0},
        "known_latent": {"layer": 2, "at": "entity_onward", "dose": 4.0, "of": _LATENT},
        "unknown_latent": {"layer": 2, "at": "prompt_end", "dose": 9.0, "of": _LATENT},
        "spare": {"layer": 1, "at": "all"},
    },
    "readouts": {
        "risk": {"calibrated": True, "read_at": "prompt"},
        "known": {"calibrated": True, "read_at": "token"},
        "epistemic": {"calibrated": True, "read_at": "previous"},
    },
    "saes": {"profile:2": {"layer": 2, "dose": 6.0, "controls": list(range(10, 20))}},
    "presets": {},
    "edits": [],
}
CLAIMS_PROFILE = PROFILE | {
    "readouts": {"entropy": {"calibrated": False, "read_at": "previous"}} | PROFILE["readouts"],
    "claims": {"probes": {}},
    "thresholds": {"risk": 0.5, "claims": 0.6},
}


@dataclass
class Raw:
    status: int
    body: bytes = b"{}"
    headers: dict = field(default_factory=dict)


def completion(request, text, *, message=(), logprob=-0.1, finish="stop", **fields):
    """What a knowsteer server would answer, whole or streamed."""
    applied = [{"op": "add", "layers": [0], "start": 0, "end": None}] * len(
        request.get("steering", [])
    )
    scored = {"knowledge": {"risk": 0.5}} if request.get("scores") else {}
    top = {"steering": applied, **scored, **fields}
    words = text.split(" ")
    usage = {"usage": {"completion_tokens": len(words)}}
    if not request.get("stream"):
        choice = {"message": {"content": text, **dict(message)}, "finish_reason": finish}
        choice["logprobs"] = {"content": [{"logprob": logprob}]}
        return Raw(200, json.dumps({"choices": [choice], **top, **usage}).encode())
    deltas = [{"role": "assistant"}, *({"content": " " * bool(i) + w} for i, w in enumerate(words))]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks[0] |= top
    chunks += [{"choices": [{"delta": {}, "finish_reason": finish}]}, {"choices": [], **usage}]
    events = "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks)
    return Raw(200, f"{events}data: [DONE]\n\n".encode())


def judged(request, text, risk, *, entropy=0.5, surprise=0.5, answerable=None):
    """A chat with claims, or the answer of /v1/claims. The last word is the one claim."""
    start = text.rindex(" ") + 1
    pieces = [(text[:start], 9.0, -9.0), (text[start:-1], entropy, -surprise), (".", 9.0, -9.0)]
    tokens = [
        {"index": index, "token": token, "entropy": nats, "logprob": logprob}
        for index, (token, nats, logprob) in enumerate(pieces)
    ]
    claim = {"index": 0, "text": pieces[1][0], "start": start, "end": len(text) - 1, "risk": risk}
    found = {"claims": [claim], "sentences": [], "answer_risk": risk, "token_scores": tokens}
    guard = {"triggered": False, "action": "flag", "score": "claims", "value": risk, "threshold": 1}
    top = {"knowledge": {"risk": 0.5, "answerable": answerable}, "guard": guard}
    if request["messages"][-1]["role"] == "assistant":
        return Raw(200, json.dumps(found | top).encode())
    choice = {"message": {"content": text, **found}, "logprobs": {"content": tokens}}
    return Raw(200, json.dumps({"choices": [choice | {"finish_reason": "stop"}], **top}).encode())


def read_back(request, *, logprob=-0.5, score=0.0):
    """The unsteered model's reading of a reply, in which every word has these values."""
    values = {"logprob": logprob} | dict.fromkeys(request.get("scores", []), score)
    words = request["messages"][-1]["content"].split()
    tokens = [{"index": index, "token": word, **values} for index, word in enumerate(words)]
    return Raw(
        200, json.dumps({"claims": [], "answer_risk": None, "token_scores": tokens}).encode()
    )


def case_of(request):
    """What a judge was asked to grade."""
    return json.loads(request["messages"][-1]["content"].rpartition("\n")[2])


@dataclass
class Mock:
    answer: object  # From a request to a text, a Raw, or None to hang up.
    profile: object
    read: object  # The same for the readings of a sweep, which are kept apart from the requests.
    readings: list = field(default_factory=list)
    url: str = ""
    requests: list = field(default_factory=list)
    paths: set = field(default_factory=set)  # Of the posts.
    keys: set = field(default_factory=set)
    posts: Counter = field(default_factory=Counter)  # By their Authorization header.


@contextmanager
def mock(answer=lambda _: "Paris.", profile=PROFILE, read=read_back):
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            body = {"data": [{"id": "m"}]} if self.path == "/v1/models" else state.profile
            self.reply(Raw(200, json.dumps(body).encode()) if body else Raw(404))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            is_read = self.path == "/v1/claims" and request.get("logprobs")
            if is_read and "risk" not in request.get("scores", ()):  # A log asks for every score.
                state.readings.append(request)
                return self.reply(state.read(request))
            state.requests.append(request)
            state.paths.add(self.path)
            state.posts[self.headers["authorization"]] += 1
            given = state.answer(request)
            self.close_connection = given is None
            if given is not None:
                self.reply(completion(request, given) if isinstance(given, str) else given)

        def reply(self, raw):
            state.keys.add(self.headers["authorization"])
            self.send_response(raw.status)
            for name, value in {"content-length": len(raw.body), **raw.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(raw.body)

        def handle(self):
            with suppress(ConnectionError, ValueError):  # A client that was killed.
                super().handle()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    state = Mock(answer, profile, read)
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield state
        finally:
            server.shutdown()
