"""Whatever reaches `content` is judged, and what cannot be judged does not pass."""

import json
import re

import httpx
import numpy as np
import pytest
import torch

from knowsteer.artifacts.profile import Profile, load_profile
from knowsteer_server.cli import main
from knowsteer_server.engines.transformers.adapter import EmbeddedEngine
from knowsteer_server.http.spelling import check_spelling
from support import scripted, servers, setups, tiny
from support.answers import CHAT, WORDS, Judged, Talker, ask, said, saying
from support.served import QUESTION, Served, close
from support.setups import served_by

MESSAGE, STRICT = "I don't know.", {"max_risk": 0}
streamed = pytest.mark.parametrize("stream", [False, True])
thinker = served_by("qwen3", engines=["transformers"])


def test_a_guard_with_no_fields_abstains_on_the_answer(talker):
    verdict = talker.chat(guard={})["guard"]
    assert (verdict["on"], verdict["action"], verdict["threshold"]) == ("answer", "abstain", 0.5)


@pytest.mark.parametrize(
    ("score", "on"), [("risk", "prompt"), ("keen", "prompt"), ("entropy", "answer")]
)
def test_a_score_that_only_the_prompt_has_is_read_there(embedded, score, on):
    asked = {"score": score, "max_risk": 1}
    assert ask(embedded, guard=asked, entities=["Jaws"], max_tokens=2)["guard"]["on"] == on


@streamed
@pytest.mark.parametrize("text", ["<think> France is 7", "<think>7</think>"])
def test_a_model_with_no_reasoning_cannot_hide_in_its_marks(server, text, stream):
    fields = saying(server, text) | {"stream": stream}
    reply = ask(server, **fields, guard=STRICT)
    assert said(reply)[0]["content"].strip() == MESSAGE
    (message,) = said(ask(server, **fields, claims=True))
    assert "7" in [message["content"][c["start"] : c["end"]] for c in message["claims"]]


@streamed
@thinker
def test_reasoning_that_never_closes_is_judged_by_its_own_tokens(served, stream):
    pieces = ["<think>", " the", "\n", "7", "7"]
    fields = saying(served, "".join(pieces)) | {"stream": stream}
    assert said(ask(served, **fields, guard=STRICT))[0]["content"] == MESSAGE
    reply = ask(served, **fields, guard={"max_risk": 1}, claims=True)
    (message,) = said(reply)
    assert message["content"] == "".join(pieces)
    vectors = iter(item["vector"] for item in fields["steering"])
    steps = [step | {"vector": next(vectors)} for step in reply["steering"]]
    expected = Judged(served, pieces, last_is_read=False, steps=steps).claims()
    assert expected
    assert close(message["claims"], expected)


@thinker
def test_only_the_first_reasoning_is_spared(served):
    text = "<think>a</think><think> France</think>"
    (message,) = said(ask(served, **saying(served, text), claims=True))
    assert [claim["text"] for claim in message["claims"]] == ["France"]


@thinker
def test_there_is_no_reasoning_once_the_prompt_has_closed_it(served):
    prompt = {"prompt": "Who?<think></think>\n", "claims": True}
    fields = saying(served, "<think> France</think>")
    shift = len(served.tokenizer.encode(prompt["prompt"])) - len(served.chat_tokens())
    for item in fields["steering"]:
        item["at"] = {edge: at + shift for edge, at in item["at"].items()}
    (choice,) = ask(served, "/v1/completions", **prompt, **fields)["choices"]
    assert [claim["text"] for claim in choice["claims"]] == ["France"]


@served_by("llama")
def test_a_broken_tool_call_that_becomes_content_is_judged(served):
    text = "a:\n<tool_call>\nIt is France, in 1975.\n</tool_call>"
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    fields = {"tools": tools, "structured_outputs": {"choice": [text]}, "max_tokens": 99}
    (message,) = said(ask(served, **fields, claims=True))
    assert message["content"] == text
    assert {text[c["start"] : c["end"]] for c in message["claims"]} >= {"France", "1975"}
    assert "France" not in json.dumps(said(ask(served, **fields, guard=STRICT))[0].get("content"))


