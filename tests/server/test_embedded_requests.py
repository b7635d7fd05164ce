"""What agents and frameworks send to the embedded engine: penalties, JSON formats and tools."""

import json
import shutil
import socket
from collections import Counter, defaultdict
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from knowsteer.models.sampling import Sampler
from knowsteer_server.engines.transformers.protocol import Chat
from knowsteer_server.engines.transformers.templating import Templating
from knowsteer_server.engines.transformers.tools import CallFormat, FreeCalls
from support import servers, tiny
from support.served import MODEL, QUESTION, Served, close, prompt_of, push
from support.setups import Setup

CHAT = "/v1/chat/completions"


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Leeds"]


class Trip(pydantic.BaseModel):
    to: Place
    back: bool


TRIP = Trip.model_json_schema() | {"additionalProperties": False}
TRIP["$defs"]["Place"]["additionalProperties"] = False
TOOLS = [
    {"type": "function", "function": {"name": "go", "parameters": TRIP}},
    {"type": "function", "function": {"name": 'wait "here"'}},
]
ENDLESS = {"type": "array", "minItems": 10**9}
ARGUMENTS = {"to": {"city": "Paris"}, "back": True}
CALL = f"<tool_call>\n{json.dumps({'name': 'go', 'arguments': ARGUMENTS})}\n</tool_call>"
CALLED = {"name": "go", "arguments": json.dumps(ARGUMENTS)}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": CALLED}]},
    {"role": "tool", "tool_call_id": "1", "content": "It was Spielberg."},
]


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


@pytest.mark.parametrize(
    "settings",
    [
        {"frequency_penalty": -0.4},
        {"presence_penalty": -2.0},
        {"repetition_penalty": 0.5},
        {"logit_bias": {7: 100, 8: 99.9}, "repetition_penalty": 1.02, "frequency_penalty": 1.5},
    ],
    ids=str,
)
def test_penalties_and_a_bias_choose_tokens_and_leave_logprobs_raw(server, settings):
    prompt, count = prompt_of(12, 3), 16
    tokens, expected = list(prompt), []
    for _ in range(count):
        with torch.no_grad():
            raw = server.reference.model(torch.tensor([tokens])).logits[0, -1]
        logits, factor = raw.tolist(), settings.get("repetition_penalty", 1)
        for token, bias in settings.get("logit_bias", {}).items():
            logits[token] += bias
        for token in set(tokens):
            logits[token] *= 1 / factor if logits[token] > 0 else factor
        for token, times in Counter(tokens[len(prompt) :]).items():
            logits[token] -= times * settings.get("frequency_penalty", 0)
            logits[token] -= settings.get("presence_penalty", 0)
        tokens.append(logits.index(max(logits)))
        expected.append(float(raw.log_softmax(0)[tokens[-1]]))
    assert tokens[len(prompt) :] != server.reference.greedy(prompt, [], count)
    (choice,) = server.run(prompt, count=count, **settings)["choices"]
    assert close(choice["logprobs"]["token_logprobs"], expected)
    server.check_scores(choice["token_scores"], server.reference.run(tokens[:-1]), len(prompt))


def test_min_p_of_one_is_greedy(embedded):
    assert embedded.chat(temperature=2, extra={"min_p": 1}).choices == embedded.chat().choices


def test_each_choice_follows_the_schema_while_it_is_steered_and_scored(embedded):
    extra = {"steering": push(0), "scores": True, "ignore_eos": True}
    options = {"model": MODEL, "messages": QUESTION, "n": 6, "seed": 0, "extra_body": extra}
    choices = embedded.client.chat.completions.parse(response_format=Trip, **options).choices
    assert len({choice.message.parsed.model_dump_json() for choice in choices}) > 1
    for choice in choices:
        assert choice.finish_reason == "stop"
        assert "".join(e["token"] for e in choice.message.token_scores) == choice.message.content


