"""What an operator sees of each verdict: its line in the log, its span and its metrics."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.processes import started
from knowsteer.scoring.sentences import Sentence
from knowsteer_server.generation.events import Delta
from knowsteer_server.metrics import outcome_of
from support import servers, setups
from support.answers import CHAT, Talker, ask, vllm_talker
from support.calls import terse
from support.served import MODEL, QUESTION, Served, close
from support.servers import eventually

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"const": {}}}}
ENGINES = [
    "transformers",
    pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.xdist_group("vllm-shadow")]),
]


@pytest.fixture(scope="module")
def collector():
    """Its address, and the spans that it has been sent."""
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces", spans
        server.shutdown()


@pytest.fixture(scope="module", params=ENGINES)
def shadow(request, talker_folder, folder_of, collector, tmp_path_factory):
    """A server in shadow mode, whose guard fires on every sentence."""
    engine, scratch = request.param, tmp_path_factory.mktemp("shadow")
    folder, module, environment = talker_folder, "knowsteer_server", {"OMP_NUM_THREADS": "1"}
    flags = [*setups.FLAGS, f"--engine={engine}", "--dtype=float32", "--guard=flag", "--max-risk=0"]
    flags += [f"--verdict-log={scratch / 'verdicts'}", f"--otlp-traces-endpoint={collector[0]}"]
    if engine == "vllm":
        folder, (module, environment) = folder_of("llama"), setups.launcher(engine)
        flags += ["--enforce-eager", "--block-size=32", "--enable-request-id-headers"]
        flags += [*setups.MEMORY, "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    environment["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "http/protobuf"
    environment["OTEL_BSP_SCHEDULE_DELAY"] = "50"
    arguments = ["serve", folder, *flags, f"--profile={folder / 'profile'}"]
    with started(module, arguments, scratch / "log", environment) as server:
        served = Served(server.ready(), engine, "llama", [])
        talker = vllm_talker(served) if engine == "vllm" else Talker(served, {})
        talker.verdicts = scratch / "verdicts"
        yield talker


def line_of(talker, name):
    def found():
        whole, _, _ = talker.verdicts.read_text().rpartition("\n")
        return [line for line in map(json.loads, whole.splitlines()) if line["id"] == name]

    eventually(found)
    (line,) = found()
    return line


def without_text(verdict):
    return {key: value for key, value in verdict.items() if key not in ("claim", "entity")}


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_each_choices_verdict_and_no_text(shadow, stream):
    reply = shadow.chat(n=3, stream=stream)
    line = line_of(shadow, reply["id"])
    assert (line["model"], line["route"], line["status"]) == (MODEL, CHAT, 200)
    assert line["fingerprint"] in reply["system_fingerprint"]
    assert (line["outcome"], line["guard"]) == ("flagged", without_text(reply["guard"]))
    for choice, logged in zip(reply["choices"], line["choices"], strict=True):
        assert logged["guard"] == without_text(choice["message"]["guard"])
        assert logged["risk"] == reply["knowledge"]["risk"]
    assert reply["guard"]["claim"]["text"]
    assert not any(word in json.dumps(line) for word in ("Jaws", "France", "city", '"text"'))


@pytest.mark.parametrize("stream", [False, True])
def test_each_route_logs_the_id_that_its_caller_got(shadow, stream):
    client, options = shadow.served.client, {"model": MODEL, "stream": stream}
    reply = client.responses.create(input="Hi", max_output_tokens=3, **options)
    name = list(reply)[-1].response.id if stream else reply.id
    assert line_of(shadow, name)["route"] == "/v1/responses"
    reply = ask(shadow.served, "/v1/completions", prompt=["a b", "c d"], n=2, stream=stream)
    assert [each["index"] for each in line_of(shadow, reply["id"])["choices"]] == [0, 1, 2, 3]


def test_every_sentence_is_logged_though_the_caller_asks_for_none(shadow):
    fields = {"max_tokens": 60, "documents": ["France is the city."]}
    (choice,) = shadow.chat(claims=True, **fields)["choices"]
    (logged,) = line_of(shadow, shadow.chat(**fields)["id"])["choices"]
    keys = ("start", "end", "risk", "basis")
    expected = [{key: each[key] for key in keys} for each in choice["message"]["sentences"]]
    assert len(expected) > 2
    assert close(logged["sentences"], expected)


def test_with_text_the_log_shows_what_was_withheld(talker_folder, tmp_path):
    settings = {"verdict_log": tmp_path / "log", "verdict_log_text": True}
    settings |= {"profile": talker_folder / "profile", "flags": setups.FLAGS}
    with servers.in_thread(talker_folder, **settings) as url:
        talker = Talker(Served(url, "transformers", "llama", []), {"documents": ["It is 7."]})
        (plain,) = talker.chat(claims=True)["choices"]
        talker.chat(guard={"max_risk": 0, "message": "No."})
    (line,) = map(json.loads, (tmp_path / "log").read_text().splitlines())
    (choice,), first = line["choices"], plain["message"]["sentences"][0]
    assert (line["messages"], line["documents"][0]["text"]) == (QUESTION, "It is 7.")
    assert (choice["text"].strip(), choice["sentences"]) == ("No.", [])
    text = plain["message"]["content"][first["start"] : first["end"]]
    assert close(choice["withheld"], [{"risk": first["risk"], "basis": "documents", "text": text}])


@pytest.mark.parametrize(
    ("bases", "outcome"), [(["none", "none"], "not_judged"), (["none", "memory"], "passed")]
)
def test_an_answer_that_is_all_fiction_has_not_been_judged(bases, outcome):
    answer = SimpleNamespace(sentences=[Sentence(0, 1, 0.1, basis) for basis in bases])
    verdict = {"triggered": False, "value": 0.1, "basis": bases[-1]}
    assert outcome_of(verdict, Delta(0, "", answer=answer)) == outcome


def test_each_outcome_is_told_apart_in_the_log_and_the_metrics(shadow):
    forced = {"tools": [TOOL], "tool_choice": TOOL, "allowed_token_ids": None, "max_tokens": 120}
    forced |= terse(shadow.served)
    for outcome, action, fields in [
        ("passed", "flag", {"guard": {"max_risk": 1}, "grounded": True}),
        ("not_judged", "flag", forced),
        ("flagged", "flag", {}),
        ("abstained", "abstain", {"guard": {"action": "abstain"}}),
    ]:
        name = f'knowsteer_answer_guard_total{{action="{action}",outcome="{outcome}"}}'
        before = shadow.served.metric(name)
        assert line_of(shadow, shadow.chat(**fields)["id"])["outcome"] == outcome
        assert shadow.served.metric(name) == before + 1
    reply = shadow.chat(guard={"on": "prompt", "action": "abstain", "max_risk": 0})
    assert line_of(shadow, reply["id"])["outcome"] == "abstained"


def test_shadow_mode_lets_vllms_other_routes_through_and_counts_them(shadow):
    name = 'knowsteer_answer_guard_total{action="flag",outcome="not_judged"}'
    before, exists = shadow.served.metric(name), shadow.served.engine == "vllm"
    response = shadow.served.post("/v1/messages", messages=QUESTION, max_tokens=2)
    assert response.status_code == (200 if exists else 404)
    eventually(lambda: shadow.served.metric(name) == before + exists)


def test_a_client_that_leaves_is_logged(shadow):
    fields = shadow.fields | {"max_tokens": 250, "n": 16, "ignore_eos": True}
    with shadow.served.chat(stream=True, extra=fields) as stream:
        name = next(stream).id
    line = line_of(shadow, name)
    assert (line["status"], line["choices"][-1]["outcome"]) == (499, "unfinished")


def test_the_request_id_comes_back_once_with_every_status(shadow):
    url, headers = shadow.served.url, {"X-Request-Id": 'ticket "7"'}
    body = {"messages": QUESTION, "max_tokens": 2}
    replies = [
        httpx.post(url + CHAT, json=body | {"stream": s}, headers=headers) for s in (True, False)
    ]
    replies += [httpx.post(url + CHAT, json={}, headers=headers)]
    replies += [httpx.get(url + path, headers=headers) for path in ("/v1/models", "/nothing")]
    assert [each.headers.get_list("x-request-id") for each in replies] == [['ticket "7"']] * 5
    reply = httpx.post(url + CHAT, json=body, headers={"X-Request-Id": 'ticket "8"'})
    assert line_of(shadow, reply.json()["id"])["request_id"] == 'ticket "8"'


def test_the_span_has_the_verdict_and_no_text(shadow, collector):
    trace, parent = (shadow.served.engine.encode().hex() * 4)[:32], "12" * 8
    headers = {"traceparent": f"00-{trace}-{parent}-01"}
    body = shadow.fields | {"messages": QUESTION, "stream": True}
    httpx.post(shadow.served.url + CHAT, json=body, headers=headers).raise_for_status()

    def spans():
        return {span.name: span for span in collector[1] if span.trace_id.hex() == trace}

    eventually(lambda: len(spans()) == 1 + (shadow.served.engine == "vllm"))
    ours = spans()[f"POST {CHAT}"]
    values = {each.key: each.value.ListFields()[0][1] for each in ours.attributes}
    line = line_of(shadow, values["gen_ai.response.id"])
    assert ours.parent_span_id.hex() == parent
    assert values["knowsteer.guard.outcome"] == "flagged"
    assert values["knowsteer.guard.value"] == line["guard"]["value"]
    assert not any(word in str(ours) for word in ("Jaws", "France", "city"))
    assert all(s.parent_span_id == ours.span_id for s in spans().values() if s.name != ours.name)
