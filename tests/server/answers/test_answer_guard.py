"""The guard on the answer, and what both guards share: any score, and clients that drop fields."""

import json
from itertools import pairwise, product
from statistics import median

import pytest
import torch

from knowsteer_common.sentences import LONGEST, sentences
from knowsteer_server.engines.transformers import adapter
from knowsteer_server.generation.engine import Branch
from support import scripted, servers, setups, tiny
from support.answers import CHAT, Judged, Talker, ask, judged, said, saying, vllm_talker
from support.served import MODEL, QUESTION, TOLERANCE, Served, close
from support.servers import eventually
from support.setups import served_by

MESSAGE = "I don't know."
streamed = pytest.mark.parametrize("stream", [False, True])


def guard(action, max_risk, **more):
    return {"on": "answer", "action": action, "max_risk": max_risk, **more}


def between(risks):
    """A threshold near their middle, and clear of each."""
    ranked = sorted({0.0, *risks})
    gaps = [(a + b) / 2 for a, b in pairwise(ranked) if b - a > 4 * TOLERANCE]
    return min(gaps, key=lambda gap: abs(gap - median(ranked)))


def case(talker, **fields):
    """A threshold that some choices fail midway, and each choice's text before it fails."""
    choices = talker.sentences(**fields)
    most = between([risk for choice in choices for _, risk in choice])
    passed = []
    for choice in choices:
        count = next((i for i, (_, risk) in enumerate(choice) if risk > most), None)
        passed.append(None if count is None else "".join(text for text, _ in choice[:count]))
    assert any(passed)
    return most, passed


@pytest.mark.parametrize(
    ("action", "stream"), [("flag", True), ("abstain", False), ("retry", True)]
)
def test_an_answer_that_passes_or_is_flagged_is_unchanged(talker, stream, action):
    fields = {"n": 2, "claims": True, "scores": True, "logprobs": True, "stream": stream}
    plain = talker.chat(**fields)
    reply = talker.chat(**fields, guard=guard(action, 0 if action == "flag" else 1))
    verdicts = [choice["message"].pop("guard") for choice in reply["choices"]]
    assert close(reply["choices"], plain["choices"])
    assert reply["usage"]["total_tokens"] == plain["usage"]["total_tokens"]
    assert reply["guard"] == max(verdicts, key=lambda verdict: verdict["value"])
    for verdict, choice in zip(verdicts, plain["choices"], strict=True):
        risks = [risk for _, risk in judged(talker.served, choice).sentences()]
        assert verdict["triggered"] == (action == "flag")
        assert close(
            verdict["value"], next(filter(None, risks)) if action == "flag" else max(risks)
        )


def test_a_flag_names_its_claim(server):
    fields = saying(server, " France is the city.")
    reply = ask(server, **fields, claims=True, guard=guard("flag", 0))
    (claim,) = reply["choices"][0]["message"]["claims"]
    assert reply["guard"] == {
        "basis": "memory",
        **{"triggered": True, "action": "flag", "on": "answer", "score": "claims"},
        **{"value": claim["risk"], "threshold": 0, "entity": None, "reason": "risk"},
        "claim": {"text": "France", "start": 1, "end": 7, "risk": claim["risk"]},
        **{"retries": 0, "abstained": False},
    }
    messages = [*QUESTION, {"role": "assistant", "content": " France is the city."}]
    given = ask(server, "/v1/claims", messages=messages, guard=guard("flag", 0))
    assert given["guard"]["claim"] | {"index": 0} == given["claims"][0]
    assert server.post("/v1/claims", messages=messages, guard=guard("retry", 0)).status_code == 400


@streamed
def test_an_abstention_keeps_what_passed_and_shows_nothing_else(talker, stream):
    most, passed = case(talker, n=4)
    fields = {"n": 4, "claims": True, "scores": True, "logprobs": True, "stream": stream}
    fields |= {"return_token_ids": True} if talker.served.engine == "vllm" else {}
    reply, n_tokens = talker.chat(**fields, guard=guard("abstain", most)), 0
    for choice, kept in zip(reply["choices"], passed, strict=True):
        message = choice["message"]
        tokens = [entry["token"] for entry in message["token_scores"]]
        n_tokens += len(tokens)
        assert message["guard"]["triggered"] == message["guard"]["abstained"] == (kept is not None)
        assert [entry["token"] for entry in choice["logprobs"]["content"] or ()] == tokens
        if "return_token_ids" in fields:
            assert talker.served.tokenizer.decode(choice["token_ids"]) == "".join(tokens)
        if kept is not None:
            assert "".join(tokens).strip() == kept
            assert message["content"].removesuffix(MESSAGE).strip() == kept
            assert message["content"].endswith(MESSAGE)
            assert choice["finish_reason"] == "stop"
            assert close(message["claims"], Judged(talker.served, tokens).claims())
    assert reply["usage"]["completion_tokens"] == n_tokens
    assert reply["usage"]["prompt_tokens"] == len(talker.served.chat_tokens())
    eventually(talker.served.is_idle)


