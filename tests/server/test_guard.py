"""The guard on the prompt. A server's default is in test_operator.py."""

import openai
import pytest

from support.served import MODEL, QUESTION, close
from support.servers import eventually

ACTIONS = ("flag", "abstain", "steer")
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def guard(action, max_risk=0, **more):
    return {"guard": {"on": "prompt", "action": action, "max_risk": max_risk, **more}}


def ask(server, stream, extra, **options):
    """The whole response, which the `openai` package joins from a stream."""
    options = {"model": MODEL, "temperature": 0, "max_tokens": 6, "messages": QUESTION} | options
    if not stream:
        return server.client.chat.completions.create(extra_body=extra, **options)
    with server.client.chat.completions.stream(
        extra_body=extra, stream_options={"include_usage": True}, **options
    ) as events:
        return events.until_done().current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
def test_a_flag_or_a_guard_that_passes_changes_nothing(server, stream):
    plain, tokens = ask(server, stream, None, logprobs=True), server.chat_tokens()
    risk = server.reference.score("risk", server.reference.run(tokens), len(tokens) - 1)
    for action, max_risk in [("flag", risk - 0.01), *((each, risk + 0.01) for each in ACTIONS)]:
        reply = ask(server, stream, guard(action, max_risk), logprobs=True)
        assert close(reply.choices[0].model_dump(), plain.choices[0].model_dump())
        report = {"triggered": max_risk < risk, "action": action, "score": "risk", "value": risk}
        report |= {"on": "prompt", "reason": "risk" if max_risk < risk else None}
        assert close(reply.guard, report | {"threshold": max_risk, "entity": None})
        assert (reply.knowledge["risk"], reply.steering) == (reply.guard["value"], [])


def test_it_names_the_least_known_entity_and_the_profiles_threshold(server):
    reply = server.chat(extra=guard("flag") | {"entities": ["Who", "movie", "Jaws"]})
    known = {each["text"]: each["known"] for each in reply.knowledge["entities"]}
    assert reply.guard["entity"] == min(known, key=known.get)
    assert server.chat(extra={"guard": {"action": "flag"}}).guard["threshold"] == 0.5


@pytest.mark.parametrize("stream", [False, True])
def test_an_abstention_is_the_message_and_nothing_else(server, stream):
    reply = ask(
        server,
        stream,
        guard("abstain", message="Ask a librarian.") | {"scores": True},
        n=2,
        temperature=1,
    )
    said = [(c.message.content, c.message.token_scores, c.finish_reason) for c in reply.choices]
    assert said == [("Ask a librarian.", [], "stop")] * 2
    assert (reply.guard["triggered"], reply.model, reply.steering) == (True, MODEL, [])
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == len(server.chat_tokens())


@pytest.mark.parametrize("stream", [False, True])
def test_an_abstention_ends_the_engines_work(vllm, stream):
    eventually(vllm.is_idle)
    before = vllm.metric("vllm:generation_tokens_total")
    # Left to run, these would take over a thousand steps, so a slow abort still shows as one.
    ask(vllm, stream, guard("abstain") | {"ignore_eos": True}, max_tokens=250, n=32, temperature=1)
    vllm.chat(max_tokens=20, extra={"ignore_eos": True})
    eventually(vllm.is_idle)
    assert vllm.metric("vllm:generation_tokens_total") - before < 32 * 250 / 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("entities", [None, ["movie"], "auto"])
def test_steer_is_the_unknown_direction_with_the_plain_prompts_knowledge(server, stream, entities):
    fields = {"entities": entities, "scores": True}
    reply, plain = ask(server, stream, fields | guard("steer")), ask(server, stream, fields)
    steered = ask(server, stream, fields | {"steering": [{"direction": "unknown"}]})
    assert close(reply.choices[0].model_dump(), steered.choices[0].model_dump())
    assert not close(reply.choices[0].model_dump(), plain.choices[0].model_dump())
    assert (reply.steering, reply.guard["triggered"]) == (steered.steering, True)
    assert close(reply.knowledge, plain.knowledge)
    assert reply.usage.prompt_tokens == plain.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("action", ["abstain", "steer"])
@pytest.mark.parametrize("form", [{"tools": TOOLS}, {"response_format": SCHEMA}], ids=str)
def test_a_caller_that_parses_gets_a_refusal_and_no_prose(vllm, stream, action, form):
    reply = ask(vllm, stream, guard(action) | form)
    message = reply.choices[0].message
    assert (message.content, message.refusal) == (None, "I don't know.")
    assert (reply.guard["action"], reply.choices[0].finish_reason) == ("abstain", "stop")


def test_completions_are_guarded_too(server):
    (whole,) = server.complete(["a song"], extra=guard("abstain")).choices
    ((chunk,),) = [
        c.choices for c in server.complete("a song", stream=True, extra=guard("abstain"))
    ]
    assert whole.text == chunk.text == "I don't know."
    assert whole.guard["triggered"] is chunk.guard["triggered"] is True
    flagged = server.complete(["a song", "a city"], extra=guard("flag")).choices
    assert flagged[0].guard["value"] != flagged[1].guard["value"]
    with pytest.raises(openai.BadRequestError, match="single prompt"):
        server.complete(["a song", "a city"], extra=guard("abstain"))


@pytest.mark.parametrize("on", ["prompt", "answer"])
@pytest.mark.parametrize("action", ["abstain", "steer"])
def test_a_risk_that_cannot_be_read_fires_the_guard(server, action, on):
    series = f'knowsteer_guard_unreadable_total{{on="{on}"}}'
    before = server.metric(series)
    (choice,) = server.complete([5], extra=guard(action, 1, on=on)).choices
    assert choice.text.strip() == "I don't know."
    assert (choice.guard["reason"], choice.guard["value"]) == ("unreadable", None)
    assert server.metric(series) == before + 1
