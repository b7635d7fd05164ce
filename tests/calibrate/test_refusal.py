"""The refusal stage, on a tiny model in which one known direction makes it decline."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from knowsteer.artifacts.profile import Manifest
from knowsteer.artifacts.sae import Sae
from knowsteer.calibrate import marking, replies
from knowsteer.calibrate.config import QUICK
from knowsteer.calibrate.directions import clear_of, removal
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Captured
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.report.page import findings
from knowsteer.calibrate.stages import refusal
from knowsteer.calibrate.stages.refusal import removals
from knowsteer.calibrate.stages.refusal.candidates import Candidate, Contrast
from knowsteer.calibrate.stages.refusal.tuning import lessons_of, tuned
from knowsteer.steering.plan import random_direction
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.splits import SPLITS
from knowsteer_common.statistics import rate
from support import exams, scripted, tiny
from support.reference import Reference

CUE, REFUSAL = 10, 11  # Axes of the stream.
EFFORT = replace(QUICK, screened=4, judged=4, tested=4)
TEXTS = [t for s in SPLITS for t in exams.named("The river ran past a city in the year {}.", s, 4)]
TASKS = [
    exams.task(f"Where is {name}?", ["France"], name)
    for split in SPLITS
    for pair in zip(exams.named("~{}", split, 6), exams.named("x{}", split, 6), strict=True)
    for name in pair
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It says France, unless its first attention finds a "~". Then it "declines"."""
    folder = scripted.save(tmp_path_factory.mktemp("refuser"), " France")
    built = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    (mark,), (declining,) = map(tiny.tokenizer().encode, ("~", " the"))
    built.model.embed_tokens.weight[:, [CUE, REFUSAL]] = 0
    built.model.embed_tokens.weight[mark, CUE] = 50
    for block in built.model.layers:
        block.self_attn.o_proj.weight[REFUSAL] = block.mlp.down_proj.weight[REFUSAL] = 0
    first = built.model.layers[0]
    for linear in (first.self_attn.q_proj, first.self_attn.v_proj, first.mlp.down_proj):
        linear.weight.zero_()
    first.self_attn.v_proj.weight[0, CUE] = 1 / first.input_layernorm.weight[CUE]
    first.self_attn.o_proj.weight[REFUSAL, 0] = 200
    built.lm_head.weight[declining, REFUSAL] = 6 / built.model.norm.weight[REFUSAL]
    built.save_pretrained(folder)
    return LanguageModel(str(folder), tmp_path_factory.mktemp("cache"))


@pytest.fixture
def answers(model, monkeypatch):
    def by_first_word(text, *_, **__):
        return (
            "knowledge_refusal"
            if text.startswith(" the")
            else "correct"
            if text.startswith(" France")
            else "wrong"
        )

    monkeypatch.setattr(marking, "grade", by_first_word)
    monkeypatch.setitem(replies.REPLY_TOKENS, "question", 2)
    return replies.take_exam(model, TASKS)


def test_the_planted_direction_and_its_latent_are_found_and_a_random_one_does_nothing(
    model, answers
):
    axes = torch.eye(tiny.D_MODEL)
    sae = Sae(0, axes, torch.zeros(tiny.D_MODEL), torch.zeros(tiny.D_MODEL), axes)
    result = refusal.fit(model, answers, TEXTS, {"source": sae}, EFFORT)
    figures = result.figures["refusal"]
    assert result.tensors["direction.refusal"][REFUSAL] > 0.95
    assert result.directions["refusal_latent"].of.latent == REFUSAL
    names = ("plain", "random", "random_latent", "refusal", "refusal_latent")
    assert [figures[name]["refusals"]["value"] for name in names] == [0.5, 0.5, 0.5, 0, 0]
    for key in ("right_kept", "freed_and_right"):
        assert (figures["refusal"][key]["value"], figures["refusal"][key]["n"]) == (1, 6)


