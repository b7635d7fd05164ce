"""Speculative decoding gives the reference's tokens and scores, whatever becomes of the drafts."""

import json

import pytest

from support import setups
from support.neighbours import side_by_side
from support.served import close, prompt_of, push
from support.setups import NGRAM, Setup, served_by

SCORES = ["known", "epistemic", "entropy", "jump/3"]


def check_drafts(server, count):
    """The steering starts and ends in the answer, so drafts lie across its edges."""
    counters = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
    before = [*map(server.metric, counters)]

    def request(seed):
        steering = [*push(seed, 2), *push(seed + 1, 20, at={"start": 27 + seed, "end": 38})]
        steering += [{"random": 9, "op": "orthogonalize"}] if seed == 3 else []
        options = {"scores": SCORES, "prompt_scores": seed % 2 == 0}
        return server.run(prompt_of(20 + seed, seed), steering, count, **options)

    for seed, choice in enumerate(side_by_side(server, request, range(4))):
        server.check(prompt_of(20 + seed, seed), choice)
    drafted, accepted = (server.metric(name) - n for name, n in zip(counters, before, strict=True))
    assert 0 < accepted < drafted


@served_by("gpt2")
def test_ngram_drafts(served):
    check_drafts(served, 40)


@served_by("gpt2")
def test_a_stream_has_the_same_scores_and_claims_and_stops_inside_a_draft(served):
    extra = {"steering": push(0, 20), "scores": SCORES, "claims": True, "ignore_eos": True}
    options = {"prompt": prompt_of(9, 0), "max_tokens": 30, "extra": extra}
    whole = served.complete(**options).model_dump()["choices"][0]
    chunks = [each.model_dump()["choices"][0] for each in served.complete(stream=True, **options)]
    assert close(
        [entry for each in chunks for entry in each["token_scores"]], whole["token_scores"]
    )
    assert max(len(each["token_scores"]) for each in chunks[:-1]) > 1
    assert close(chunks[-1]["answer_risk"], whole["answer_risk"])
    for count in range(20, 24):  # One of these ends within a run of accepted drafts.
        prompt = options["prompt"]
        served.check(prompt, served.run(prompt, push(0, 20), count, scores=SCORES)["choices"][0])


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("vllm_new", marks=pytest.mark.families),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)
def test_ngram_drafts_on_the_runner_of_a_gpu(folder_of, tmp_path, engine):
    flags = [f"--speculative-config={json.dumps(NGRAM)}", "--max-num-seqs=4"]
    flags += ["--enforce-eager"] if engine == "vllm_new" else []
    setup = Setup(engine, "llama", "float32")
    with setups.served(setup, folder_of("llama"), tmp_path, flags) as server:
        check_drafts(server, 24)
