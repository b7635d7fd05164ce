import json

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from knowsteer.calibrate import grading, label, observe
from knowsteer.calibrate.data import Entity, read_entities
from knowsteer.calibrate.recognition import fit_recognition
from knowsteer.calibrate.statistics import Examples, auroc, fit_probe
from knowsteer.calibrate.subject import Passage, Subject
from knowsteer.errors import KnowsteerError
from knowsteer.plan import Action, random_direction
from knowsteer.profile import load_profile
from knowsteer.runtime.packed import PackedModel
from knowsteer_server.cli import main
from support import tiny
from support.reference import Reference

ROW = {
    "type": "city",
    "name": "Le Mans",
    "attributes": {"country": ["France"], "population": ["520000"]},
}


@pytest.mark.parametrize(
    ("attribute", "answer", "completion", "right"),
    [
        ("director", "Steven Spielberg", " the great steven spielberg.", True),
        ("director", "Steven Spielberg", " Steven", False),
        ("director", "Steven Spielberg", " Steven Soderbergh", False),
        ("release_year", "1975", " June 20, 1977", True),
        ("release_year", "1975", " 1978", False),
        ("publication_year", "1975", " 1976", False),
        ("population", "520000", " about 500,000 people", True),
        ("coordinates", "45.76, -4.84", " 45.7 N, 4.8 W", True),
        ("coordinates", "45.76, -4.84", " 45.7 N, 45.7 W", False),
    ],
)
def test_grading(attribute, answer, completion, right):
    assert grading.is_right(attribute, [answer], completion) is right


@pytest.mark.parametrize(
    ("attribute", "answer", "text", "verdict"),
    [
        ("population", "52", " 52", None),  # It may go on to 520.
        ("population", "52", " 52.", True),
        ("population", "52", " 520.", False),
        ("director", "Steven Spielberg", " none other than Ste", None),
        ("director", "Steven Spielberg", " none other than Alf", False),
    ],
)
def test_an_unfinished_sample_is_settled_only_when_it_cannot_change(
    attribute, answer, text, verdict
):
    assert grading.settle(attribute, [answer], text, 4, ended=False) is verdict


