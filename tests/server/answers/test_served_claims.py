"""`claims`, `answer_risk`, `answerable` and POST /v1/claims, held to the reference model."""

import random

import pytest

from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.features import Probed
from knowsteer.scoring.sentences import Judge
from knowsteer_common.reasoning import MARKS
from knowsteer_server.generation.answer import Answer, Step
from knowsteer_server.generation.opening import Thinking
from support import servers, setups, tiny
from support.answers import CHAT, Judged, ask, judged, said, saying
from support.served import MODEL, QUESTION, Served, close
from support.setups import served_by

TURNS = [
    {"role": "user", "content": "The song was written in France."},
    {"role": "assistant", "content": "Tell me."},
    {"role": "user", "content": "Which country is the song from?"},
]
ANSWER = [" Jaws", " is", " the", " city", ".", " France", " is", "7", "7", "."]


def answered(text, messages=QUESTION):
    return [*messages, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("messages", [QUESTION, TURNS], ids=["alone", "turns"])
def test_claims_are_the_references_streamed_or_not(talker, messages):
    fields = {"messages": messages, "claims": True, "n": 3}
    reply = talker.chat(**fields, scores=[])
    for choice in reply["choices"]:
        expected, message = judged(talker.served, choice, messages), choice["message"]
        assert close(message["claims"], expected.claims())
        assert close(message["sentences"], expected.shown())
        assert close(message["answer_risk"], expected.answer_risk())
        assert all(
            message["content"][c["start"] : c["end"]] == c["text"] for c in message["claims"]
        )
    assert any(message["claims"] for message in said(reply))
    assert close(reply["knowledge"]["answerable"], expected.judge.answerable)
    assert (expected.judge.answerable is None) == (messages is QUESTION)

    stream = talker.chat(**fields, scores=[], stream=True)
    assert close(said(stream), said(reply))
    parts = [part for chunk in stream["chunks"] for part in chunk["choices"]]
    assert any(part["delta"].get("claims") for part in parts if not part["finish_reason"])
    assert all(("answer_risk" in part["delta"]) == bool(part["finish_reason"]) for part in parts)
    assert "knowledge" in stream["chunks"][0]


@pytest.mark.parametrize(("stream", "logprobs"), [(False, False), (True, False), (True, True)])
def test_claims_change_nothing_else(talker, stream, logprobs):
    plain, reply = (
        talker.chat(stream=stream, logprobs=logprobs, claims=claims) for claims in (None, True)
    )
    (choice,) = reply["choices"]
    assert choice["message"].pop("claims")
    del choice["message"]["answer_risk"], choice["message"]["sentences"]
    assert close(choice, plain["choices"][0])
    assert reply["usage"]["total_tokens"] == plain["usage"]["total_tokens"]


def test_the_openai_package_joins_the_claims_of_a_stream(talker):
    extra = talker.fields | {"claims": True}
    completions = talker.served.client.chat.completions
    with completions.stream(model=MODEL, messages=QUESTION, extra_body=extra) as events:
        message = events.until_done().current_completion_snapshot.choices[0].message
    whole = talker.chat(claims=True)["choices"][0]["message"]
    assert close([message.claims, message.answer_risk], [whole["claims"], whole["answer_risk"]])


@pytest.mark.parametrize("stream", [False, True])
def test_each_completion_has_its_own_claims(talker, stream):
    fields = talker.fields | {"prompt": ["Tell me", "Which city"], "n": 2, "claims": True}
    choices = ask(talker.served, "/v1/completions", **fields, stream=stream)["choices"]
    assert len({choice["answer_risk"] for choice in choices}) == 4
    for choice in choices:
        assert choice["claims"]
        assert all(choice["text"][c["start"] : c["end"]] == c["text"] for c in choice["claims"])


def test_a_stop_string_has_no_claim(talker):
    content = talker.chat()["choices"][0]["message"]["content"]
    assert "7" in content
    for stream in (False, True):
        (reply,) = said(talker.chat(claims=True, stop=["7"], stream=stream))
        assert reply["content"] == content.partition("7")[0]
        assert not any("7" in claim["text"] for claim in reply["claims"])


def test_a_given_answer_is_judged_as_if_the_model_had_said_it(server):
    fields = {"messages": answered("".join(ANSWER), TURNS), "scores": ["entropy"], "logprobs": True}
    reply, expected = ask(server, "/v1/claims", **fields), Judged(server, ANSWER, TURNS)
    assert [claim["text"] for claim in reply["claims"]] == ["Jaws"]
    assert close(reply["claims"], expected.claims())
    assert close(reply["answer_risk"], expected.answer_risk())
    assert [entry["token"] for entry in reply["token_scores"]] == ANSWER
    read = [[entry["logprob"], entry["entropy"]] for entry in reply["token_scores"]]
    assert close(read, [[-token.surprise, token.before.entropy] for token in expected.tokens])
    alone = ask(server, "/v1/knowledge", messages=TURNS, entities=[])
    assert close(reply["knowledge"], alone)
    assert close(alone["answerable"], expected.judge.answerable)
    # The prefix cache now has it all, and must not take the place of a reading.
    assert close(ask(server, "/v1/claims", **fields), reply)


@pytest.mark.parametrize(
    ("text", "claims"),
    [
        ("\U0001f600 \u00c9mile Zola, 1840.", ["\u00c9mile Zola", "1840"]),
        ("<think>Paris.</think>\n\nIt is France.", ["Paris", "France"]),  # It has no reasoning.
        ("", []),
    ],
)
def test_a_given_answer_has_exact_offsets(server, text, claims):
    reply = ask(server, "/v1/claims", messages=answered(text))
    assert [text[claim["start"] : claim["end"]] for claim in reply["claims"]] == claims
    assert (reply["answer_risk"] is None) == (not claims)


@pytest.mark.parametrize(
    ("text", "claims"),
    [("<think>In 1975.</think>\n\nIt is France.", ["France"]), ("<think>in 1975.", ["1975"])],
)
@served_by("qwen3", engines=["transformers", "vllm", "gpu"])
def test_a_given_answer_has_no_claim_in_reasoning_that_closes(served, text, claims):
    reply = ask(served, "/v1/claims", messages=answered(text))
    assert [text[claim["start"] : claim["end"]] for claim in reply["claims"]] == claims


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        ("/v1/claims", {"messages": QUESTION}, "messages", "assistant's answer"),
        ("/v1/claims", {"messages": answered("7", [])}, "messages", "a question"),
        ("/v1/claims", {"messages": "7"}, "messages", "assistant's answer"),
        ("/v1/claims", {"messages": answered("7" * 400)}, "messages", "context"),
        ("/v1/claims", {"messages": answered("7"), "steering": []}, None, "unknown key"),
        ("/v1/completions", {"prompt": "a b", "claims": True, "echo": True}, "echo", "claims"),
        ("/v1/completions", {"prompt": [5], "claims": True}, "prompt", "two tokens"),
        (CHAT, {"messages": QUESTION, "claims": "yes"}, "claims", "boolean"),
    ],
)
def test_what_cannot_be_judged_is_refused(server, path, fields, param, words):
    response = server.post(path, **fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
    assert response.json()["error"]["param"] in (param, "input_tokens")


def test_a_profile_with_no_claims_says_how_to_fit_them(folder_of):
    with servers.in_thread(folder_of("llama"), flags=setups.FLAGS) as url:
        served = Served(url, "transformers", "llama", [])
        for path, fields in [
            (CHAT, {"claims": True}),
            (CHAT, {"guard": {"action": "flag", "on": "answer"}}),
            ("/v1/claims", {}),
        ]:
            error = served.post(path, messages=answered("7"), **fields).json()["error"]
            assert "profile with claims. Run `knowsteer calibrate" in error["message"]
        assert ask(served, "/v1/knowledge", prompt="a b", entities=[])["answerable"] is None


def test_with_no_profile_an_answer_still_has_its_log_probabilities(folder_of):
    folder, read = folder_of("llama"), []
    for profile in (None, folder / "profile"):
        with servers.in_thread(folder, flags=setups.FLAGS, profile=profile) as url:
            served = Served(url, "transformers", "llama", [])
            read.append(ask(served, "/v1/claims", messages=answered("In 1975."), logprobs=True))
    bare, profiled = ([token["logprob"] for token in each["token_scores"]] for each in read)
    assert (read[0]["claims"], read[0]["answer_risk"], len(bare) > 1) == ([], None, True)
    assert bare == pytest.approx(profiled, abs=2e-3)


@pytest.mark.parametrize("stream", [False, True])
@served_by("qwen3", engines=["transformers", "vllm", "gpu"])
def test_reasoning_has_no_claims_with_or_without_a_parser(served, stream):
    text = "<think> Paris is 7</think>\n\n France is 77."
    (reply,) = said(ask(served, **saying(served, text), claims=True, stream=stream))
    assert reply["content"] == (text if served.engine == "transformers" else "\n\n France is 77.")
    assert [reply["content"][c["start"] : c["end"]] for c in reply["claims"]] == ["France", "77"]

    guard = {"on": "answer", "action": "abstain", "max_risk": 0}
    (reply,) = said(ask(served, **saying(served, text), guard=guard, stream=stream))
    assert " Paris is 7" in reply.get("reasoning", reply["content"])
    assert reply["content"].rpartition("</think>")[2] == "\n\nI don't know."


@pytest.mark.parametrize("stream", [False, True])
@served_by("llama")
def test_a_tool_calls_claims_have_no_place_in_content(served, stream):
    text = 'It is 7.\n<tool_call>\n{"name": "f", "arguments": {"city": "Paris"}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    fields = {"tools": tools, "structured_outputs": {"choice": [text]}, "max_tokens": 99}
    (reply,) = said(ask(served, **fields, claims=True, stream=stream))
    assert (reply["content"].strip(), reply["finish_reason"]) == ("It is 7.", "tool_calls")
    assert [(c["text"], c["start"]) for c in reply["claims"]] == [("7", 6), ("Paris", None)]


def test_a_steered_reading_says_so(server):
    plain, late, early = (
        ask(server, max_tokens=3, claims=True, steering=steering)
        for steering in ([], [{"direction": "known", "at": "generated"}], [{"direction": "known"}])
    )
    assert ["steered" in each["knowledge"] for each in (plain, late, early)] == [False, False, True]
    assert ["steered" in said(each)[0] for each in (plain, late, early)] == [False, True, True]


def test_scores_in_another_thinking_mode_come_with_a_warning(server):
    other = {"chat_template_kwargs": {"enable_thinking": False}}
    same = {"chat_template_kwargs": {"enable_thinking": True}}
    assert "warnings" not in ask(server, max_tokens=1, scores=True, **same)["knowledge"]
    (warning,) = ask(server, max_tokens=1, scores=True, **other)["knowledge"]["warnings"]
    assert "thinking mode" in warning
    assert ask(server, "/v1/knowledge", messages=QUESTION, **other)["warnings"] == [warning]
    assert not server.log or server.log.read_text().count(warning) == 1


@pytest.mark.parametrize("seed", range(20))
def test_claims_do_not_depend_on_how_the_text_arrives(seed):
    rng = random.Random(seed)
    parts = ["<think>", "</think>", " Jean", " de", " la", "Fontaine", " 3", ".5", " May", " 1975"]
    parts += [" million", ".", ",", "\n", " is", " the", " Dr", " A", " `a_b`", "<", " ", "\u00e9"]
    text = "".join(rng.choices(parts, k=60))
    cuts = sorted(rng.sample(range(1, len(text)), 50))
    fitted = tiny.profile(tiny.model("llama").config).manifest
    read = Probed(*(rng.gauss(0, 1) for _ in Probed._fields))
    pieces = (text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
    steps = [Step(0, piece, rng.random(), read, read, {}) for piece in pieces]
    whole, growing = (
        Answer(Judge(fitted, Evidence.of_text("Who?"), read), None, Thinking(MARKS))
        for _ in range(2)
    )
    whole.extend(steps)
    whole.finish()
    found = []
    for step in steps:
        growing.extend([step])
        growing.judge_all()
        found += growing.take(len(growing.text))[1]
    growing.finish()
    for each in (whole, growing):
        each.judge_all()
    assert found + growing.take()[1] == whole.take()[1]
    assert growing.sentences == whole.sentences
    assert all(text[claim["start"] : claim["end"]] == claim["text"] for claim in found)
    assert "".join(whole.text[token.start : token.end] for token in whole.tokens) == whole.text
    thinks = text.lstrip().startswith("<think>") and "</think>" in text
    assert whole.text == (text.partition("</think>")[2] if thinks else text).lstrip()