def test_a_retry_keeps_only_sentences_that_pass(talker):
    most, passed = case(talker, n=4)
    fields = {"n": 4, "claims": True, "scores": True, "guard": guard("retry", most)}
    reply = talker.chat(**fields)
    assert close(said(talker.chat(**fields, stream=True)), said(reply))
    mended = 0
    for choice, kept in zip(reply["choices"], passed, strict=True):
        message, verdict = choice["message"], choice["message"]["guard"]
        assert verdict["triggered"] == bool(verdict["retries"]) == (kept is not None)
        assert message["content"].lstrip().startswith(kept or "")
        assert all(claim["risk"] <= most for claim in message["claims"])
        scores = message["token_scores"]
        assert [entry["index"] for entry in scores] == list(range(len(scores)))
        assert all(message["content"].startswith(e["token"], e["offset"]) for e in scores)
        if not verdict["abstained"]:
            mended += verdict["triggered"]
            assert (len(scores), choice["finish_reason"]) == (24, "length")
            assert close(message["claims"], judged(talker.served, choice).claims())
    assert mended
    assert reply["usage"]["prompt_tokens"] == len(talker.served.chat_tokens())


@pytest.mark.parametrize(("retries", "stream"), [(None, False), (1, True)])
def test_when_no_retry_passes_it_abstains(talker, stream, retries):
    names = ["guard_retries_total", 'answer_guard_total{action="retry",outcome="abstained"}']
    before = [talker.served.metric(f"knowsteer_{name}") for name in names]
    failing = guard("retry", 0, retries=retries, message="No.", score="known")
    reply = talker.chat(guard=failing, claims=True, stream=stream)
    (message,) = said(reply)
    assert (message["content"].strip(), message["claims"]) == ("No.", [])
    assert reply["choices"][0]["message"]["answer_risk"] == 0
    assert (reply["guard"]["retries"], reply["guard"]["abstained"]) == (retries or 3, True)
    after = [talker.served.metric(f"knowsteer_{name}") for name in names]
    assert after == [before[0] + (retries or 3), before[1] + 1]


def test_steer_goes_on_under_unknown_and_is_still_judged(talker):
    served, (most, passed) = talker.served, case(talker, n=4)
    reply = talker.chat(n=4, guard=guard("steer", most), claims=True, scores=True, stream=True)
    assert reply["steering"] == talker.chat(steering=[{"direction": "unknown"}])["steering"]
    went_on = 0
    for choice, kept in zip(reply["choices"], passed, strict=True):
        message = choice["message"]
        assert message.get("steered", False) == message["guard"]["triggered"] == (kept is not None)
        assert message["content"].lstrip().startswith(kept or "")
        assert all(claim["risk"] <= most for claim in message["claims"])
        scores = message["token_scores"]
        if kept is not None and "".join(entry["token"] for entry in scores).strip() != kept:
            went_on += 1
            tokens = served.chat_tokens() + [served.tokenizer.encode(e["token"])[0] for e in scores]
            for steps, equal in [(reply["steering"], True), ([], False)]:
                run = served.reference.run(tokens, steps)
                expected = served.reference.score("epistemic", run, len(tokens) - 1)
                assert (scores[-1]["epistemic"] == pytest.approx(expected, abs=1e-4)) == equal
    assert went_on


