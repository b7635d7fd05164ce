"""Single stages, where the right answer is known by construction."""

from dataclasses import replace

import torch

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import Manifest, Profile, SaeRows
from knowsteer.calibrate import exam
from knowsteer.calibrate.activations import Activations, on_prompts
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Captured
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.stages import recognition
from knowsteer.calibrate.stages.epistemic import band
from knowsteer.calibrate.stages.stage import StageResult, pruned
from knowsteer_common.entities import Entity
from support import tiny


def test_recognition_recovers_a_planted_signal_and_is_quiet_elsewhere(folder_of, tmp_path):
    lm = LanguageModel(str(folder_of("llama")), tmp_path)
    cities = [
        Entity(type="city", name=f"N{i}", attributes={"a": "x", "b": "x"}) for i in range(200)
    ]
    tasks = [
        replace(exam.on_attribute(city, "a"), known=i % 2 == 0) for i, city in enumerate(cities)
    ]
    for each in (observed := on_prompts(lm, tasks)):
        each.onward(1, each.prompt.name_end)[0, :8] += 100
        each.onward(2, each.prompt.name_end)[0, 8:16] += 100 * each.task.known
    empty = Catalog(Profile(Manifest(model="tiny", shape=lm.shape), {}))
    part = recognition.fit(observed, [], empty, lm.name_length)
    figures = part.figures["recognition"]
    assert [probe.layer for probe in part.readouts["unknown"].probes] == [1, 2]
    assert figures["in_question"]["known_auroc"]["value"] == 1
    assert figures["in_question"]["unknown_auroc_within_type"]["value"] == 1
    loud = {kind: figure["value"] for kind, figure in figures["over_half"].items()}
    assert loud == {"name_ends": 1, "inside_names": 0, "other_tokens": 0}


def test_the_band_and_the_gap():
    own, theirs = torch.tensor(
        [[1.9, 0.1], [2.0, 0.1], [2.5, 0.3], [2.5, 2.45], [2.5, 1.0], [3.0, 3.0]]
    ).T
    streams = {0: torch.arange(6.0)[:, None]}
    document = Activations(
        Snippet([0] * 7, [*range(1, 7)]), 0, [], streams, own, Captured(None, theirs)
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
