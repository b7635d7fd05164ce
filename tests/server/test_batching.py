"""What an engine does to a request behind its back: batching, chunking, caching and preemption."""

import json
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from knowsteer.steering.bank import CAPACITY, BankSize
from knowsteer.steering.plan import Action
from knowsteer.steering.program import lower
from knowsteer.steering.taps import Taps
from knowsteer_server.engines.transformers.prefixes import BLOCK
from support import servers
from support.neighbours import side_by_side, steps_of
from support.served import MODEL, Served, close, prompt_of, push
from support.servers import eventually
from support.setups import served_by


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("length", [1, 15, 16, 17, 33])
@pytest.mark.parametrize("at", ["prompt", "generated", {"start": 14, "end": 18}], ids=str)
def test_chunked_prefill(server, length, at):
    prompt = prompt_of(length, length)
    choice = server.run(prompt, push(0, at=at), max(6, 20 - length), prompt_scores=True)["choices"][
        0
    ]
    assert len(choice["knowledge"]["prompt_scores"]) == length
    server.check(prompt, choice)


def test_requests_that_run_one_after_another_do_not_pass_for_neighbours(server):
    turn = threading.Lock()

    def request(seed):
        with turn:
            return server.run([5, 6], push(seed), count=4)

    with pytest.raises(pytest.fail.Exception, match="hardly shared"):
        side_by_side(server, request, range(2), sharing=0.01)


def test_a_mixed_batch_equals_the_solo_runs(server):
    def request(index):
        time.sleep(index * 0.004)
        prompt = prompt_of(5 + index, index)
        if index % 8 == 7:  # A client that hangs up.
            with server.complete(
                prompt, max_tokens=200, stream=True, extra={"steering": push(index)}
            ):
                return None
        kind = {0: push(index), 2: [{"random": index, "op": "orthogonalize"}]}.get(index % 4, [])
        return server.run(prompt, kind, count=12)

    choices = side_by_side(server, request, range(32), sharing=0.5)
    results = {index: choice for index, choice in enumerate(choices) if choice}
    assert len(results) == 28
    for index, choice in results.items():
        server.check(prompt_of(5 + index, index), choice)
    eventually(server.is_idle)


def test_different_plans_share_a_forward_pass_and_leave_nothing_behind(embedded, monkeypatch):
    seen, begin = [], Taps.begin

    def spy(taps, runs):
        seen.append((taps, taps.bank.free(), sum(run.plan is not None for run in runs)))
        begin(taps, runs)

    eventually(embedded.is_idle)
    monkeypatch.setattr(Taps, "begin", spy)
    embedded.run([5], count=1)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: embedded.run([5, 6], push(seed), count=100), range(8)))
    with embedded.complete(
        [5], max_tokens=300, stream=True, extra={"steering": push(0), "ignore_eos": True}
    ):
        pass
    assert max(steered for *_, steered in seen) > 1
    taps, idle, _ = seen[0]
    eventually(lambda: taps.bank.free() == idle)


def crowded_plan(seed):
    """Sixteen spans that overlap differently in each layer, for about 80 distinct sums."""
    return [
        {
            "random": 16 * seed + i,
            "alpha": 3,
            "layers": [0, 1, 2] if i > 2 else [i],
            "at": {"start": i if i > 2 else 0, "end": 100 + i if i > 2 else 200},
        }
        for i in range(16)
    ]


def vectors_needed(served, choice):
    steps = [{"vector": served.reference.vector(s).numpy(), **s} for s in choice["steering"]]
    actions = [
        Action({}, "add", s["vector"], 3, tuple(s["layers"]), s["start"], s["end"]) for s in steps
    ]
    return BankSize.needed_by(lower(actions, served.reference.profile.manifest.shape)).vectors


@served_by("llama")
def test_more_plans_than_the_bank_holds_queue_and_all_are_steered(served):
    prompt, count, idlers = prompt_of(2, 0), 72, 512
    need = vectors_needed(served, served.run(prompt, crowded_plan(0), count=16)["choices"][0])
    # Together they need more than there is, so this also shows that none keeps its place.
    assert need * count > 1.25 * CAPACITY.vectors

    def request(seed):
        return served.run(prompt, crowded_plan(seed), count=16)["choices"][0]

    eventually(served.is_idle)
    busy = {"prompt": [5], "n": idlers, "max_tokens": 300, "ignore_eos": True}
    with ThreadPoolExecutor(count) as pool:
        # Until this client leaves, no plan gets to run, and so none frees its place.
        with served.connect("/v1/completions", json.dumps(busy).encode()):
            eventually(lambda: served.metric("vllm:num_requests_waiting") > idlers / 2)
            answers = pool.map(request, range(count))
            eventually(lambda: served.metric("knowsteer_in_flight") == idlers + count)
            eventually(lambda: served.metric("knowsteer_slots_in_use") > CAPACITY.vectors - need)
            assert served.metric("knowsteer_slots_in_use") <= CAPACITY.vectors
        choices = list(answers)
    for choice in choices[::4]:
        served.check(prompt, choice)