@streamed
def test_a_sentence_that_the_caller_began_is_judged_whole(talker, stream):
    begun = [" France", " is", "7", ".", " Jaws", " city", " is", " France"]
    messages = [*QUESTION, {"role": "assistant", "content": "".join(begun)}]
    fields = {"messages": messages, "continue_final_message": True, "stream": stream, "n": 8}
    straddling = 0
    reply = talker.chat(**fields, claims=True, scores=[], guard={"action": "flag", **STRICT})
    for message in said(reply):
        pieces = [entry["token"] for entry in message["token_scores"]]
        whole = Judged(talker.served, begun + pieces, last_is_read=False)
        length = len("".join(begun))
        expected = [claim for claim in whole.claims() if claim["end"] > length]
        assert close([c["risk"] for c in message["claims"]], [c["risk"] for c in expected])
        assert all(
            message["content"][c["start"] : c["end"]] == c["text"] for c in message["claims"]
        )
        straddling += any(claim["start"] < length for claim in expected)
        assert close(message["guard"]["value"], whole.sentences()[1][1])
    assert straddling
    held = said(talker.chat(**fields, guard={"action": "retry", "retries": 1, **STRICT}))
    assert {message["content"] for message in held} == {f" {MESSAGE}"}


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """Its stream is not finite from the first "7" on, in the prompt or in the answer."""
    folder, model = tmp_path_factory.mktemp("overflowing"), scripted.talker(WORDS)
    model.model.embed_tokens.weight[tiny.tokenizer().encode("7")] = torch.inf
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    tiny.profile(model.config, str(folder)).save(folder / "profile")
    with servers.in_thread(folder, flags=setups.FLAGS, profile=folder / "profile") as url:
        served = Served(url, "transformers", "llama", [])
        served.reference.model = model
        yield served


@streamed
@pytest.mark.parametrize("action", ["abstain", "steer"])
@pytest.mark.parametrize(
    "asked", [{"on": "prompt"}, {"on": "answer"}, {"on": "answer", "score": "known"}], ids=str
)
def test_a_prompt_that_overflows_fires_the_guard(overflowing, asked, action, stream):
    fields = {"messages": [{"role": "user", "content": "Is 7 a city?"}], "stream": stream}
    guard = asked | {"action": action, "max_risk": 1}
    reply = ask(overflowing, **fields, temperature=0, max_tokens=3, guard=guard, claims=True)
    assert (reply["guard"]["triggered"], reply["guard"]["reason"]) == (True, "unreadable")
    assert said(reply)[0]["content"] == MESSAGE
    assert ask(overflowing, max_tokens=1, guard=guard | {"on": "prompt"})["guard"]["reason"] is None


@pytest.mark.parametrize("score", ["claims", "known", "entropy"])
def test_an_answer_that_overflows_keeps_only_what_came_before(overflowing, score):
    fields = saying(overflowing, " Jaws is.\n France is7") | {"max_tokens": 12}
    guard = {"score": score, "max_risk": 1 if score == "claims" else 99}
    reply = ask(overflowing, **fields, guard=guard)
    assert (reply["guard"]["reason"], reply["guard"]["value"]) == ("unreadable", None)
    unguarded = overflowing.post(CHAT, messages=QUESTION, **fields)
    assert (unguarded.status_code, unguarded.json()["error"]["code"]) == (500, "logits_not_finite")
    assert said(reply)[0]["content"] == f" Jaws is.\n{MESSAGE}"


@pytest.mark.parametrize("on", ["prompt", "answer"])
def test_a_probe_that_overflows_fires_even_a_flag(talker_folder, tmp_path, on):
    profile = load_profile(talker_folder / "profile")
    huge = {name: np.full(tiny.D_MODEL, 3e38, np.float32) for name in ("doubt", "claims.emitted")}
    Profile(profile.manifest, profile.tensors | huge).save(tmp_path)
    with servers.in_thread(talker_folder, flags=setups.FLAGS, profile=tmp_path) as url:
        talker = Talker(Served(url, "transformers", "llama", []), {})
        reply = talker.chat(guard={"on": on, "action": "flag", "max_risk": 1}, claims=True)
        (message,), (plain,) = said(reply), said(talker.chat())
    assert (reply["guard"]["reason"], message["content"]) == ("unreadable", plain["content"])
    assert {claim["risk"] for claim in message["claims"]} == {None}


def test_a_claim_that_cannot_be_read_has_no_risk(overflowing):
    messages = [*QUESTION, {"role": "assistant", "content": " France is 7 in Paris."}]
    reply = ask(overflowing, "/v1/claims", messages=messages, guard={})
    assert [(c["text"], c["risk"]) for c in reply["claims"]][-2:] == [("7", None), ("Paris", None)]
    assert (reply["answer_risk"], reply["guard"]["reason"]) == (None, "unreadable")


def test_any_other_fault_has_openais_error_body(embedded, monkeypatch):
    monkeypatch.setattr(EmbeddedEngine, "models", lambda _self: 1 / 0)
    response = httpx.get(f"{embedded.url}/v1/models")
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")


