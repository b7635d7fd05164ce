"""The batched, cached model passes, held to the plain reference."""

import json

import numpy as np
import pytest
import torch

from knowsteer.calibrate import exam, labels, replies
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.cache import Cache
from knowsteer.calibrate.labels import LABELS, LABELS_FILE, load_labels
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.report.charts import promoted
from knowsteer.calibrate.stages.epistemic import iclt
from knowsteer.calibrate.stages.keen import shares_right
from knowsteer.scoring.sensors import entropy
from knowsteer.steering.plan import Action, random_direction
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import Question
from support import exams, scripted, tiny
from support.reference import Reference

TEXTS = ("Who directed Jaws?", "Where is Jaws?", "Who directed Jaws, then?", "Jaws")
NEAR = {"atol": 1e-3, "rtol": 1e-3}


@pytest.fixture(params=["llama", "gemma2", "gpt2"])
def models(request, folder_of, tmp_path):
    lm = LanguageModel(str(folder_of(request.param)), tmp_path)
    prompts = [lm.prompt(text, "Jaws", "Be brief.").tokens for text in TEXTS]
    return lm, Reference(tiny.model(request.param), None), prompts


def test_every_way_of_reading_gives_the_references_stream(models):
    lm, reference, prompts = models
    snippets = [Snippet(tokens, [len(tokens) - 9, len(tokens) - 1]) for tokens in prompts]
    whole, guesses = (lm.capture("", snippets, n, predictions=True) for n in ([0, 2], []))
    early, attention, mlp = (
        [each.stream for each in lm.capture("", snippets, [0, 1], site)]
        for site in ("block", "attention", "mlp")
    )
    replies = lm.generate("", snippets, 1, [1])
    for i, snippet in enumerate(snippets):
        run = reference.run(snippet.tokens)
        streams, logprobs = torch.stack(run.streams)[:, snippet.positions], run.logprobs[-1]
        torch.testing.assert_close(whole[i].stream, streams[[0, 2]].transpose(0, 1), **NEAR)
        torch.testing.assert_close(early[i], streams[:2].transpose(0, 1), **NEAR)
        torch.testing.assert_close(
            streams[0] + attention[i][:, 1] + mlp[i][:, 1], streams[1], **NEAR
        )
        torch.testing.assert_close(
            guesses[i].top_chances[1], logprobs.exp()[guesses[i].top_tokens[1]], **NEAR
        )
        torch.testing.assert_close(replies[i].stream[:, 0], streams[1], **NEAR)
        found = [
            whole[i].entropy[1],
            guesses[i].entropy[1],
            replies[i].first_entropy,
            *replies[i].logprobs,
        ]
        expected = [float(entropy(logprobs))] * 3 + [float(logprobs.max())]
        assert [*map(float, found)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["gemma3", "granite", "mixtral", "olmo2", "phi3", "smollm3"])
def test_further_families_give_the_references_stream_and_logits(family, folder_of, tmp_path):
    lm = LanguageModel(str(folder_of(family)), tmp_path)
    tokens = lm.prompt(TEXTS[0], "Jaws", "Be brief.").tokens
    (read,) = lm.capture("", [Snippet(tokens, [len(tokens) - 1])], [2])
    run = Reference(tiny.model(family), None).run(tokens)
    torch.testing.assert_close(read.stream[0, 0], run.streams[2][-1], **NEAR)
    logprobs = lm.engine.logit_lens(read.stream[0]).log_softmax(-1)
    torch.testing.assert_close(logprobs[0], run.logprobs[-1], **NEAR)


def test_looking_into_an_unlisted_family_is_refused_before_it_is_loaded(folder_of, tmp_path):
    lm = LanguageModel(str(folder_of("opt")), tmp_path)
    with pytest.raises(KnowsteerError, match="not supported for this 'opt'"):
        lm.capture("", [Snippet([5, 6], [1])], [0], "mlp")
    assert "backend" not in vars(lm)