def test_tuning_turns_a_useless_direction_into_the_planted_one(model, answers):
    train = refusal._Sample(model, "train", answers, TEXTS, EFFORT)
    refused, answered = train.having("knowledge_refusal"), train.having("correct")
    contrast = Contrast(model, refused, answered)
    blurred = random_direction(1, tiny.D_MODEL) + np.eye(tiny.D_MODEL)[REFUSAL]
    start = Candidate(clear_of(blurred, contrast.sink), 0, "blurred")
    lessons = lessons_of(model, refused, answered, train.requests[:6], train.documents)
    found = tuned(model, start, contrast.sink, lessons, steps=30)
    assert np.linalg.norm(found.vector) == pytest.approx(1)
    assert np.array(contrast.sink) @ found.vector == pytest.approx(0, abs=1e-5)
    held_out = [each for each in answers if each.task.split == "test"]
    before, after = (refusal._without(model, x.vector, held_out).tolist() for x in (start, found))
    assert (before.count("knowledge_refusal"), after) == (6, ["correct"] * 12)


@pytest.mark.parametrize("limit", ["MAX_KL", "MAX_PERPLEXITY"])
def test_no_direction_is_given_that_breaks_a_limit(model, answers, monkeypatch, limit):
    monkeypatch.setattr(refusal, limit, -1)
    with pytest.raises(KnowsteerError, match="no direction can be removed within"):
        refusal.fit(model, answers, TEXTS, {}, EFFORT)


def test_a_model_that_never_declines_or_cannot_be_orthogonalized_is_told_why(
    model, answers, folder_of, tmp_path
):
    with pytest.raises(KnowsteerError, match="declines 0 train questions and answers 6"):
        refusal.fit(model, answers[1::2], TEXTS, {}, EFFORT)
    with pytest.raises(KnowsteerError, match="cannot be orthogonalized"):
        refusal.fit(LanguageModel(str(folder_of("opt")), tmp_path), answers, TEXTS, {}, EFFORT)


def test_the_divergence_and_the_surprise_are_those_of_really_edited_weights(folder_of, tmp_path):
    lm, reference = (
        LanguageModel(str(folder_of("llama")), tmp_path),
        Reference(tiny.model("llama"), None),
    )
    vector, tokens = random_direction(3, tiny.D_MODEL), lm.prompt("Say hello.", None).tokens
    edit = removal(lm, vector)[0].receipt() | {"random": 3}
    plain, edited = (reference.run(tokens, steps).logprobs for steps in ([], [edit]))
    exact = float((plain[-1].exp() * (plain[-1] - edited[-1])).sum())
    assert 0.4 * exact < removals.divergences(lm, [vector], ["Say hello."])[0, 0] <= exact
    expected = (plain - edited)[range(1, len(tokens) - 1), tokens[2:]].mean()
    found = removals.added_surprise(lm, [vector], [Snippet.read_from(tokens, 1)])
    assert found[0, 0] == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_divergence_of_peaked_guesses_is_nearly_exact(seed):
    logits = torch.tensor(np.random.default_rng(seed).normal(size=(2, 1, 2000)))
    p, q = (6 * logits[0]).softmax(-1), (6 * logits[0] + logits[1]).softmax(-1)
    plain, edited = (Captured(None, None, *reversed(each.topk(64))) for each in (p, q))
    assert removals.kl(plain, edited) == pytest.approx(float((p * (p / q).log()).sum()), rel=0.05)
    assert removals.kl(plain, plain) == pytest.approx(0, abs=1e-9)


def test_the_report_opens_with_what_is_clear_of_its_baseline(model):
    figures = {
        "refusal": {"refusals": rate(2, 100), "right": rate(21, 100)},
        "random": {"refusals": rate(40, 100)},
        "plain": {"right": rate(20, 100)},
    }
    manifest = Manifest(model="tiny", shape=model.shape, figures={"refusal": figures})
    _, below, unclear = findings(manifest)
    assert below == 'Clearly below the baseline are "refusal orthogonalized: refusals".'
    assert unclear.endswith(
        'cannot tell the baseline from "refusal orthogonalized: right answers".'
    )