def test_json_with_no_schema_is_an_object(embedded):
    closers = {embedded.tokenizer.encode(mark)[0]: 5 for mark in '"}]'}
    options = {"response_format": {"type": "json_object"}, "logit_bias": closers, "seed": 0}
    choices = embedded.chat(temperature=1, n=8, max_tokens=200, **options).choices
    whole = [json.loads(c.message.content) for c in choices if c.finish_reason == "stop"]
    assert {type(each) for each in whole} == {dict}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": with_schema({"type": "colour"})}, "response_format", "colour"),
        ({"response_format": with_schema({"enum": []})}, "response_format", "schema"),
        ({"response_format": with_schema(ENDLESS)}, "response_format", "too much"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs json_schema"),
        ({"response_format": with_schema({}), "tools": TOOLS}, "response_format", "any tool"),
        ({"logit_bias": {tiny.VOCABULARY: 1}}, "logit_bias", "token ids run"),
        ({"tools": TOOLS}, "tools", "--engine vllm"),
        ({"tools": TOOLS, "continue_final_message": True}, "continue_final_message", "tool call"),
        ({"tool_choice": "required"}, "tool_choice", "without tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "a"}}}, "tool_choice", "not in"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_done_is_named(embedded, fields, param, words):
    error = embedded.post(CHAT, messages=QUESTION, **fields).json()["error"]
    assert error["param"] == param
    assert words in error["message"]


def test_a_schema_makes_the_server_fetch_nothing(embedded):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        schema = {"$ref": f"http://127.0.0.1:{bait.getsockname()[1]}/a.json"}
        response = embedded.post(CHAT, messages=QUESTION, response_format=with_schema(schema))
        assert response.status_code == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


LONG = "a" * 4_000_000


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("tools", [{"function": {"name": LONG}}]),
        ("tools", [{"function": {"name": "f", "parameters": {LONG: 1}}}]),
        ("chat_template_kwargs", {"notes": [{"text": LONG}]}),
        ("documents", [{"text": LONG}]),
        ("messages", [{"role": "user", "content": "a", "name": LONG}]),
        ("messages", [{"role": "assistant", "tool_calls": [{"function": {"name": LONG}}]}]),
    ],
    ids=range(6),
)
def test_all_that_reaches_the_template_counts_towards_its_length(embedded, param, value):
    body = {"messages": QUESTION, "tool_choice": "none", param: value}
    error = embedded.post(CHAT, **body).json()["error"]
    assert (error["param"], error["code"]) == (param, "context_length_exceeded")
    assert "is longer than" in error["message"]


def test_a_long_text_is_tokenized_only_until_it_cannot_fit(monkeypatch):
    tokenizer, seen = tiny.tokenizer(), []
    templating, encode = Templating(tokenizer, 100_000, {}), tokenizer.encode
    fitting = " something" * 20_000
    assert templating.tokens("prompt", fitting) == encode(fitting)
    monkeypatch.setattr(type(tokenizer), "encode", lambda _, t: seen.append(len(t)) or encode(t))
    with pytest.raises(Exception, match="longer than the context"):
        templating.tokens("prompt", "~" * 900_000)
    assert sum(seen) < 200_000


def test_a_tool_history_is_the_templates_own_prompt(embedded):
    extra = {"prompt_scores": True, "entities": ["Spielberg"], "steering": [{"direction": "known"}]}
    knowledge = embedded.chat(HISTORY, extra=extra).knowledge
    expected = embedded.rendered([each | {"content": each["content"] or ""} for each in HISTORY])
    assert "".join(entry["token"] for entry in knowledge["prompt_scores"]) == expected
    assert knowledge["entities"][0]["known"] is not None


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (
            "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.back }}{% endfor %}",
            "|True|It was Spielberg.|",
        ),
        ("{% if m.role != 'tool' %}{{ m.content }}{% endif %}", "true}}|It was Spielberg.|"),
        ("{{ raise_exception('no') if m.role == 'tool' else m.content }}", "|It was Spielberg.|"),
    ],
    ids=["shows", "drops", "refuses"],
)
def test_a_tool_result_reaches_the_model_whatever_the_template(turn, expected):
    tokenizer = tiny.tokenizer("unserved")
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{{ '|' }}{% endfor %}"
    tokens = Templating(tokenizer, 320, {}).chat_tokens(Chat.parse({"messages": HISTORY}), [])
    assert tokenizer.decode(tokens).endswith(expected)


def test_a_template_with_no_place_for_tools_refuses_them(serve):
    with pytest.raises(openai.BadRequestError, match="no place"):
        serve(Setup("transformers", "gemma2", "float32")).chat(tools=TOOLS)


def answer(served, stream, **options):
    """The first choice, as the `openai` package puts it together."""
    options = {"model": MODEL, "messages": QUESTION, "tools": TOOLS, "max_tokens": 240} | options
    if not stream:
        return served.client.chat.completions.create(**options).choices[0]
    with served.client.chat.completions.stream(**options) as chunks:
        return chunks.until_done().current_completion_snapshot.choices[0]


streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
ABSTAIN = {"on": "answer", "action": "abstain", "max_risk": 0, "message": "No."}


