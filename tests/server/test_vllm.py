"""What only the vLLM engine has: its own API beside our fields, its flags and its parallelism."""

import asyncio
import json
import os
import re
import subprocess
import sys
from copy import copy
from itertools import product

import pytest

from benchmarks.processes import STOCK, started
from knowsteer.artifacts.profile import Manifest, Profile
from knowsteer.steering.bank import BankSize
from knowsteer_common.errors import RequestError
from knowsteer_server.engines.vllm.admission import Admission
from support import servers, tiny
from support.neighbours import side_by_side
from support.reference import Reference
from support.served import FLOAT16, MODEL, QUESTION, Served, close, prompt_of, push
from support.setups import FLAGS, MEMORY, NGRAM, launcher, on, served_by

FIELDS = {"steering": [{"direction": "unknown"}], "scores": True}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["yes", "no"]}},
    "required": ["a"],
    "additionalProperties": False,
}


def test_plans_queue_in_order_when_the_bank_is_full():
    admission, events = Admission(BankSize(4, 4)), []

    async def request(name, size):
        async with admission.holding(BankSize(size, 1)):
            events.append(f"+{name}")
            await asyncio.sleep(0)
            events.append(f"-{name}")

    async def all_of_them():
        await asyncio.gather(request("a", 3), request("b", 4), request("c", 1))

    asyncio.run(all_of_them())
    assert events == ["+a", "-a", "+b", "-b", "+c", "-c"]


def test_a_plan_that_could_never_fit_is_refused_and_does_not_wait():
    async def request():
        async with Admission(BankSize(4, 4)).holding(BankSize(5, 1)):
            pytest.fail("It was admitted.")

    with pytest.raises(RequestError, match="--api-server-count"):
        asyncio.run(request())


def test_each_model_runner_is_really_used(vllm, request):
    engine, log = request.node.callspec.params["vllm"].engine, vllm.log.read_text()
    assert ("Using V2 Model Runner" in log) == (engine != "vllm")
    assert ("Graph capturing finished" in log) == (engine == "gpu")


@served_by("llama")
def test_structured_output_is_steered_and_scored(served):
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    reply = served.chat(response_format=shape, max_tokens=60, extra=FIELDS)
    message = reply.choices[0].message
    assert json.loads(message.content)["a"] in ("yes", "no")
    assert "".join(entry["token"] for entry in message.token_scores) == message.content
    assert reply.steering[0]["direction"] == "unknown"
    plain = served.chat(response_format=shape, max_tokens=60).choices[0].message
    assert json.loads(plain.content)["a"] in ("yes", "no")


@served_by("llama")
def test_scores_outlive_the_tool_parser(served):
    options = {
        "tools": [{"type": "function", "function": {"name": "decide", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "decide"}},
        "max_tokens": 60,
        "extra": FIELDS,
    }
    message = served.chat(**options).choices[0].message
    assert message.tool_calls[0].function.arguments in "".join(
        e["token"] for e in message.token_scores
    )
    deltas = [chunk.choices[0].delta for chunk in served.chat(stream=True, **options)]
    assert close([entry for delta in deltas for entry in delta.token_scores], message.token_scores)
    plain, scored = (served.chat(**options | {"extra": e}) for e in (None, {"scores": True}))
    calls = (reply.choices[0].message.tool_calls[0].function for reply in (plain, scored))
    assert next(calls) == next(calls)


@served_by("qwen3")
def test_scores_cover_reasoning_and_answer_alike(served):
    end = served.tokenizer.convert_tokens_to_ids("</think>")
    letters = served.tokenizer.convert_tokens_to_ids(list("abcdefgh"))
    # The model can only think in letters. Steering makes it end that after three of them.
    head = served.reference.model.lm_head.weight[end] / served.reference.model.model.norm.weight
    at = len(served.chat_tokens()) + 2
    stop = {
        "vector": head.tolist(),
        "alpha": 1e3,
        "layers": [2],
        "at": {"start": at, "end": at + 1},
    }
    limited = {"allowed_token_ids": [*letters, end], "logit_bias": {end: -4}}
    options = {"max_tokens": 8, "extra": limited | {"steering": [stop], "scores": True}}

    message = served.chat(**options).choices[0].message
    tokens = [entry["token"] for entry in message.token_scores]
    assert tokens == [*message.reasoning, "</think>", *message.content]
    assert (len(message.reasoning), len(message.content)) == (3, 4)
    assert [e["offset"] for e in message.token_scores] == [0, 1, 2, 3, 11, 12, 13, 14]
    ids = served.chat_tokens() + served.tokenizer.convert_tokens_to_ids(tokens)
    step = stop | {"op": "add", "start": at, "end": at + 1}
    served.check_scores(message.token_scores, served.reference.run(ids[:-1], [step]), at - 2)

    deltas = [chunk.choices[0].delta for chunk in served.chat(stream=True, **options)]
    assert close([entry for delta in deltas for entry in delta.token_scores], message.token_scores)
    assert "".join(getattr(d, "reasoning", None) or "" for d in deltas) == message.reasoning
    assert "".join(delta.content or "" for delta in deltas) == message.content
    assert (
        served.chat(max_tokens=3, extra=limited).choices[0].message.reasoning == message.reasoning
    )


@served_by("qwen3", "lora")
def test_a_lora_adapter_is_steered_and_scored_beside_the_base_model(served, tmp_path):
    base, prompt = served, prompt_of(70, 0)
    adapted = copy(base)
    adapted.reference = Reference(tiny.save_adapter("qwen3", tmp_path), base.reference.profile)
    plans = [[], push(0, alpha=12), [{"direction": "unknown", "op": "orthogonalize"}]]
    cases = list(product([(base, MODEL), (adapted, "adapter")], plans))

    def run(case):
        (server, name), plan = case
        return server.run(prompt, plan, model=name, return_token_ids=True)

    choices = side_by_side(base, run, cases)
    for ((server, _), _), choice in zip(cases, choices, strict=True):
        server.check_roughly(prompt, choice, FLOAT16)
    with pytest.raises(AssertionError):
        base.check_roughly(prompt, choices[3], FLOAT16)
    plain = base.complete(prompt, model="adapter", max_tokens=1, logprobs=1).choices[0].logprobs
    expected = choices[3]["logprobs"]["token_logprobs"][0]
    assert plain.token_logprobs[0] == pytest.approx(expected, abs=FLOAT16)
    assert base.post("/v1/completions", prompt=prompt, scores=["entropy"]).status_code == 400


@served_by("mistral", engines=["vllm"])
def test_both_data_parallel_engines_steer_and_score(served):
    for rank in (0, 1):
        prompt, headers = prompt_of(20, rank), {"X-data-parallel-rank": str(rank)}
        pinned = copy(served)
        pinned.client = served.client.with_options(default_headers=headers)
        served.check(prompt, pinned.run(prompt, push(rank))["choices"][0])
    counts = re.findall(r'generation_tokens_total{engine="(\d)".*} [1-9]', served.metrics())
    assert sorted(counts) == ["0", "1"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3}),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 3}),
        ("/v1/chat/completions/batch", {"messages": [QUESTION], "max_tokens": 3}),
        ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 3, "use_beam_search": True}),
    ],
)
@served_by("llama")
def test_other_routes_work_without_the_fields(served, path, body):
    response = served.post(path, **body)
    assert response.status_code == 200, response.text
    assert response.json()["usage"]
    assert "steering" not in response.json()


