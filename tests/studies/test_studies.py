"""Each study, as a command, on a model whose one circuit was wired by hand."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from knowsteer.calibrate.config import CalibrationConfig
from knowsteer.calibrate.labels import Labelled
from knowsteer.studies import patching
from knowsteer.studies.lab import Lab
from knowsteer.studies.pushes import Trial, pushes_of
from knowsteer_common.entities import Entity
from knowsteer_server import cli
from support import tiny, wired
from support.reference import Reference


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return wired.save(tmp_path_factory.mktemp("wired"))


@pytest.fixture
def study(model, tmp_path):
    def run(name, *flags, on=model):
        where = [] if name == "synthetic" else [str(on), f"--profile={on / 'profile'}"]
        cli.main(["study", name, *where, f"--out={tmp_path}", *flags])
        assert ElementTree.parse(tmp_path / f"{name}.svg").getroot().tag.endswith("svg")
        written = json.loads((tmp_path / f"{name}.json").read_text())
        return written["figures"], written["charts"]

    return run


def test_patching_finds_the_name_then_the_head_then_the_last_token(study):
    figures, (places, heads) = study("patching", "--count=6")
    expected = [[0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    assert np.array(places["values"]) == pytest.approx(np.array(expected), abs=0.01)
    assert np.array(heads["values"]) == pytest.approx(np.array([[0, 0], [0, 0], [0, 1]]), abs=0.01)
    best = figures["heads"][0]
    assert (best["layer"], best["head"], best["recovery"]["n"]) == (2, 1, 6)
    assert all(each["tokens"][0] == each["answer"] for each in best["promotes"])


def test_attention_follows_fame_and_beats_every_control(study):
    figures, _ = study("attention")
    best = figures["heads"][0]
    assert (best["layer"], best["head"]) == (2, 1)
    assert best["known"]["value"] > 0.9 > 0.01 > best["unknown"]["value"]
    for kind, sign, first in (("known", -1, 3), ("unknown", 1, 0)):
        _, *latents = steered = figures[f"steering_{kind}_names"]
        assert latents == [f"profile:0/{first + rank}" for rank in range(3)]
        for name in latents:
            assert sign * steered[name]["change"]["value"] > 0.2  # Of the two heads above.
            assert steered[name]["random latents"]["change"]["value"] == pytest.approx(0, abs=0.01)
            assert [steered[name][f"random {c}"]["beaten"] for c in ("latents", "vectors")] == [
                10,
                10,
            ]


def test_self_knowledge_follows_the_steering(study):
    figures, _ = study("self-knowledge")
    assert figures["known_names"]["plain"]["value"] > 1 > figures["unknown_names"]["plain"]["value"]
    for kind, sign in (("known", -1), ("unknown", 1)):
        for each in figures[f"{kind}_names"]["steered"].values():
            assert (
                sign * each["change"]["value"] > 1 > abs(each["random vectors"]["change"]["value"])
            )


def test_the_entropy_gap_opens_where_the_reference_knows_more(study, tmp_path):
    surer = wired.save(tmp_path / "surer", sureness=5)
    figures, (text,) = study("entropy-gap", f"--reference={surer}", "--prompt=The city Big3 Land3")
    assert [value > 0.2 for value in text["values"]] == [False, False, False, True]
    assert figures["widest"][0]["guesses"][0]["token"] == "Land3"


@pytest.mark.parametrize("copies", [False, True])
def test_iclt_tells_a_model_that_copies_hints(study, tmp_path, copies):
    model = wired.save(tmp_path / "model", sureness=3, copies=copies)
    figures, _ = study("iclt", "--prompt=The country is", on=model)
    countries = [each for each in figures["candidates"] if each["token"] in wired.COUNTRIES]
    assert [each["after"] > 0.9 > each["before"] for each in countries] == [copies] * 8
    assert (figures["score"] < 0.1 < figures["entropy"]) == copies


def test_keen_ranks_finds_the_tokens_that_carry_fame(study):
    figures, _ = study("keen-ranks")
    for sign, words in (("positive", wired.PRAISE), ("negative", wired.DOUBT)):
        assert len({*figures["tokens"][sign]} & {*words}) >= 20
    differences = figures["median_rank_difference"]
    assert differences["well_known"]["value"] > 150 > -150 > differences["unknown"]["value"]
    assert all(each["value"] > 0.95 for each in figures["pearson"].values())


@pytest.mark.slow
def test_the_toy_model_copies_only_epistemic_hints(study):
    figures, _ = study("synthetic", "--steps=800")
    assert figures["epistemic"]["the same question"]["value"] > 0.8
    for hint in figures["aleatoric"].values():
        assert hint["value"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("entropy-gap", "Give --reference"),
        ("iclt --prompt=", "takes 1 to"),
        ("attention --count=1", "needs 3 known"),
        ("patching --entities=missing.jsonl", "missing.jsonl"),
    ],
)
def test_what_a_study_lacks_is_named(study, line, words):
    with pytest.raises(SystemExit, match=words):
        study(*line.split())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_attention_and_patching_match_transformers_on_every_family(family, folder_of, tmp_path):
    folder, plain = folder_of(family), tiny.model(family)
    lab = Lab(str(folder), str(folder / "profile"), CalibrationConfig(out=tmp_path))
    entity = Entity(type="movie", name="Jaws", attributes={"cast": ["Roy"], "pages": ["1"]})
    lab.labelled = [Labelled(entity, ["cast"], True, "test")]
    prompt, _ = lab.cloze(entity)
    tokens, at, pushes = prompt.tokens, prompt.name_end, pushes_of(lab, "known", 1, None)
    attentions = plain(torch.tensor([tokens]), output_attentions=True).attentions
    paid = Trial(lab, [prompt], pushes, lambda _, paid: paid).plain[0]
    assert paid == pytest.approx(torch.stack(attentions)[:, 0, :, -1, at].numpy(), abs=1e-4)

    trial = Trial(lab, [prompt], pushes, lambda logits, _: logits.log_softmax(-1))
    step = {
        "direction": "known",
        "op": "add",
        "alpha": 4,
        "layers": [0],
        "start": at,
        "end": at + 1,
    }
    expected = Reference(plain, lab.catalog.profile).run(tokens, [step]).logprobs[-1]
    assert (trial.plain + trial.change(pushes["known"].item))[0] == pytest.approx(
        expected.numpy(), abs=2e-3
    )

    pair = patching._Pair(tokens, [*tokens[:at], 9, *tokens[at + 1 :]], at, [5, 6])
    gap, places, heads = patching._patched(lab, pair)
    assert (places[-1], places[0]) == pytest.approx((gap, 0), abs=1e-3)
    assert np.abs(heads).max() > 1e-3
    assert len(patching._promoted(lab, pair, 1, 0)["tokens"]) == 10