def test_the_embedded_engine_also_queues_plans_that_its_bank_cannot_hold(folder_of):
    folder, prompts, count = folder_of("llama"), [prompt_of(2, seed) for seed in range(72)], 16
    flags = [f"--served-model-name={MODEL}", "--max-num-seqs=128"]
    with servers.in_thread(folder, profile=folder / "profile", flags=flags) as url:
        served = Served(url, "transformers", "llama", [])
        choices = served.run(prompts, crowded_plan(0), count)["choices"]
        assert vectors_needed(served, choices[0]) * len(prompts) > 1.25 * CAPACITY.vectors
        assert steps_of(served) >= 2 * count  # Only the bank kept them from all running at once.
    for prompt, choice in list(zip(prompts, choices, strict=True))[::10]:
        served.check(prompt, choice)


def test_every_choice_of_every_prompt_is_steered_and_scored(server):
    prompts = [prompt_of(7, 0), prompt_of(19, 1)]
    extra = {"steering": push(3, at="prompt_end"), "scores": True, "ignore_eos": True, "top_k": 1}
    choices = server.complete(prompts, n=2, temperature=1, logprobs=1, extra=extra).model_dump()[
        "choices"
    ]
    assert [choice["steering"][0]["start"] for choice in choices] == [6, 6, 18, 18]
    for index, choice in enumerate(choices):
        server.check(prompts[index // 2], choice)


def test_a_huge_alpha_harms_no_neighbour(server):
    prompt = prompt_of(9, 0)
    plans = [push(0, alpha=1e6), []]
    huge, plain = side_by_side(server, lambda plan: server.run(prompt, plan, count=32), plans)
    assert np.isfinite(huge["logprobs"]["token_logprobs"]).all()
    server.check(prompt, plain)


def test_vllm_runs_compiled(vllm):
    log = vllm.log.read_text()
    assert "enforce_eager=False" in log
    assert "enable_prefix_caching=True" in log
    assert "saved AOT compiled function" in log or "Directly load AOT" in log


def test_the_prefix_cache_keeps_plans_apart(server):
    prompt, hits = prompt_of(100, 100), []
    for steering in (push(0), [], push(0, alpha=8), push(0), []):
        reply = server.run(prompt, steering)
        server.check(prompt, reply["choices"][0])
        hits.append(cached(reply))
    assert hits == [0, 0, 0, 96, 96]


def test_a_plan_reuses_the_blocks_before_its_first_token(server):
    prompt = prompt_of(100, 101)
    server.run(prompt)
    reply = server.run(prompt, push(0, at={"start": 70, "end": 75}))
    assert cached(reply) == 64
    server.check(prompt, reply["choices"][0])


def test_a_steered_answer_sent_back_is_not_served_from_steered_blocks(server):
    prompt = prompt_of(40, 102)
    answer = server.check(
        prompt, server.run(prompt, push(0, at="generated"), count=30)["choices"][0]
    )
    reply = server.run(prompt + answer)
    assert cached(reply) == 32
    server.check(prompt + answer, reply["choices"][0])


def test_scores_survive_a_warm_cache(server):
    text = "Tell me about a city. " * 6 + "Who directed Jaws? " + "Tell me about a song. " * 6
    prompt = server.tokenizer.encode(text)
    name = server.token_at(text, text.index("Jaws") + 3)
    assert 32 < name < len(prompt) - 32
    for _ in range(2):
        choice = server.run(prompt, prompt_scores=True)["choices"][0]
        assert len(choice["knowledge"]["prompt_scores"]) == len(prompt)
        server.check(prompt, choice)
    reply = server.run(prompt, entities=["Jaws"])
    known = reply["choices"][0]["knowledge"]["entities"][0]["known"]
    assert known == pytest.approx(choice["knowledge"]["prompt_scores"][name]["known"], abs=1e-3)
    block = 32 if server.engine == "vllm" else BLOCK
    assert cached(reply) == name // block * block


def test_preempted_requests_resume_steered_and_repeat_no_score(vllm):
    before = vllm.metric("vllm:num_preemptions_total")
    prompts = [prompt_of(28, 200 + seed) for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda i: vllm.run(prompts[i], push(i), count=72), range(12)))
    assert vllm.metric("vllm:num_preemptions_total") > before
    for prompt, reply in zip(prompts, replies, strict=True):
        vllm.check(prompt, reply["choices"][0])


@served_by("llama")
def test_an_http_process_that_falls_behind_merges_tokens_and_keeps_their_scores(served):
    prompt, extra = prompt_of(5, 0), {"steering": push(0), "scores": True, "ignore_eos": True}
    pid = int(re.search(r"APIServer pid=(\d+)", served.log.read_text())[1])
    stream = served.complete(prompt, max_tokens=300, logprobs=1, stream=True, extra=extra)
    choices = [next(stream).choices[0]]
    os.kill(pid, signal.SIGSTOP)
    time.sleep(2)  # The engine's own process runs on.
    os.kill(pid, signal.SIGCONT)
    choices += [chunk.choices[0] for chunk in stream]

    assert max(len(choice.token_scores) for choice in choices) > 10
    assert all(
        choice.text == "".join(e["token"] for e in choice.token_scores) for choice in choices
    )
    whole = served.run(prompt, push(0), count=300)["choices"][0]["token_scores"]
    assert close([entry for choice in choices for entry in choice.token_scores], whole)
