"""Single stages, where the right answer is known by construction."""

import numpy as np
import pytest
import torch

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import Manifest, Profile, SaeRows
from knowsteer.calibrate.collect.activations import Activations, entity_prompts, on_questions
from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.engine import Capture
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.data import prompts
from knowsteer.calibrate.data.labelled import Labelled
from knowsteer.calibrate.stages import recognition
from knowsteer.calibrate.stages.result import StageResult, pruned
from knowsteer.studies import band
from knowsteer_common import wording
from knowsteer_common.entities import Entity
from knowsteer_common.questions import Question
from knowsteer_common.splits import split_of
from support import tiny


def cities(count):
    return [
        Labelled(
            Entity(type="city", name=f"N{i}", attributes={"a": "x", "b": "x"}),
            ["a"],
            known,
            split_of(i, count),
        )
        for i, known in enumerate((np.random.default_rng(0).random(count) < 0.5).tolist())
    ]


def test_recognition_recovers_a_planted_signal_and_is_quiet_elsewhere(folder_of, tmp_path):
    lm = LanguageModel(str(folder_of("llama")), tmp_path)
    observed = on_questions(lm, entity_prompts(lm, cities(200)))
    for each in observed:
        each.at(1, each.asked.prompt.name_end)[:8] += 100
        each.at(2, each.asked.prompt.name_end)[8:16] += 100 * each.asked.about.known
    empty = Catalog(Profile(Manifest(model="tiny", shape=lm.shape), {}))
    part = recognition.fit(observed, [], [0, 1, 2], empty)
    figures = part.figures["recognition"]
    assert [probe.layer for probe in part.readouts["unknown"].probes] == [1, 2]
    assert figures["in_question"]["known_auroc"]["value"] == 1
    assert figures["in_question"]["unknown_auroc_within_type"]["value"] == 1
    loud = {kind: figure["value"] for kind, figure in figures["over_half"].items()}
    assert loud == {"name_ends": 1, "inside_names": 0, "other_tokens": 0}


@pytest.mark.parametrize("attribute", [*wording._WORDINGS, "any_other"])
def test_no_two_splits_share_a_wording(attribute):
    forms = [
        f for split in ("train", "validation", "test") for f in prompts.forms(attribute, split)
    ]
    assert len(set(forms)) == len(forms)


def test_a_subject_has_one_split_across_entities_and_question_files():
    names = ["n9", "Other", "N0", "other"]
    own = [Question(question=f"Q{i}", answers=["x"], entity=name) for i, name in enumerate(names)]
    splits = [each.split for each in prompts.file_items(own, cities(10))]
    assert splits == ["test", "validation", "train", "validation"]


def test_the_band_and_the_gap():
    own, theirs = torch.tensor(
        [[1.9, 0.1], [2.0, 0.1], [2.5, 0.3], [2.5, 2.45], [2.5, 1.0], [3.0, 3.0]]
    ).T
    streams = {0: torch.arange(6.0)[:, None]}
    document = Activations(
        Passage([0] * 7, [*range(1, 7)]), "test", [], streams, own, None, Capture(None, theirs)
    )
    for gap, rows, labels in ((True, [1, 3], [1, 0]), (False, [1, 2, 3, 4], [1, 1, 0, 0])):
        task = band.in_band([document] * 2, gap=gap)
        assert task.tokens.features(0)[:, 0].tolist() == rows * 2
        assert task.labels.tolist() == labels * 2


def test_a_new_sae_takes_with_it_what_stood_on_the_old_one():
    before, rows = tiny.profile(tiny.model("llama").config), {"layer": 1, "n_latents": 48}
    part = StageResult(saes={"profile:1": SaeRows(**rows, latents=[3], source="release:id")})
    after = pruned(part.added_to(before))
    assert before.manifest.directions.keys() - after.manifest.directions.keys() == {
        "unknown_latent"
    }
    assert before.manifest.readouts.keys() - after.manifest.readouts.keys() == {
        "unknown_latent",
        "gated",
    }
    assert not after.manifest.saes
    assert not any(name.startswith("sae.") for name in after.tensors)