@streamed
@pytest.mark.parametrize("named", [False, True])
def test_a_forced_call_follows_its_tools_schema_and_is_sent(embedded, stream, named):
    choice = TOOLS[0] if named else "required"
    options = {"tool_choice": choice, "parallel_tool_calls": False}
    names = set()
    for seed in range(4):
        said = answer(embedded, stream, seed=seed, extra_body={"guard": ABSTAIN}, **options)
        assert said.finish_reason == ("stop" if named else "tool_calls")
        assert not said.message.content
        assert not said.message.refusal
        ((name, arguments),) = [
            (c.function.name, c.function.arguments) for c in said.message.tool_calls
        ]
        jsonschema.validate(json.loads(arguments), TRIP if name == "go" else {"const": {}})
        names.add(name)
    assert len(names) == (1 if named else 2)


@pytest.fixture(scope="module")
def caller(folder_of, tmp_path_factory):
    """Its template says how to call a tool."""
    folder = shutil.copytree(folder_of("llama"), tmp_path_factory.mktemp("caller") / "model")
    template = folder / "chat_template.jinja"
    template.write_text('{% if tools %}<tool_call>"arguments"{% endif %}' + template.read_text())
    flags = [f"--served-model-name={MODEL}"]
    with servers.in_thread(folder, profile=folder / "profile", flags=flags) as url:
        yield Served(url, "transformers", "llama", [])


@pytest.fixture
def writes(monkeypatch):
    """Each sequence then writes the given text, and stops."""

    def script(text):
        tokens = tiny.tokenizer().encode(text + tiny.EOS)
        places = defaultdict(lambda: iter(tokens))
        monkeypatch.setattr(Sampler, "__call__", lambda own, _: next(places[own.generator]))

    return script


@streamed
def test_calls_are_taken_out_of_the_answer(caller, writes, stream):
    writes(text := f"The movie was from Paris.\n{CALL}\n{CALL}")
    said = answer(caller, stream, extra_body={"claims": True, "scores": True})
    message = said.message
    assert (message.content, said.finish_reason) == ("The movie was from Paris.", "tool_calls")
    assert [call.function.arguments for call in message.tool_calls] == [CALLED["arguments"]] * 2
    assert len({call.id for call in message.tool_calls}) == 2
    assert [claim["start"] for claim in message.claims] == [19]  # The tool itself offers Paris.
    assert "".join(entry["token"] for entry in message.token_scores) == text
    assert len(answer(caller, stream, parallel_tool_calls=False).message.tool_calls) == 1
    assert answer(caller, stream, tool_choice="none").message.content == text


@streamed
def test_the_guard_lets_a_call_through(caller, writes, stream):
    writes(CALL)
    said = answer(caller, stream, extra_body={"guard": ABSTAIN})
    assert (said.message.tool_calls[0].function.name, said.message.refusal) == ("go", None)


@streamed
@pytest.mark.parametrize("score", [None, "known"])
@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>It was made in Paris in 1975.</tool_call>",
        "<tool_call>It was made in Paris in 1975.",
        '<tool_call>{"name": 1975, "arguments": "Paris"}</tool_call>',
        f"It was made in Paris. {CALL}",
    ],
)
def test_the_guard_judges_what_only_looks_like_a_call(caller, writes, stream, score, text):
    writes(text)
    assert "Paris" in answer(caller, stream).message.content
    guard = ABSTAIN | ({"score": score} if score else {})
    message = answer(caller, stream, extra_body={"guard": guard}).message
    assert (message.content or "", message.tool_calls, message.refusal) == ("", None, "No.")


PIECES = ["a", " ", "\n", "<", "<tool_call>", "</tool_call>", '{"name": "f"}', "{", CALL]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.data())
def test_a_text_parses_alike_however_it_is_cut(text, data):
    form = CallFormat.of(tiny.model("qwen2"), None, "")
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20)))
    whole, cut = (FreeCalls(form, TOOLS, several=True) for _ in range(2))
    parts = [cut.content(text[a:b], []) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    content = whole.content(text, [], finished=True)
    assert "".join(filter(None, [*parts, cut.content("", [], finished=True)])) == content
    assert cut.calls == whole.calls
    assert whole.calls or content == text


def test_a_format_that_transformers_knows_casts_arguments_by_their_schema():
    parser = FreeCalls(CallFormat.of(tiny.model("qwen3_5_text"), None, ""), TOOLS, several=True)
    call = "<function=go>\n<parameter=back>\ntrue\n</parameter>\n</function>"
    assert parser.content(f"Yes.\n<tool_call>\n{call}\n</tool_call>", [], finished=True) == "Yes."
    assert parser.calls == [("go", '{"back": true}')]
