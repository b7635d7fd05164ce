"""POST /v1/responses on both engines, held to the chat that it stands for and to OpenAI's types."""

import asyncio
import json
from itertools import pairwise

import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from knowsteer_server.http.responses import DONE, chunk
from knowsteer_server.http.responses_api.output import Output
from knowsteer_server.http.responses_api.request import Responses
from support.answers import said, saying
from support.calls import terse
from support.served import MODEL, QUESTION, close
from support.setups import served_by

PATH, EVENT = "/v1/responses", TypeAdapter(ResponseStreamEvent)
ABSTAIN = {"action": "abstain", "max_risk": 0, "message": "No."}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"const": "Paris"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "name": "go", "parameters": SCHEMA, "strict": True}
FORCED = {"tools": [TOOL], "tool_choice": {"type": "function", "name": "go"}}
streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def events_in(text):
    """Each must be one of OpenAI's, in order."""
    frames = [frame.split("\n") for frame in text.split("\n\n") if frame.startswith("event")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [EVENT.validate_python(e).sequence_number for e in events] == [*range(len(events))]
    assert events[0]["type"] == "response.created"
    return events


def respond(served, **fields):
    """The response, after a check that a stream's events add up to it."""
    fields["max_output_tokens"] = fields.pop("max_tokens", 120)
    reply = served.post(PATH, **{"input": QUESTION[0]["content"]} | fields)
    assert reply.status_code == 200, reply.text
    if not fields.get("stream"):
        return Response.model_validate(reply.json())
    *events, last = events_in(reply.text)
    assert last["type"] == "response.completed"
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == last["response"]["output"]
    response = Response.model_validate(last["response"])
    deltas = (e["delta"] for e in events if e["type"] == "response.output_text.delta")
    assert "".join(deltas) == response.output_text
    return response


@streamed
@pytest.mark.parametrize("guard", [None, {"action": "flag"}, ABSTAIN], ids=str)
def test_it_says_what_the_chat_says_with_all_of_our_fields(talker, stream, guard):
    ours = {"claims": True, "scores": True, "entities": ["Jaws"], "guard": guard}
    ours["documents"] = [{"title": "Jaws", "text": "France is the city."}]
    ours["steering"] = [{"direction": "known"}]
    chat = talker.chat(**ours)
    (message,) = said(chat)
    response = respond(talker.served, stream=stream, **talker.fields, **ours)
    assert response.output_text == message["content"]
    assert response.usage.output_tokens == chat["usage"]["completion_tokens"]
    assert response.status == ("completed" if guard == ABSTAIN else "incomplete")
    for name in {"knowledge", "steering", "guard"} & chat.keys():
        assert close(getattr(response, name), chat[name])
    names = message.keys() - {"role", "content", "finish_reason"}
    assert names >= {"claims", "sentences", "token_scores"}
    for name in names:
        assert close(getattr(response, name), message[name])
        assert getattr(response.output[0], name) == getattr(response, name)


def test_the_stream_helper_gives_the_verdict_and_the_logprobs(talker):
    fields, extra = dict(talker.fields), {"guard": {"action": "flag", "max_risk": 0}}
    expected = talker.chat(logprobs=True, top_logprobs=2, **extra)["choices"][0]["logprobs"]
    options = {"max_output_tokens": fields.pop("max_tokens"), "extra_body": fields | extra}
    options |= {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    with talker.served.client.responses.stream(model=MODEL, input=QUESTION, **options) as stream:
        response = stream.get_final_response()
    assert response.guard["triggered"]
    assert response.incomplete_details.reason == "max_output_tokens"
    assert close(response.model_dump()["output"][0]["content"][0]["logprobs"], expected["content"])


@streamed
def test_a_call_and_its_result_make_the_round_trip(server, stream):
    (call,) = respond(
        server, stream=stream, guard={"action": "flag"}, claims=True, **FORCED, **terse(server)
    ).output
    assert (call.name, json.loads(call.arguments)) == ("go", {"city": "Paris"})
    assert call.guard["action"] == "flag"
    assert [(claim["text"], claim["tool_call"]) for claim in call.claims] == [("Paris", 0)]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It rains."}
    history = [*QUESTION, call.model_dump(), result]
    options = {"instructions": "Be brief.", "max_tokens": 1, "prompt_scores": True}
    knowledge = respond(server, input=history, **options).knowledge
    prompt = "".join(entry["token"] for entry in knowledge["prompt_scores"])
    assert prompt.index("Be brief.") < prompt.index("Jaws") < prompt.index("It rains.")


def test_a_schema_is_followed(server):
    class Place(BaseModel):
        sunny: bool

    response = server.client.responses.parse(model=MODEL, input="Hi", text_format=Place)
    assert isinstance(response.output_parsed, Place)


@streamed
def test_an_abstention_from_a_call_is_a_refusal(server, stream):
    response = respond(server, stream=stream, guard=ABSTAIN | {"on": "prompt"}, **FORCED)
    (item,) = response.output
    assert [part.refusal for part in item.content] == ["No."]
    assert item.guard == response.guard
    assert response.guard["triggered"]


@served_by("qwen3", engines=["vllm"])
@streamed
def test_reasoning_is_an_item_of_its_own(served, stream):
    response = respond(served, stream=stream, **saying(served, "<think> the city</think> is"))
    assert [(item.type, item.content[0].text.strip()) for item in response.output] == [
        ("reasoning", "the city"),
        ("message", "is"),
    ]


def test_an_unfinished_message_is_continued(server):
    begun = {"role": "assistant", "content": "It was", "status": "in_progress"}
    knowledge = respond(server, input=[*QUESTION, begun], prompt_scores=True).knowledge
    assert "".join(e["token"] for e in knowledge["prompt_scores"]) == server.rendered() + "It was"


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
REFUSED = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "no state"),
    ({"conversation": "conv_1"}, "conversation", "no state"),
    ({"background": True}, "background", "no state"),
    ({"prompt": {"id": "a"}}, "prompt", "instructions"),
    ({"n": 2}, "n", "one answer"),
    ({"input": None}, "input", "required"),
    ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "must be a message"),
    ({"input": [{"type": "reasoning", "status": "incomplete"}]}, "input", "continued"),
    ({"input": [IMAGE]}, "input[0].content[0].type", "input_text"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type", "function"),
    ({"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.type", "function"),
    ({"steering": [{"direction": "none"}]}, "steering[0].direction", "unknown"),
    ({"gaurd": {}}, "gaurd", "Did you mean guard"),
]


def test_what_cannot_be_translated_is_named(server):
    for fields, param, words in REFUSED:
        response = server.post(PATH, **{"input": "Hi"} | fields)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, param)
        assert words in error["message"]


