"""The OpenAI Agents SDK and pydantic-ai on /v1/responses, from the examples in docs/clients.md."""

import asyncio
import re
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from knowsteer_server.cli import DEFAULT_MODEL
from support.calls import terse
from support.served import MODEL

PAGE = (Path(__file__).parents[3] / "docs" / "clients.md").read_text("utf-8")
SECTION = PAGE.partition("## The Responses API")[2].partition("## The Python client")[0]
EXAMPLES = re.findall(r"```python\n(.*?)```", SECTION, re.DOTALL)
_, AGENTS, PYDANTIC_AI = EXAMPLES
ENDS = {"stop": [" city"], "seed": 3}  # The Agents SDK raises on an answer that is cut off.
FIRES = {"on": "prompt", "max_risk": 0, "action": "abstain"}


@pytest.fixture
def run(talker):
    """Runs an example with the talker's fields, and more in the place of its `guard`."""
    fields = dict(talker.fields)
    fields["max_output_tokens"] = fields.pop("max_tokens") * 4

    def run(code, guard, agent="", **names):
        code = code.replace("http://127.0.0.1:8000", talker.served.url)
        code = code.replace(DEFAULT_MODEL, MODEL).replace(
            "    model_settings=", f"{agent}\nmodel_settings="
        )
        extra = fields | {"guard": guard} | names.pop("extra", {})
        exec(code.replace('{"guard": {"action": "abstain"}}', repr(extra)), names)
        return names

    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    yield run
    loop.close()
    asyncio.set_event_loop(None)


@pytest.mark.parametrize("code", EXAMPLES, ids=["openai", "agents", "pydantic-ai"])
def test_each_learns_whether_the_answer_was_stopped(run, code):
    stopped = run(code, {"max_risk": 0, "action": "abstain", "message": "No."})
    assert (stopped["text"].strip(), stopped["stopped"]) == ("No.", True)
    passed = run(code, {"max_risk": 1, "action": "abstain"}, extra=ENDS)
    assert passed["text"].strip()
    assert passed["stopped"] is False


def flagged(talker):
    return {"guard": {"action": "flag"}, **terse(talker.served)}


def weather(city: Literal["Paris"]) -> str:
    """Look up the weather."""
    return f"It rains in {city}."


@pytest.mark.parametrize("code", [AGENTS, PYDANTIC_AI], ids=["agents", "pydantic-ai"])
def test_with_tools_an_abstention_is_the_exception_that_the_page_names(run, code):
    from agents import function_tool

    tool = function_tool(weather) if code == AGENTS else weather
    forced = {"tool_choice": "required"}
    stopped = run(code, FIRES, "tools=[tool],", tool=tool, extra=forced)
    assert (stopped["text"], stopped["stopped"], "result" in stopped) == (
        "I don't know.",
        True,
        False,
    )


def test_the_agents_sdk_calls_a_tool_in_a_stream(talker, run):
    from agents import ModelSettings, Runner, function_tool

    names = run(AGENTS, {"max_risk": 0, "action": "abstain"})
    settings = ModelSettings(tool_choice="weather", extra_body=flagged(talker))
    changes = {"tools": [function_tool(weather)], "tool_use_behavior": "stop_on_first_tool"}
    agent = names["agent"].clone(model_settings=settings, **changes)

    async def streamed():
        result = Runner.run_streamed(agent, "Hi", run_config=names["local"])
        return [event async for event in result.stream_events()] and result

    result = asyncio.get_event_loop().run_until_complete(streamed())
    assert result.final_output == "It rains in Paris."
    assert result.raw_responses[0].output[0].guard["action"] == "flag"
    # Its items go back as they are, with our fields on them.
    again = {"model": MODEL, "input": result.to_input_list(), "max_output_tokens": 1}
    assert talker.served.client.responses.create(**again).usage.output_tokens == 1


def test_pydantic_ai_keeps_the_verdict_of_a_streamed_call(talker, run):
    class Trip(BaseModel):
        city: Literal["Paris"]

    agent = run(PYDANTIC_AI, {"max_risk": 0, "action": "abstain"})["agent"]
    extra = flagged(talker) | {"parallel_tool_calls": False}

    async def streamed():
        options = {"output_type": Trip, "model_settings": {"extra_body": extra}}
        async with agent.run_stream("Hi", **options) as result:
            return await result.get_output(), result.response

    output, response = asyncio.get_event_loop().run_until_complete(streamed())
    assert (output.city, response.provider_details["guard"]["action"]) == ("Paris", "flag")
