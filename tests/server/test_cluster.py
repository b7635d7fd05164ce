"""Past one process: pipeline stages, a worker on another node, and several API servers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest

from benchmarks.processes import free_port
from knowsteer.steering.bank import CAPACITY
from support import tiny
from support.answers import judged
from support.neighbours import side_by_side
from support.served import QUESTION, TOLERANCE, Served, close, prompt_of, push
from support.servers import eventually
from support.setups import Setup, edits_of, vllm_process

pytestmark = pytest.mark.vllm

LLAMA = Setup("vllm", "llama", "float32")
# The three layers are cut after the second, or after each.
STAGES, EAGER = "--pipeline-parallel-size=2", "--enforce-eager"
PLANS = [
    [],
    push(0) + push(2, layers=[2], at="generated"),
    push(1, at={"start": 3, "end": 18}) + push(3, layers=[2], at="prompt"),
    [{"direction": "known", "op": "ablate", "layers": "all", "at": "all"}],
    [{"direction": "unknown", "op": "orthogonalize"}],
]
SCORES = [True, ["keen", "entropy", "gated"], ["jump/3", "topk/top:9", "unknown_latent"], True]


@contextmanager
def nodes(setup, folder, scratch, *flags_of_each):
    """The first node's process. The others only hold workers."""
    count, port = len(flags_of_each), free_port()
    with ExitStack() as stack:
        processes = []
        for rank, own in enumerate(flags_of_each):
            joining = [f"--nnodes={count}", f"--node-rank={rank}", f"--master-port={port}"]
            flags = [*own, *joining * (count > 1), *["--headless"] * bool(rank)]
            process = vllm_process(setup, folder, scratch, flags, f"{rank}.log")
            processes.append(stack.enter_context(process))
        yield processes[0]


def layout(name, setup, *flags_of_each):
    return pytest.param((setup, flags_of_each), id=name, marks=pytest.mark.xdist_group(name))


@pytest.fixture(
    scope="class",
    params=[
        layout("as-on-gpus", Setup("vllm_new", "gemma2", "float32"), [STAGES]),
        layout("three-stages", LLAMA, ["--pipeline-parallel-size=3", EAGER]),
        layout("two-nodes", LLAMA, [STAGES, EAGER], [STAGES, EAGER]),
    ],
)
def pipeline(request, folder_of, tmp_path_factory):
    (setup, flags), scratch = request.param, tmp_path_factory.mktemp("pipeline")
    with nodes(setup, folder_of(setup.family), scratch, *flags) as first:
        yield Served(first.ready(), "vllm", setup.family, edits_of(setup.family), first.log)


def check_a_mixed_batch(served):
    """Requests that read nothing, terms alone, or whole streams come and go in the same steps."""

    def run(index):
        prompt, scores = prompt_of(5 + 3 * index, index), SCORES[index % len(SCORES)]
        if index % 6 == 5:
            return served.complete(prompt, extra={"ignore_eos": True}).model_dump()
        return served.run(prompt, PLANS[index % len(PLANS)], 8, scores=scores, prompt_scores=True)

    for index, choice in enumerate(side_by_side(served, run, range(12))):
        if index % 6 != 5:
            served.check(prompt_of(5 + 3 * index, index), choice)
    eventually(served.is_idle)