@pytest.mark.parametrize("on", ["prompt", "answer"])
def test_the_fingerprint_takes_a_few_fixed_values(talker, on):
    own = talker.served.send("GET", "/v1/profile").json()["served"]["fingerprint"]
    seen = set()
    for seed in range(8):
        messages = [{"role": "user", "content": f"Who is Name{seed}?"}]
        fields = {"messages": messages, "seed": seed, "entities": [f"Name{seed}"]}
        reply = talker.chat(**fields, guard={"on": on, "max_risk": seed % 2}, stream=seed > 3)
        seen.add(re.sub(r"^.*(?=ks-)", "", reply["system_fingerprint"]))
    assert len(seen) == 2
    assert all(each.startswith(f"{own} guard=") for each in seen)
    for stream in (False, True):
        assert talker.chat(stream=stream, max_tokens=1)["system_fingerprint"].endswith(own)


def test_the_fingerprint_follows_the_weights_and_the_profiles_tensors(tmp_path):
    def fingerprint(name, *, weight=0.0, tensor=0.0):
        model, folder = tiny.model("llama"), tmp_path / name
        model.model.layers[1].mlp.up_proj.weight[5, 5] += weight
        model.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        profile = tiny.profile(model.config)
        profile.tensors["doubt"][3] += tensor
        profile.save(folder / "profile")
        with servers.in_thread(folder, flags=setups.FLAGS, profile=folder / "profile") as url:
            return ask(Served(url, "transformers", "llama", []), max_tokens=1)["system_fingerprint"]

    first = fingerprint("first")
    assert fingerprint("copy") == first
    assert len({first, fingerprint("a", weight=0.01), fingerprint("b", tensor=0.01)}) == 3


def test_a_servers_threshold_is_in_the_units_of_its_score(talker_folder):
    settings = {"guard": "abstain", "guard_score": "entropy", "max_risk": 3.5}
    profile = talker_folder / "profile"
    with servers.in_thread(talker_folder, flags=setups.FLAGS, profile=profile, **settings) as url:
        verdict = Talker(Served(url, "transformers", "llama", []), {}).chat()["guard"]
    assert (verdict["score"], verdict["threshold"]) == ("entropy", 3.5)
    with pytest.raises(SystemExit, match="--max-risk must be at least 0"):
        main(["serve", "--guard=abstain", "--max-risk=3.5"])


def test_serving_follows_the_profiles_template_settings(folder_of, tmp_path):
    fitted = tiny.profile(tiny.model("llama").config)
    provenance = {"chat_template_kwargs": {"enable_thinking": False}}
    manifest = fitted.manifest.model_copy(update={"provenance": provenance})
    Profile(manifest, fitted.tensors).save(tmp_path)

    def ending(*flags, **fields):
        flags = [*setups.FLAGS, *flags]
        with servers.in_thread(folder_of("llama"), flags=flags, profile=tmp_path) as url:
            served = Served(url, "transformers", "llama", [])
            knowledge = ask(served, max_tokens=1, prompt_scores=True, **fields)["knowledge"]
        text = "".join(entry["token"] for entry in knowledge["prompt_scores"])
        return text.endswith("In short:"), "warnings" in knowledge

    assert ending() == ending('--default-chat-template-kwargs={"other": 1}') == (True, False)
    assert ending(chat_template_kwargs={"enable_thinking": True}) == (False, True)
    assert ending('--default-chat-template-kwargs={"enable_thinking": true}') == (False, True)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *[(key, "guard") for key in ("guards", "Guard", "gaurd", "guard_on", "guardrail")],
        *[("steer", "steering"), ("stearing", "steering"), ("score", "scores")],
        *[("promptScores", "prompt_scores"), ("claim", "claims"), ("entity", "entities")],
        ("max_risk", "guard.max_risk"),
    ],
)
def test_a_near_miss_of_one_of_our_fields_is_refused(server, key, meant):
    for path, body in [(CHAT, {"messages": QUESTION}), ("/v1/completions", {"prompt": "a"})]:
        response = server.post(path, **body, **{key: {"action": "abstain"}})
        assert (response.status_code, response.json()["error"]["param"]) == (400, key)
        assert f"Did you mean {meant}?" in response.text


def test_our_fields_inside_extra_body_are_refused(server):
    response = server.post(CHAT, messages=QUESTION, extra_body={"guard": {}})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "extra_body.guard")


def test_none_of_the_engines_own_fields_is_a_near_miss(server):
    schemas = server.send("GET", "/openapi.json").json()["components"]["schemas"]
    requests = [s for name, s in schemas.items() if re.search("(Request|Chat|Completion)$", name)]
    keys = {key for schema in requests for key in schema.get("properties", {})}
    assert {"stream", "seed"} <= keys
    for key in keys | {"store"}:
        check_spelling({key: 1})