@streamed
def test_a_batch_of_completions_is_guarded_with_its_stop_string(talker, stream):
    fields = talker.fields | {"prompt": ["Tell me", "Which city"], "n": 3, "stop": [" city is"]}
    fields |= {"claims": True, "logprobs": 0, "stream": stream}
    plain = ask(talker.served, "/v1/completions", **fields)["choices"]
    most = between([claim["risk"] for choice in plain for claim in choice["claims"]])
    choices = ask(talker.served, "/v1/completions", **fields, guard=guard("retry", most))["choices"]
    assert any(choice["guard"]["retries"] for choice in choices)
    for choice in choices:
        assert " city is" not in choice["text"]
        assert all(claim["risk"] <= most for claim in choice["claims"])
        assert all(choice["text"][c["start"] : c["end"]] == c["text"] for c in choice["claims"])
        logprobs, text = choice["logprobs"], choice["text"].removesuffix(MESSAGE).rstrip()
        for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
            assert offset >= len(text) or choice["text"].startswith(token, offset)


@streamed
def test_an_abstention_in_a_code_block_closes_it(server, stream):
    fields = saying(server, "a:\n```\n7 the")
    opening = ask(server, **saying(server, "a:\n```\n"), guard=guard("flag", 1))["guard"]["value"]
    (reply,) = said(ask(server, **fields, guard=guard("abstain", opening + 1e-4), stream=stream))
    assert reply["content"] == f"a:\n```\n```\n{MESSAGE}"


@streamed
@served_by("llama")
def test_json_leaves_whole_or_not_at_all(served, stream):
    texts = ['{"a": "It is.",\n"b": 1975}', '{"a": "It is.",\n"b": 1840}']
    fields = {"structured_outputs": {"choice": texts}, "max_tokens": 99, "stream": stream}
    passing = ask(served, **fields, claims=True, guard=guard("retry", 1))
    (message,) = said(passing)
    assert message["content"] in texts
    assert message["claims"][-1]["text"] == str(json.loads(message["content"])["b"])
    if stream:
        parts = [part["delta"] for chunk in passing["chunks"] for part in chunk["choices"]]
        assert [part["content"] for part in parts if part.get("content")] == [message["content"]]
    for action in ("abstain", "steer", "retry"):
        reply = ask(served, **fields, guard=guard(action, 0))
        (message,) = said(reply)
        assert (message.get("content"), message["refusal"]) == (None, MESSAGE)
        assert reply["guard"]["retries"] == (3 if action == "retry" else 0)
        assert reply["usage"]["completion_tokens"] == 0