class TestPipeline:
    def test_steering_and_scores_on_each_side_of_the_cut(self, pipeline):
        assert "Worker_PP0" in pipeline.log.read_text()
        check_a_mixed_batch(pipeline)

    def test_streams_and_a_callers_readout_cross_the_cut(self, pipeline):
        prompt, weight = prompt_of(20, 0), np.random.default_rng(0).normal(size=tiny.D_MODEL) / 8
        streams = pipeline.reference.run(prompt, pipeline.edits).streams
        for layers in ([0, 1, 2], [0], [2]):
            found = pipeline.activations(prompt=prompt, layers=layers)
            for layer in layers:
                np.testing.assert_allclose(found[f"0.{layer}"], streams[layer], 1e-4, TOLERANCE)
        pipeline.send("PUT", "/v1/readouts/mine", layer=0, weight=weight.tolist())
        choice = pipeline.run(prompt, [], 1, scores=["mine"], prompt_scores=True)["choices"][0]
        read = [entry["mine"] for entry in choice["knowledge"]["prompt_scores"][1:]]
        assert close(read, (1 / (1 + np.exp(-streams[0].numpy() @ weight)))[1:].tolist())

    def test_claims_are_the_references(self, pipeline):
        fields = {"claims": True, "ignore_eos": True, "scores": []}
        fields["allowed_token_ids"] = pipeline.tokenizer.convert_tokens_to_ids([*"0123456789"])
        (choice,) = pipeline.chat(extra=fields).model_dump()["choices"]
        assert choice["message"]["claims"]
        assert close(choice["message"]["claims"], judged(pipeline, choice, QUESTION).claims())

    def test_cached_and_preempted_requests(self, pipeline):
        if pipeline.family == "gemma2":
            pytest.skip("The interpreter of its kernel would take minutes.")
        prompts, before = [prompt_of(34, seed // 2) for seed in range(12)], pipeline.metrics()
        with ThreadPoolExecutor(12) as pool:
            replies = [*pool.map(lambda i: pipeline.run(prompts[i], PLANS[i % 3], 66), range(12))]
        for prompt, reply in zip(prompts, replies, strict=True):
            pipeline.check(prompt, reply["choices"][0])
        assert re.search(r"vllm:num_preemptions_total{.*} 0.0", before)
        assert pipeline.metric("vllm:num_preemptions_total")


@pytest.mark.xdist_group("unlike-nodes")
@pytest.mark.parametrize("kind", [STAGES, "--data-parallel-size=2"])
def test_a_node_that_was_started_in_another_way_is_refused(kind, folder_of, tmp_path):
    flags = [kind, EAGER, f"--data-parallel-rpc-port={free_port()}"]
    edited = [*flags, "--orthogonalize=spare"]
    with nodes(LLAMA, folder_of("llama"), tmp_path, edited, flags) as first:
        assert first.process.wait(240) == 1
    assert "Another node was started in another way" in first.log.read_text()


@pytest.fixture(scope="class")
def several(folder_of, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("several")
    flags = ["--api-server-count=2", EAGER, f"--verdict-log={scratch / 'verdicts'}", "--api-key=k"]
    with nodes(LLAMA, folder_of("llama"), scratch, flags) as only:
        served = Served(only.ready(), "vllm", "llama", [], only.log, key="k")
        served.process, served.verdicts = only.process, scratch / "verdicts"
        eventually(lambda: only.log.read_text().count("Application startup complete") == 2)
        yield served


@pytest.mark.xdist_group("api-servers")
class TestApiServers:
    def test_each_gets_its_own_requests_scores(self, several):
        body = json.dumps({"prompt": [5], "n": 64, "max_tokens": 300, "ignore_eos": True}).encode()
        with several.connect("/v1/completions", body):
            eventually(lambda: several.metric("knowsteer_in_flight") == 64)
            # A new connection goes to the less busy server, which counts only its own requests.
            eventually(lambda: several.send("GET", "/load").json()["server_load"] == 0)
        eventually(several.is_idle)
        check_a_mixed_batch(several)

    def test_each_wants_the_key(self, several):
        with ExitStack() as stack:  # An open connection sends the next one to the other server.
            clients = [stack.enter_context(httpx.Client()) for _ in range(4)]
            assert {each.get(f"{several.url}/v1/models").status_code for each in clients} == {401}

    def test_metrics_and_verdicts_are_those_of_all(self, several):
        judged_before = several.metric("knowsteer_guard_total")
        guard = {"guard": {"action": "flag", "on": "prompt"}}
        with ThreadPoolExecutor(16) as pool:
            ids = {reply.id for reply in pool.map(lambda _: several.chat(extra=guard), range(16))}
        assert several.metric("knowsteer_guard_total") == judged_before + 16
        eventually(lambda: several.verdicts.read_text().count("\n") == 16)
        assert {json.loads(line)["id"] for line in several.verdicts.open()} == ids
        assert several.metric("knowsteer_slots") == CAPACITY.vectors

        body = {"prompt": [5], "n": 64, "max_tokens": 300, "ignore_eos": True, "steering": push(0)}
        with ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(several.connect("/v1/completions", json.dumps(body).encode()))
            eventually(lambda: several.metric("knowsteer_in_flight") == 256)
            eventually(lambda: several.metric("knowsteer_slots_in_use") == 4)
        eventually(several.is_idle)

    def test_only_the_routes_that_define_something_are_refused(self, several):
        for method in ("PUT", "DELETE"):
            for kind in ("directions", "readouts"):
                reply = several.send(method, f"/v1/{kind}/mine", layer=0)
                assert (reply.status_code, "--api-server-count" in reply.text) == (409, True)
        assert several.send("GET", "/v1/directions/known").status_code == 200
        found = several.activations(prompt=[5, 6], layers=[1])["0.1"]
        np.testing.assert_allclose(found, several.reference.run([5, 6]).streams[1], 1e-4, TOLERANCE)

    def test_sigterm_lets_running_requests_finish(self, several):
        options = {"max_tokens": 300, "n": 2, "temperature": 1, "stream": True}
        with several.complete([5], extra={"scores": True, "ignore_eos": True}, **options) as stream:
            chunks = [next(stream)]
            several.process.terminate()
            chunks += stream
        assert sum(len(choice.token_scores) for c in chunks for choice in c.choices) == 600
        assert several.process.wait(120) == 0
