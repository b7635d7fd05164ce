"""The batched, cached model passes, held to the plain reference."""

import numpy as np
import pytest
import torch

from knowsteer.calibrate import grading
from knowsteer.calibrate.collect import engine as reading
from knowsteer.calibrate.collect import labels as label
from knowsteer.calibrate.collect.answering import answer, respond
from knowsteer.calibrate.collect.cache import Cache
from knowsteer.calibrate.collect.engine import Passage
from knowsteer.calibrate.collect.model import Subject
from knowsteer.calibrate.data.files import Entity
from knowsteer.calibrate.report.dashboards import promoted
from knowsteer.scoring.sensors import entropy
from knowsteer.steering.plan import Action, random_direction
from knowsteer.studies import hints as iclt
from support import tiny
from support.reference import Reference

TEXTS = ("Who directed Jaws?", "Where is Jaws?", "Who directed Jaws, then?", "Jaws")
NEAR = {"atol": 1e-3, "rtol": 1e-3}


@pytest.fixture(params=["llama", "gemma2", "gpt2"])
def models(request, folder_of, tmp_path):
    subject = Subject(str(folder_of(request.param)), tmp_path)
    prompts = [subject.prompt(text, "Jaws", "Be brief.").tokens for text in TEXTS]
    return subject, Reference(tiny.model(request.param), None), prompts


def test_every_way_of_reading_gives_the_references_stream(models):
    subject, reference, prompts = models
    passages = [Passage(tokens, [len(tokens) - 9, len(tokens) - 1]) for tokens in prompts]
    whole = reading.read(subject, "", passages, [0, 2])
    early, attention, mlp = (
        reading.outputs(subject, "", passages, [0, 1], site)
        for site in ("block", "attention", "mlp")
    )
    guesses, replies = (
        reading.guesses(subject, "", passages),
        respond(subject, "", passages, [1], 1),
    )
    for i, passage in enumerate(passages):
        run = reference.run(passage.tokens)
        streams, logprobs = torch.stack(run.streams)[:, passage.positions], run.logprobs[-1]
        torch.testing.assert_close(whole[i][0], streams[[0, 2]], **NEAR)
        torch.testing.assert_close(early[i], streams[:2].transpose(0, 1), **NEAR)
        torch.testing.assert_close(
            streams[0] + attention[i][:, 1] + mlp[i][:, 1], streams[1], **NEAR
        )
        torch.testing.assert_close(guesses[i][2][1], logprobs.exp()[guesses[i][1][1]], **NEAR)
        torch.testing.assert_close(replies[i].stream[:, 0], streams[1], **NEAR)
        found = [
            whole[i][1][1],
            guesses[i][0][1],
            replies[i].first_entropy,
            replies[i].mean_logprob,
        ]
        expected = [float(entropy(logprobs))] * 3 + [float(logprobs.max())]
        assert [*map(float, found)] == pytest.approx(expected, abs=1e-3)


def test_prompts_share_only_tokens_that_they_steer_alike(models):
    subject, reference, prompts = models

    def action(seed, op, *where):
        size = 6.0 if op == "add" else 0
        return Action({"random": seed}, op, random_direction(seed, tiny.D_MODEL), size, *where)

    jobs = [(p, [action(i, "add", (0,), 20 - i, 22)]) for i, p in enumerate(prompts)]
    jobs += [
        (p, [action(i // 2, "orthogonalize", (0, 1, 2), 0, None)]) for i, p in enumerate(prompts)
    ]
    for reply, (prompt, (each,)) in zip(answer(subject, "", jobs, 4), jobs, strict=True):
        expected = reference.greedy(prompt, [each.receipt()], 4)
        assert [*reply, 1][:4] == expected[: len(reply) + 1]  # Token 1 ends a reply.


def test_iclt_is_the_lowest_entropy_after_a_hint(models, monkeypatch):
    subject, reference, _ = models
    monkeypatch.setattr(iclt, "HINT_TOKENS", 4)
    monkeypatch.setattr(iclt, "CANDIDATES", 3)
    monkeypatch.setattr(subject, "text", lambda tokens: "." if tokens[0] % 3 == 0 else "")
    prompts = np.random.default_rng(0).integers(3, tiny.VOCABULARY, (4, 6)).tolist()

    def after(text, hint):
        while len(hint) < 4 and hint[-1] % 3 and reference.greedy(text + hint, [], 1) != [1]:
            hint += reference.greedy(text + hint, [], 1)
        return float(entropy(reference.run(text + hint + text).logprobs[-1]))

    expected = [
        min(after(text, [c]) for c in reference.run(text).logprobs[-1].topk(3).indices.tolist())
        for text in ([1, 0, *prompt] for prompt in prompts)
    ]
    assert iclt.iclt_scores(subject, prompts) == pytest.approx(expected, abs=1e-3)


def test_promoted_tokens_follow_the_final_gain(folder_of, tmp_path):
    subject, model = Subject(str(folder_of("gemma2")), tmp_path), tiny.model("gemma2")
    direction = torch.tensor(random_direction(0, tiny.D_MODEL)).float()
    best = (model.lm_head.weight @ ((1 + model.model.norm.weight) * direction)).topk(10).indices
    assert promoted(subject, direction) == [subject.tokenizer.decode([token]) for token in best]


def test_a_template_with_no_system_role_gets_the_prompt_in_the_first_turn(folder_of, tmp_path):
    subject = Subject(str(folder_of("gemma2")), tmp_path)
    tokens = subject.prompt("Where is Jaws?", "Jaws", "Be brief.").tokens
    assert "<start>user\nBe brief.\n\nWhere is Jaws?<end>" in subject.tokenizer.decode(tokens)


def test_the_cache_keeps_what_was_done_before_a_kill_whatever_the_batches(tmp_path):
    seen = []

    def double(inputs, dies_at=None, settings="double"):
        def work(chunk):
            if dies_at in chunk:
                raise KeyboardInterrupt
            seen.extend(chunk)
            return [2 * each for each in chunk]

        return Cache(tmp_path, "model").map("", work, inputs, settings=settings, batch=2, order=int)

    with pytest.raises(KeyboardInterrupt):
        double([5, 1, 4, 2, 3], dies_at=5)
    assert double([6, 5, 4, 3, 2, 2]) == [12, 10, 8, 6, 4, 4]
    double([1], settings="other")
    assert seen == [1, 2, 3, 4, 5, 6, 1]


def test_the_labels_follow_the_papers_rule(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(grading, "settle", lambda _a, answers, *_, **__: answers == ["right"])
    entities = [
        Entity(
            type="city",
            name=f"N{n}x{i}",
            attributes={f"a{k}": ["right" if k < n else "no"] for k in range(3)},
        )
        for n in range(3)
        for i in range(10)
    ]
    labelled = label.label(Subject(str(folder_of("llama")), tmp_path), entities)
    assert {(e.entity.name[1], e.known) for e in labelled} == {
        ("0", False),
        ("1", None),
        ("2", True),
    }
    assert [e.split for e in labelled if e.known] == ["train"] * 5 + ["validation"] + ["test"] * 4
