"""The embedded engine's budget for keys and values, and its prefix cache."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from knowsteer.models.attention import KvPool
from knowsteer.models.packed import PackedModel
from knowsteer.models.sampling import Sampler
from knowsteer.steering.bank import CAPACITY, Bank
from knowsteer_common.errors import KnowsteerError
from knowsteer_server.engines.transformers.prefixes import BLOCK
from knowsteer_server.engines.transformers.scheduler import Scheduler
from knowsteer_server.engines.transformers.sequence import Sequence
from support import servers, tiny
from support.served import MODEL, QUESTION, Served, close, prompt_of, push

BYTES_PER_TOKEN = tiny.N_LAYERS * 2 * 32 * 4


@contextmanager
def started(folder, *flags):
    flags = [f"--served-model-name={MODEL}", "--enable-prompt-tokens-details", *flags]
    with servers.in_thread(folder, profile=folder / "profile", flags=flags) as url:
        yield Served(url, "transformers", "llama", [])


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def spy(monkeypatch, kind, name, note):
    """The list fills with what `note` makes of each call's object and result."""
    notes, method = [], getattr(kind, name)

    def noted(self, *args):
        result = method(self, *args)
        notes.append(note(self, result))
        return result

    monkeypatch.setattr(kind, name, noted)
    return notes


def test_sequences_that_outgrow_the_budget_wait_and_come_out_right(folder_of, monkeypatch):
    budget = f"--kv-cache-memory-bytes={tiny.CONTEXT * BYTES_PER_TOKEN}"
    prompts = [prompt_of(20, seed) for seed in range(8)]
    with started(folder_of("llama"), budget, "--max-num-batched-tokens=24") as served:
        sizes = spy(monkeypatch, KvPool, "take", lambda pool, _: pool.size)
        pauses = spy(monkeypatch, Scheduler, "_pause", lambda *_: 1)
        choices = served.run(prompts, push(0), count=50, prompt_scores=True)["choices"]
    assert pauses
    assert max(sizes) == tiny.CONTEXT
    for prompt, choice in list(zip(prompts, choices, strict=True))[-3:]:
        served.check(prompt, choice)


def test_a_budget_that_cannot_hold_the_context_is_refused(folder_of):
    with (
        pytest.raises(KnowsteerError, match="holds 100 tokens"),
        started(folder_of("llama"), f"--kv-cache-memory-bytes={100 * BYTES_PER_TOKEN}"),
    ):
        pass


def test_memory_that_runs_out_below_the_budget_fails_no_neighbour(folder_of, monkeypatch):
    store, failures = KvPool.store, []

    def scarce(pool, *args):
        if pool.size > 256:
            failures.append(pool.size)
            raise torch.OutOfMemoryError("out of memory")
        return store(pool, *args)

    prompts = [prompt_of(40, seed) for seed in range(8)]
    with started(folder_of("llama")) as served, ThreadPoolExecutor() as threads:
        monkeypatch.setattr(KvPool, "store", scarce)
        fitting = threads.submit(served.run, prompts, push(1), count=30)
        assert served.post("/v1/completions", prompt=prompt_of(300, 0)).status_code == 500
        choices = fitting.result()["choices"]
    assert len(failures) > 1
    for prompt, choice in list(zip(prompts, choices, strict=True))[::4]:
        served.check(prompt, choice)


def test_the_choices_of_one_prompt_read_it_once(embedded, monkeypatch):
    fed = spy(monkeypatch, PackedModel, "forward", lambda _, hidden: len(hidden))
    embedded.complete(prompt_of(10 * BLOCK + 1, 300), n=8, max_tokens=1)
    assert sum(fed) < 12 * BLOCK


def test_a_salt_or_the_flag_keeps_a_prefix_to_itself(embedded, folder_of):
    prompt = prompt_of(40, 301)
    hits = [cached(embedded.run(prompt, cache_salt=salt)) for salt in ("a", "b", "", "a")]
    assert hits == [0, 0, 0, 32]
    with started(folder_of("llama"), "--no-enable-prefix-caching") as served:
        assert [cached(served.run(prompt)) for _ in range(2)] == [0, 0]


def test_an_echo_has_every_logprob_from_a_warm_cache(embedded):
    prompt, options = prompt_of(50, 302), {"echo": True, "logprobs": 0}
    cold, warm = (embedded.complete(prompt, **options).choices[0].logprobs for _ in range(2))
    assert len(warm.token_logprobs) == 56
    assert close(warm.token_logprobs, cold.token_logprobs)


def test_answers_are_read_against_the_same_documents_at_their_own_cost(embedded, monkeypatch):
    documents = {"role": "system", "content": "Which country is the capital of France in? " * 12}
    answer = {"role": "assistant", "content": "The player was born in Paris."}
    body = {"messages": [documents, *QUESTION, answer], "logprobs": True}
    fed = spy(monkeypatch, PackedModel, "forward", lambda _, hidden: len(hidden))
    cold = embedded.post("/v1/claims", **body).json()
    n_cold = sum(fed)
    assert close(embedded.post("/v1/claims", **body).json(), cold)
    assert sum(fed) - n_cold < n_cold / 3


@pytest.mark.parametrize("seed", range(4))
@torch.inference_mode()
def test_any_mix_of_sequences_keeps_the_budget_and_reads_the_right_keys(seed):
    """Prompts are cut from two texts, so they share much. Some are cancelled."""
    rng, budget, reference = random.Random(seed), 200, tiny.model("llama")
    model, bank = PackedModel(tiny.model("llama")), Bank(tiny.D_MODEL, CAPACITY, "cpu")
    scheduler = Scheduler(model, bank, max_seqs=6, budget=budget, reuse=True)
    sequences = []
    for _ in range(2):
        for _ in range(8):
            tokens = prompt_of(90, rng.randrange(2))[: rng.randint(1, 90)]
            length = len(tokens) + rng.randint(1, 30)
            sequences.append(Sequence(tokens, length, (), Sampler(), None, None, None, print))
            scheduler.waiting.append(sequences[-1])
        while scheduler.running or scheduler.waiting:
            scheduler.admit()
            runs = scheduler.runs(scheduler.running, 40)
            feeds = [(s.context, s.tokens[r.start :][: r.length]) for s, r in runs.items()]
            hidden = model.forward(feeds).split([run.length for run in runs.values()])
            assert model.pool.size <= budget
            for sequence, own in zip(runs, hidden, strict=True):
                scheduler.ran(sequence)
                if sequence.n_fed == len(sequence.tokens):
                    sequence.done = sequence.n_fed == sequence.max_length or rng.random() < 0.02
                    if sequence.done:
                        expected = reference.model(torch.tensor([sequence.tokens]))[0][0, -1]
                        assert torch.allclose(own[-1], expected, atol=1e-3)
                    sequence.tokens.append(5)
            scheduler.retire()
        model.pool.take(1000)  # It leaves the pool worth shrinking.
        scheduler.rest()
        assert 0 < model.pool.size <= budget // 4
    assert all(sequence.done for sequence in sequences)
    assert any(sequence.n_cached for sequence in sequences)
