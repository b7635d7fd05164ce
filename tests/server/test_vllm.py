"""What only the vLLM engine has: its own API beside our fields, its flags and its parallelism."""

import asyncio
import json
import subprocess
import sys

import pytest

from knowsteer.bank import Room
from knowsteer_server.engines.vllm.admission import Admission
from support.served import close

FIELDS = {"steering": [{"direction": "unknown"}], "scores": True}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["yes", "no"]}},
    "required": ["a"],
    "additionalProperties": False,
}


def test_plans_queue_in_order_when_the_bank_is_full():
    admission, events = Admission(Room(4, 4)), []

    async def request(name, size):
        async with admission.holding(Room(size, 1)):
            events.append(f"+{name}")
            await asyncio.sleep(0)
            events.append(f"-{name}")

    async def all_of_them():
        await asyncio.gather(request("a", 3), request("b", 4), request("c", 1))

    asyncio.run(all_of_them())
    assert events == ["+a", "-a", "+b", "-b", "+c", "-c"]


@pytest.mark.vllm
def test_each_model_runner_is_really_used(serve):
    assert "Using V2 Model Runner" in serve("vllm_new", "llama").log.read_text()
    assert "Using V2 Model Runner" not in serve("vllm", "llama").log.read_text()


@pytest.mark.vllm
def test_structured_output_is_steered_and_scored(serve):
    server = serve("vllm", "llama")
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    reply = server.chat(response_format=shape, max_tokens=60, extra=FIELDS)
    message = reply.choices[0].message
    assert json.loads(message.content)["a"] in ("yes", "no")
    assert "".join(entry["token"] for entry in message.token_scores) == message.content
    assert reply.steering[0]["direction"] == "unknown"


@pytest.mark.vllm
def test_scores_outlive_the_tool_parser(serve):
    server = serve("vllm", "llama")
    options = {
        "tools": [{"type": "function", "function": {"name": "decide", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "decide"}},
        "max_tokens": 60,
        "extra": FIELDS,
    }
    message = server.chat(**options).choices[0].message
    assert message.tool_calls[0].function.arguments in "".join(
        e["token"] for e in message.token_scores
    )
    deltas = [chunk.choices[0].delta for chunk in server.chat(stream=True, **options)]
    assert close([entry for delta in deltas for entry in delta.token_scores], message.token_scores)


@pytest.mark.vllm
def test_a_setting_that_would_be_wrong_is_refused_at_start(folder_of):
    command = [sys.executable, "-m", "knowsteer_server", "serve", folder_of("llama"), "--port=0"]
    command += ["--engine=vllm", "--pipeline-parallel-size=2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 1
    assert "knowsteer: The vLLM engine does not support pipeline parallelism." in result.stderr