@streamed
@served_by("llama")
def test_with_tools_the_prose_is_judged_and_a_call_is_not(served, stream):
    schema = {"type": "object", "properties": {"a": {"enum": [1975]}}, "required": ["a"]}
    function = {"name": "f", "strict": True, "parameters": schema | {"additionalProperties": False}}
    tools = {"tools": [{"type": "function", "function": function}], "stream": stream}
    forced = {"tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 80}
    # The grammar allows any white space, of which this model would write no end.
    blank = [t for t in range(len(served.tokenizer)) if served.tokenizer.decode(t).isspace()]
    forced["logit_bias"] = dict.fromkeys(blank, -100)
    reply = ask(served, **tools, **forced, temperature=0, guard=guard("abstain", 0))
    calls = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads("".join(c["function"].get("arguments", "") for c in calls)) == {"a": 1975}
    assert (reply["guard"]["triggered"], reply["guard"]["value"]) == (False, None)
    (message,) = said(vllm_talker(served).chat(**tools, guard=guard("abstain", 0, score="known")))
    assert (message.get("content", "").strip(), message["refusal"]) == ("", MESSAGE)


def test_text_with_no_sentence_end_is_not_held_for_good(tmp_path):
    model = scripted.talker([" Jaws", " something"])
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    tiny.profile(model.config, str(tmp_path)).save(tmp_path / "profile")
    with servers.in_thread(tmp_path, flags=setups.FLAGS, profile=tmp_path / "profile") as url:
        talker = Talker(Served(url, "transformers", "llama", []), {"max_tokens": 130})
        reply = talker.chat(guard=guard("abstain", 1), stream=True)
        assert said(reply)[0]["content"] == said(talker.chat())[0]["content"]
    parts = [part["delta"]["content"] for chunk in reply["chunks"] for part in chunk["choices"]]
    assert len(parts) > 3
    assert max(map(len, parts)) <= LONGEST + len(" something")


def test_any_readout_can_judge_the_answer(talker):
    scores = said(talker.chat(scores=["gated", "entropy"]))[0]["token_scores"]
    first = next(index for index, entry in enumerate(scores) if entry["token"].strip())
    for name in ("gated", "entropy"):
        highest = max(e[name] or 0 for e in scores[first:] if e["token"].strip())
        verdict = talker.chat(guard=guard("abstain", 99, score=name))["guard"]
        assert (verdict["score"], verdict["triggered"]) == (name, False)
        assert verdict["value"] >= highest - TOLERANCE
        reply = talker.chat(
            guard=guard("abstain", highest - 2 * TOLERANCE, score=name), scores=True
        )
        assert reply["guard"]["abstained"]
        assert all(e[name] < highest for e in said(reply)[0]["token_scores"] if e["token"].strip())


@pytest.mark.parametrize("name", ["gated", "jump/3", "entropy", "keen"])
def test_any_readout_can_judge_the_prompt(server, name):
    tokens, entities = server.chat_tokens(), ["movie"] if name == "keen" else []
    text, run = server.rendered(), server.reference.run(tokens)
    first, at, last = (server.token_at(text, text.index(each)) for each in ("Who", "e Jaws", "?"))
    own = [*range(first, last + 1), len(tokens) - 1]
    positions = {"keen": [at], "entropy": [len(tokens)]}.get(name, own)
    value = max(server.reference.score(name, run, position) for position in positions)
    for max_risk in (value - 0.01, value + 0.01):
        asked = {"on": "prompt", "action": "abstain", "score": name, "max_risk": max_risk}
        verdict = ask(server, max_tokens=2, guard=asked, entities=entities)["guard"]
        assert (verdict["score"], verdict["triggered"]) == (name, max_risk < value)
        assert close(verdict["value"], value)


def test_the_prompt_is_judged_without_its_steering(server):
    flag = {"on": "prompt", "action": "flag"}
    plain = ask(server, max_tokens=2, guard=flag)
    steering = [{"direction": "known", "strength": 3, "at": "prompt"}]
    steered = ask(server, max_tokens=2, guard=flag, steering=steering)
    assert close(steered["guard"], plain["guard"])
    assert not close(steered["knowledge"]["risk"], plain["knowledge"]["risk"])
    assert steered["knowledge"]["steered"]


@pytest.mark.parametrize(
    ("asked", "param", "words"),
    [
        ({"action": "retry", "on": "prompt"}, "guard.action", '"on": "answer"'),
        (guard("flag", 60, score="claims"), "guard.max_risk", "equal to 1"),
        (guard("retry", 0.5, retries=17), "guard.retries", "16"),
        (guard("flag", 0.5, score="risk"), "guard.score", "read in the prompt"),
        (guard("flag", 0.5, score="nothing"), "guard.score", "Valid readouts"),
        (guard("flag", 0.5, score="jump/top:3"), "guard.score", "one number"),
        ({"action": "flag", "score": "gated"}, "guard.max_risk", "no threshold for 'gated'"),
    ],
)
def test_a_guard_that_cannot_work_is_refused(embedded, asked, param, words):
    error = embedded.post(CHAT, messages=QUESTION, guard=asked).json()["error"]
    assert error["param"] == param
    assert words in error["message"]


def test_a_servers_guard_on_the_answer(talker_folder):
    settings = {"flags": setups.FLAGS, "profile": talker_folder / "profile", "max_risk": 0}
    settings |= {"guard": "retry", "guard_retries": 1}
    with servers.in_thread(talker_folder, **settings) as url:
        talker = Talker(Served(url, "transformers", "llama", []), {})
        verdict = talker.chat()["guard"]
        assert (verdict["on"], verdict["threshold"]) == ("answer", 0)
        assert (verdict["claim"]["text"], verdict["action"]) == (None, "retry")
        for stream in (False, True):
            reply = talker.chat(claims=True, scores=True, logprobs=True, stream=stream)
            assert not any(word in json.dumps(reply) for word in ("Jaws", "France"))
        verdict = talker.chat(guard={})["guard"]
        assert (verdict["action"], verdict["retries"]) == ("retry", 1)
        assert verdict["claim"]["text"]
        assert talker.chat(guard={"action": "flag"})["guard"]["threshold"] == 0
        verdict = talker.chat(guard={"action": "flag", "on": "prompt"})["guard"]
        assert (verdict["on"], verdict["score"], verdict["threshold"]) == ("prompt", "risk", 0.5)

    with servers.in_thread(talker_folder, **settings, lock_guard=True) as url:
        talker = Talker(Served(url, "transformers", "llama", []), {})
        reply = talker.chat(claims=True, stream=True)
        assert reply["guard"]["claim"]["risk"]
        assert not any(word in json.dumps(reply) for word in ("Jaws", "France"))
        for asked in (guard("flag", 1), {"action": "flag", "on": "prompt"}):
            assert "locked" in talker.served.post(CHAT, messages=QUESTION, guard=asked).text


def verdict_in(fingerprint):
    return json.loads(fingerprint.partition("guard=")[2])


@pytest.mark.parametrize(
    "asked",
    [
        {"on": "prompt", "action": "flag", "max_risk": 1},
        {"on": "prompt", "action": "abstain", "max_risk": 0},
        guard("abstain", 0),
    ],
    ids=str,
)
def test_langchain_and_litellm_keep_the_verdict(talker, asked, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Or importing it would fetch one.
    import litellm
    from langchain_openai import ChatOpenAI

    url, extra = f"{talker.served.url}/v1", talker.fields | {"guard": asked}
    expected = talker.chat(guard=asked)["guard"]
    short = {key: expected[key] for key in ("triggered", "action", "abstained") if key in expected}
    chat = ChatOpenAI(base_url=url, api_key="none", model=MODEL, extra_body=extra)
    first, *rest = chat.stream(QUESTION)
    for reply in (chat.invoke(QUESTION), sum(rest, first)):
        assert verdict_in(reply.response_metadata["system_fingerprint"]) == short

    call = {"api_base": url, "api_key": "none", "model": f"openai/{MODEL}", "extra_body": extra}
    whole = litellm.completion(messages=QUESTION, **call)
    *_, last = litellm.completion(messages=QUESTION, stream=True, **call)
    assert close(whole.guard, expected)
    for reply in (whole, last):
        assert verdict_in(reply.system_fingerprint) == short


def test_a_greedy_request_samples_its_retries_and_gets_the_same_each_time(talker):
    words, scores = ("city", "song", "book", "river"), ("unknown", "known", "gated")
    for length, word, score in product((2, 5), words, scores):
        messages = [{"role": "user", "content": f"Tell me about the {word}."}]
        greedy = {"messages": messages, "temperature": 0, "seed": None, "max_tokens": length}
        plain = talker.chat(**greedy, guard=guard("flag", 1, score=score))
        most = (plain["guard"]["value"] or 0) - TOLERANCE
        retrying = greedy | {"guard": guard("retry", most, score=score, retries=8)}
        (reply,) = said(talker.chat(**retrying))
        if reply["guard"]["retries"] and not reply["guard"]["abstained"]:
            break
    else:
        pytest.fail("No retry passed.")
    assert reply["content"] != said(plain)[0]["content"]
    assert close(said(talker.chat(**retrying)), [reply])


@pytest.mark.parametrize("seed", [None, 5])
def test_each_retry_of_each_choice_draws_other_numbers(seed):
    branches = [Branch(choice, run=run) for choice in range(128) for run in range(17)]
    seeds = [branch.sampling(seed, 0)["seed"] for branch in branches]
    draws = {(*torch.rand(2, generator=torch.Generator().manual_seed(s)).tolist(),) for s in seeds}
    assert len(draws) == len(branches)


def test_only_the_sentence_that_failed_is_sampled_as_a_retry(embedded_talker, monkeypatch):
    runs, branch = [], adapter._Prompt.branch
    monkeypatch.setattr(
        adapter._Prompt, "branch", lambda *call: runs.append(call[1]) or branch(*call)
    )
    most, _ = case(embedded_talker, n=4)
    embedded_talker.chat(n=4, guard=guard("retry", most))
    pairs = [pair for index in range(4) for pair in pairwise(r for r in runs if r.choice == index)]
    resumed = [(retry, after) for retry, after in pairs if not after.varied]
    assert resumed
    for retry, after in resumed:
        kept = embedded_talker.served.tokenizer.decode(after.said[len(retry.said) :])
        assert retry.varied
        assert len(list(sentences(kept.strip()))) == 1
        assert kept.endswith((".", "\n"))


def test_not_one_byte_of_a_failed_sentence_is_sent(server):
    fields = saying(server, "a:\n\U0001f600 7 the") | {"logprobs": True, "stream": True}
    reply = ask(server, **fields, guard=guard("abstain", 0))
    (choice,) = reply["choices"]
    assert choice["message"]["content"] == f"a:\n{MESSAGE}"
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["a", ":", "\n"]
    assert reply["usage"]["completion_tokens"] == 3