@served_by("gpt2")
def test_edited_weights_cannot_be_loaded_again_without_the_edit(served):
    for path in ("/collective_rpc", "/start_weight_update", "/sleep?level=2"):
        response = served.post(path, method="reload_weights")
        assert (response.status_code, "--orthogonalize" in response.text) == (400, True), path
    served.check([5, 6], served.run([5, 6])["choices"][0])


@served_by("gpt2")
def test_beam_search_on_edited_weights_has_a_receipt(served):
    reply = served.chat(n=2, max_tokens=3, extra={"use_beam_search": True})
    assert (len(reply.choices), reply.steering) == (2, served.edits)


# With its old runner, vLLM on a CPU never loads a compiled graph, so none could be stale there.
@pytest.mark.parametrize("setup", [on(engine, variant="cache") for engine in ("vllm_new", "gpu")])
def test_stock_vllm_and_each_of_our_setups_share_a_compile_cache(setup, folder_of, tmp_path):
    folder, prompt = folder_of("llama"), prompt_of(20, 0)
    module, environment = launcher(setup.engine)
    environment |= {"VLLM_CACHE_ROOT": str(tmp_path)}
    log, flags = tmp_path / "server.log", [*FLAGS, "--dtype=float32", "--block-size=32"]

    def stock():
        arguments = [f"--model={folder}", "--host=127.0.0.1", *flags, *MEMORY]
        entry = STOCK if setup.engine == "gpu" else "support.stock_gpu_runner_on_cpu"
        with started(entry, arguments, log, environment) as process:
            server = Served(process.ready(), "vllm", "llama", [])
            choice = server.complete(prompt, logprobs=0, extra={"ignore_eos": True}).choices[0]
        tokens = prompt + server.reference.greedy(prompt, [], 1)
        expected = float(server.reference.run(prompt).logprobs[-1, tokens[-1]])
        assert close(choice.logprobs.token_logprobs[0], expected)

    def ours(profile):
        profile.save(tmp_path / "profile")
        arguments = [folder, "--engine=vllm", f"--profile={tmp_path / 'profile'}"]
        with servers.as_command([*arguments, *flags, *MEMORY], log, environment, module) as url:
            server = Served(url, "vllm", "llama", [])
            server.reference = Reference(server.reference.model, profile)
            plan = [*push(1), {"random": 2, "op": "orthogonalize"}]
            server.check(prompt, server.run(prompt, plan)["choices"][0])
        return log.read_text()

    first = tiny.profile(tiny.model("llama").config)
    moved = first.manifest.model_dump_json().replace('"layer":2', '"layer":0')
    stock()
    assert "Directly load AOT" not in ours(first)
    # Where the probes lie is no part of the graph, so a GPU loads the one just compiled.
    again = ours(Profile(Manifest.model_validate_json(moved), first.tensors))
    assert setup.engine != "gpu" or "Directly load AOT" in again


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (
            ["--pipeline-parallel-size=2", f"--speculative-config={json.dumps(NGRAM)}"],
            "speculative decoding with pipeline parallelism",
        ),
        (
            ['--speculative-config={"method": "ngram_gpu", "num_speculative_tokens": 2}'],
            "speculative decoding",
        ),
        (["--enable-lora", "--orthogonalize=spare"], "--orthogonalize with LoRA"),
    ],
)
def test_a_setting_that_would_be_wrong_is_refused_at_start(folder_of, flags, name):
    folder = folder_of("llama")
    module, environment = launcher("vllm")
    command = [sys.executable, "-m", module, "serve", folder, "--port=0", *flags]
    command += ["--engine=vllm", f"--profile={folder / 'profile'}"]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=os.environ | environment
    )
    assert result.returncode == 1
    assert f"knowsteer: The vLLM engine does not support {name}" in result.stderr


@served_by("gemma2", engines=["vllm_new", "gpu"])
def test_one_familys_server_runs_the_gpus_kernel(served):
    assert "The taps are GpuTaps." in served.log.read_text()