def test_an_entity_file_as_people_save_it(tmp_path):
    messy = {
        "Type": "City ",
        "NAME": " Le\xa0Mans",
        "Attributes": {"Country": "France", "population": 520000},
    }
    path = tmp_path / "entities.jsonl"
    path.write_text(
        f"\n{json.dumps(messy)}\r\n\r\n{json.dumps(ROW | {'name': 'LE MANS'})}", "utf-8-sig"
    )
    assert read_entities([path], 10) == [Entity(**ROW)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no rows"),
        (b"type,name\n", "line 1.*one JSON object"),
        (b'\n{"type": "city"}', "line 2: name"),
        (json.dumps(ROW).encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_entity_file_names_the_cause(tmp_path, content, words):
    (tmp_path / "e").write_bytes(content)
    with pytest.raises(KnowsteerError, match=words):
        read_entities([tmp_path / "e"], 10)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_shared_prefixes_change_no_activation_and_no_answer(folder_of, tmp_path, family):
    subject, reference = (
        Subject(str(folder_of(family)), tmp_path),
        Reference(tiny.model(family), None),
    )
    texts = ("Who directed Jaws?", "Where is Jaws?", "Who directed Jaws?", "Jaws")
    prompts = [subject.prompt(text, "Jaws", "Be brief.").tokens for text in texts]
    passages = [Passage(tokens, [len(tokens) - 9, len(tokens) - 1]) for tokens in prompts]
    for passage, (stream, _) in zip(passages, subject.read("", passages, [0, 2]), strict=True):
        expected = torch.stack(reference.run(passage.tokens).streams)[[0, 2]][:, passage.positions]
        torch.testing.assert_close(stream, expected, atol=1e-3, rtol=1e-3)

    vectors = [random_direction(seed, tiny.D_MODEL) for seed in range(len(prompts))]
    actions = [
        Action({"random": i}, "add", v, 6.0, (0,), 20 - i, 22) for i, v in enumerate(vectors)
    ]
    answers = subject.answer("", [(p, [a]) for p, a in zip(prompts, actions, strict=True)], 5)
    assert answers == [
        reference.greedy(p, [a.receipt()], 5) for p, a in zip(prompts, actions, strict=True)
    ]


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
    assert {(e.entity.name[1], e.known) for e in labelled} == {("0", False), ("2", True)}
    assert [e.split for e in labelled if e.known] == ["train"] * 5 + ["validation"] + ["test"] * 4


def test_a_probe_finds_the_layer_that_holds_the_signal_and_gives_chances():
    rng = np.random.default_rng(0)
    layers = rng.normal(size=(3, 4000, 8))
    truth = 1 / (1 + np.exp(1 - 2 * layers[1, :, 0]))
    examples = Examples(
        rng.random(4000) < truth, np.array(["train", "validation"] * 2000), layers.__getitem__
    )
    fitted = fit_probe("it", examples, 3)
    assert fitted.index == 1
    assert np.abs(fitted.chance(layers[1]) - truth).mean() < 0.03


def test_recognition_recovers_a_planted_signal_and_is_quiet_elsewhere(folder_of, tmp_path):
    subject, attributes = Subject(str(folder_of("llama")), tmp_path), {"a": "x", "b": "x"}
    entities = [
        label.Labelled(
            Entity(type="city", name=f"N{i}", attributes=attributes),
            ["a"],
            known,
            label.split_of(i, 200),
        )
        for i, known in enumerate((np.random.default_rng(0).random(200) < 0.5).tolist())
    ]
    observed = observe.on_questions(subject, observe.ask(subject, entities, rounds=1))
    for each in observed:
        each.at(each.asked.name_end)[1, :8] += 100
        each.at(each.asked.name_end)[2, 8:16] += 100 * each.asked.about.known
    part = fit_recognition(observed, [0, 1, 2])
    figures = part.figures["recognition"]
    assert [probe.layer for probe in part.readouts["unknown"].probes] == [1, 2]
    assert figures["in_question"]["known_auroc"]["value"] == 1
    assert figures["in_question"]["unknown_auroc_within_type"]["value"] == 1
    loud = {kind: figure["value"] for kind, figure in figures["over_half"].items()}
    assert loud == {"name_ends": 1, "inside_names": 0, "other_tokens": 0}


def test_auroc_equals_scikit_learns_with_ties():
    rng = np.random.default_rng(0)
    labels = rng.random(300) < 0.3
    scores = rng.integers(0, 5, 300) + labels
    ours = auroc(labels, scores, np.arange(300))
    assert ours["value"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-3)
    assert ours["interval"][0] < ours["value"] < ours["interval"][1]


def test_auroc_within_strata_ignores_what_only_tells_strata_apart():
    labels, strata = np.array([1, 1, 1, 0, 1, 0, 0, 0], bool), np.repeat([0, 1], 4)
    assert auroc(labels, -strata, np.arange(8))["value"] == 0.75
    assert auroc(labels, -strata, np.arange(8), strata)["value"] == 0.5


def test_the_command_writes_a_profile_and_a_rerun_needs_no_model(folder_of, tmp_path, monkeypatch):
    """A random model knows nothing and is never sure, so the labelling rules are stand-ins."""
    monkeypatch.setattr(grading, "settle", lambda _a, answers, *_, **__: answers == ["right"])
    monkeypatch.setattr("knowsteer.calibrate.epistemic.UNSURE", 5.15)
    monkeypatch.setattr("knowsteer.calibrate.epistemic.SURE", 5.15)
    rows = [
        {
            "type": "city",
            "name": f"N{i} {end}",
            "attributes": {"a": answer, "b": answer},
        }
        for end, answer in (("Paris", "right"), ("Zq", "no"))
        for i in range(20)
    ]
    (tmp_path / "entities").write_text("\n".join(map(json.dumps, rows)))
    documents = [
        {"text": f"In {i} the river ran past Paris, and a song was written."} for i in range(20)
    ]
    (tmp_path / "text").write_text("\n".join(map(json.dumps, documents)))
    command = ["calibrate", str(folder_of("llama")), f"--reference={folder_of('mistral')}"]
    command += [f"--{name}={tmp_path / name}" for name in ("entities", "text", "out")]

    main(command)
    first = load_profile(tmp_path / "out").manifest
    assert (first.directions.keys(), first.readouts.keys()) == (
        {"known", "unknown"},
        {"known", "unknown", "epistemic"},
    )
    monkeypatch.delattr(PackedModel, "forward")
    main(command)
    assert load_profile(tmp_path / "out").manifest == first