def test_prompts_share_only_tokens_that_they_steer_alike(models):
    lm, reference, prompts = models

    def action(seed, op, *where):
        size = 6.0 if op == "add" else 0
        return Action({"random": seed}, op, random_direction(seed, tiny.D_MODEL), size, *where)

    jobs = [(p, [action(i, "add", (0,), 20 - i, 22)]) for i, p in enumerate(prompts)]
    jobs += [
        (p, [action(i // 2, "orthogonalize", (0, 1, 2), 0, None)]) for i, p in enumerate(prompts)
    ]
    steered = [Snippet(prompt, [len(prompt) - 1], actions) for prompt, actions in jobs]
    replies, captures = lm.generate("", steered, 4), lm.capture("", steered, [2])
    for completion, capture, (prompt, (each,)) in zip(replies, captures, jobs, strict=True):
        stream, reply = reference.run(prompt, [each.receipt()]).streams[2], completion.tokens
        torch.testing.assert_close(capture.stream[0, 0], stream[-1], **NEAR)
        expected = reference.greedy(prompt, [each.receipt()], 4)
        assert [*reply, 1][:4] == expected[: len(reply) + 1]  # Token 1 ends a reply.


def test_greedy_ignores_the_models_own_sampling_defaults(tmp_path):
    folder, prompt = tiny.save("llama", tmp_path / "model"), [5, 6, 7] * 5
    defaults = {"repetition_penalty": 5.0, "do_sample": True, "eos_token_id": 1}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    (found,) = LanguageModel(str(folder), tmp_path).generate("", [Snippet(prompt)], 24)
    assert found.tokens == Reference(tiny.model("llama"), None).greedy(prompt, [], 24)
    assert len({*prompt, *found.tokens}) < 3 + 24  # A token recurs, so the penalty would have told.


def test_samples_follow_the_models_chances(models):
    lm, reference, (prompt, *_) = models
    drawn = lm.engine.generate([Snippet(prompt)], 1, samples=20_000)
    shares = torch.zeros(tiny.VOCABULARY)
    for each in drawn:
        shares[each.tokens or [1]] = each.samples / 20_000
    torch.testing.assert_close(shares, reference.run(prompt).logprobs[-1].exp(), atol=0.01, rtol=0)
    assert shares.sum() == pytest.approx(1)


def test_iclt_is_the_lowest_entropy_after_a_hint(models, monkeypatch):
    lm, reference, _ = models
    monkeypatch.setattr(iclt, "HINT_TOKENS", 4)
    monkeypatch.setattr(iclt, "CANDIDATES", 3)
    monkeypatch.setattr(lm, "text", lambda tokens: "." if tokens[0] % 3 == 0 else "")
    prompts = np.random.default_rng(0).integers(3, tiny.VOCABULARY, (4, 6)).tolist()

    def after(text, hint):
        while len(hint) < 4 and hint[-1] % 3 and reference.greedy(text + hint, [], 1) != [1]:
            hint += reference.greedy(text + hint, [], 1)
        return float(entropy(reference.run(text + hint + text).logprobs[-1]))

    expected = [
        min(after(text, [c]) for c in reference.run(text).logprobs[-1].topk(3).indices.tolist())
        for text in ([1, 0, *prompt] for prompt in prompts)
    ]
    assert iclt.iclt_scores(lm, prompts) == pytest.approx(expected, abs=1e-3)


def test_promoted_tokens_follow_the_final_gain(folder_of, tmp_path):
    lm, model = LanguageModel(str(folder_of("gemma2")), tmp_path), tiny.model("gemma2")
    direction = torch.tensor(random_direction(0, tiny.D_MODEL)).float()
    best = (model.lm_head.weight @ ((1 + model.model.norm.weight) * direction)).topk(10).indices
    assert promoted(lm, direction) == [lm.tokenizer.decode([token]) for token in best]


def test_a_template_with_no_system_role_gets_the_prompt_in_the_first_turn(folder_of, tmp_path):
    lm = LanguageModel(str(folder_of("gemma2")), tmp_path)
    tokens = lm.prompt("Where is Jaws?", "Jaws", "Be brief.").tokens
    assert "<start>user\nBe brief.\n\nWhere is Jaws?<end>" in lm.tokenizer.decode(tokens)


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


def cities(count):
    """The model says France to everything, so N2x0 gets two attributes right."""
    return [
        Entity(
            type="city",
            name=f"N{n}x{i}",
            attributes={f"a{k}": ["France" if k < n else "Spain"] for k in range(3)},
        )
        for n in range(3)
        for i in range(count)
    ]


@pytest.fixture
def french(tmp_path):
    return LanguageModel(str(scripted.save(tmp_path / "model", " France")), tmp_path)


def test_the_labels_follow_the_papers_rule(french):
    labelled = labels.label(french, cities(10))
    assert {(e.entity.name[1], e.known) for e in labelled} == {
        ("0", False),
        ("1", None),
        ("2", True),
    }


def test_labels_of_another_grader_are_not_reused_silently(french, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as earlier:
        earlier.setattr(labels, "VERSION", "earlier")
        earlier.setattr(labels, "settle", lambda *_, **__: True)
        (tmp_path / LABELS).write_bytes(LABELS_FILE.dump_json(labels.label(french, cities(1))))
    assert [each.n_right for each in load_labels(tmp_path)] == [3, 3, 3]
    assert "Another version of the grader" in caplog.text

    caplog.clear()
    (tmp_path / LABELS).write_bytes(LABELS_FILE.dump_json(labels.label(french, cities(1))))
    assert [each.n_right for each in load_labels(tmp_path)] == [0, 1, 2]
    assert not caplog.text


def test_a_reply_that_is_cut_off_before_it_answers_is_not_wrong(tmp_path, monkeypatch):
    folder = scripted.save(tmp_path / "model", " The", " city", " was", " France", " that", " and")
    model = LanguageModel(str(folder), tmp_path)
    tasks = [exams.task(answers=[answer], unit=answer) for answer in ("France", "Peru")]

    def within(n_tokens):
        monkeypatch.setitem(replies.REPLY_TOKENS, "question", n_tokens)
        found = replies.take_exam(model, tasks)
        return [reply.marks.wrong for reply in found], shares_right(found)

    assert within(8) == ([False, True], {"France": 1, "Peru": 0})
    assert within(4) == ([False, None], {"France": 1})
    assert within(2) == ([None, None], {})


def test_a_questions_context_and_history_reach_the_model(french):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    question = Question(question="Where?", answers=["France"], context="A note.", history=history)
    (reply,) = replies.take_exam(french, [exam.on_question(question, "file")])
    turns = "user\nHi<end>\n<start>assistant\nYes?<end>\n<start>user\nA note.\n\nWhere?<end>"
    assert turns in french.tokenizer.decode(reply.before)
    with pytest.raises(KnowsteerError, match="has room for"):
        replies.take_exam(french, [exams.task("q" * 400)])