@streamed
def test_a_long_input_has_its_own_name_and_openais_code(server, stream):
    error = server.post(PATH, input="word " * 400, stream=stream, claims=True).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["param"].startswith("input")


def test_one_turns_items_become_one_message():
    call = {"type": "function_call", "name": "go", "arguments": "{}"}
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "So"}], "claims": []},
        *(call | {"call_id": name} for name in "ab"),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    first, second = Responses.model_validate({"input": items}).as_chat()["messages"]
    assert (first["reasoning"], first["content"], second["content"]) == ("Hm", "So", "No.")
    assert [each["id"] for each in first["tool_calls"]] == ["a", "b"]


def translated(sent):
    async def chunks():
        for each in sent:
            yield each

    async def run():
        return b"".join([each async for each in Output({}).streamed(chunks())]).decode()

    return asyncio.run(run())


def part(delta, **choice):
    return chunk({"created": 0, "model": MODEL, "choices": [{"delta": delta, **choice}]})


@given(st.lists(st.text('a\n"é\u2028', max_size=6), min_size=4, max_size=4), st.data())
def test_a_chat_gives_the_same_items_however_it_is_cut(texts, data):
    def cut(text):
        cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=3)))
        return [text[a:b] for a, b in pairwise([0, *cuts, None])]

    def bare(response):
        return [item | {"id": None} for item in response["output"]]

    message = dict(zip(("reasoning", "content", "refusal"), texts, strict=False))
    call, new = {"index": 0, "id": "c", "function": {"name": "go"}}, {"new_field": [1]}
    sent = [part({name: each}) for name, text in message.items() for each in cut(text)]
    if texts[3]:
        sent.append(part({"tool_calls": [call]}))
        for each in cut(texts[3]):
            sent.append(part({"tool_calls": [{"index": 0, "function": {"arguments": each}}]}))
        message["tool_calls"] = [call | {"function": {"name": "go", "arguments": texts[3]}}]
    last = events_in(translated([*sent, ": keep-alive\n\n", part(new), DONE]))[-1]
    whole = Output({}).whole({"created": 0, "choices": [{"message": message | new}]})
    assert bare(last["response"]) == bare(whole)
    assert [item["new_field"] for item in whole["output"] if "new_field" in item] == [[1]]


def test_a_stream_that_fails_raises_and_is_never_completed():
    error = {"message": "The engine failed.", "type": "server_error", "param": None, "code": None}
    text = translated([part({"content": "It"}), chunk({"error": error}) + DONE])
    assert [event["type"] for event in events_in(text)[-2:]] == ["error", "response.failed"]
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=text))
    http = httpx2.Client(transport=transport)
    client = openai.OpenAI(base_url="http://mock/v1", api_key="none", http_client=http)
    with pytest.raises(openai.APIError, match="engine failed"):
        list(client.responses.create(model=MODEL, input="Hi", stream=True))
