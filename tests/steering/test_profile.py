import errno
import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.numpy

from knowsteer.artifacts.catalog import Catalog, saes_of
from knowsteer.artifacts.profile import BUNDLED, FORMAT_VERSION, Profile, find_profile, load_profile
from knowsteer.models.shape import ModelShape
from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.features import FEATURES, Context, Probed, of_evidence
from knowsteer.scoring.spans import Span
from knowsteer.steering.plan import resolve
from knowsteer.steering.prompt import Layout
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.spec import Item

# One profile for each format that was ever released. They must open for good, so never edit them.
STORED = Path(__file__).parent / "stored_profiles"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / f"format-{FORMAT_VERSION}", tmp_path / "profile")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_profile_opens_whole(version):
    folder = STORED / f"format-{version}"
    profile = load_profile(folder)
    opened = profile.manifest.model_dump(exclude_unset=True)
    assert opened == json.loads((folder / "profile.json").read_bytes())
    assert profile.tensor_shapes().keys() == profile.tensors.keys()
    assert np.linalg.norm(profile.vector("unknown")) == pytest.approx(1)


def test_a_profile_is_the_same_after_saving(folder, tmp_path):
    original = load_profile(folder)
    original.save(tmp_path / "copy")
    copy = load_profile(tmp_path / "copy")
    assert copy.manifest == original.manifest
    np.testing.assert_equal(copy.tensors, original.tensors)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade knowsteer"),
        ({"format_version": None}, "not a profile"),
        ({"directions": {"other": {"layer": 0}}}, "direction.other"),
        ({"directions": {"known": {"layer": 9}}}, "layer 9"),
        ({"directions": {"known": {"layer": 0, "activation": 2.0}}}, "no latent"),
        ({"saes": {}}, "profile:1/3, which `saes` does not list"),
        ({"saes": {"profile:1": {"layer": 1, "n_latents": 48, "latents": [3]}}}, "1 by 64"),
        ({"direction": {}}, "unknown key 'direction'"),
    ],
)
def test_a_bad_manifest_gives_its_cause(folder, change, words):
    path = folder / "profile.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(KnowsteerError, match=words):
        load_profile(folder)


@pytest.mark.parametrize("name", ["profile.json", "tensors.safetensors"])
def test_a_truncated_file_gives_its_cause(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(KnowsteerError, match="Copy it again"):
        load_profile(folder)


@pytest.mark.parametrize("n_bytes", [64, 1000, 4096])
@pytest.mark.parametrize(
    "source", [STORED / "format-4", STORED / "format-5", BUNDLED / "smollm2-360m-instruct"]
)
def test_a_zeroed_tail_is_refused(tmp_path, source, n_bytes):
    folder = shutil.copytree(source, tmp_path / "copy")
    path = folder / "tensors.safetensors"
    path.write_bytes(path.read_bytes()[:-n_bytes] + bytes(n_bytes))
    with pytest.raises(KnowsteerError, match="Copy it again"):
        load_profile(folder)


def test_one_changed_bit_is_refused_and_a_sparse_vector_is_not(folder):
    profile, path = load_profile(folder), folder / "tensors.safetensors"
    tensors = profile.tensors | {"zz": np.eye(64, dtype=np.float32)[3]}
    path.write_bytes(safetensors.numpy.save(tensors))
    load_profile(folder).save(folder)
    data = bytearray(path.read_bytes())
    data[-2000] ^= 1
    path.write_bytes(data)
    with pytest.raises(KnowsteerError, match="checksum"):
        load_profile(folder)


def test_a_direction_of_zeros_is_refused(folder):
    profile = load_profile(folder)
    with pytest.raises(KnowsteerError, match=r"direction\.known.* all zeros"):
        Profile(profile.manifest, profile.tensors | {"direction.known": np.zeros(64)})


@pytest.mark.parametrize("feature", ["suprise", "answer_surprise"])
def test_a_feature_that_its_head_never_gets_is_refused(folder, feature):
    path = folder / "profile.json"
    data = json.loads(path.read_text())
    data["claims"]["claim"]["weights"][feature] = 1.0
    path.write_text(json.dumps(data))
    with pytest.raises(KnowsteerError, match=f"'claim' weighs {feature},"):
        load_profile(folder)


def test_the_listed_features_are_those_that_are_made():
    read = Probed(*[1.0] * len(Probed._fields))
    context = Context(Evidence.of_text("It is made in Leeds. Where is it made?"), read, True)
    assert of_evidence(context.evidence, 1.0).keys() == FEATURES["sentences"]["grounded"]
    assert context.of_prompt.keys() == FEATURES["claims"]["answerable"]
    assert context.of_claim("York", Span(0, 4, "name"), []).keys() == FEATURES["claims"]["claim"]
    assert context.of_answer("York", [], []).keys() == FEATURES["claims"]["answer"]


def test_a_full_disk_leaves_the_earlier_profile_whole(folder, monkeypatch):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    full = [None, OSError(errno.ENOSPC, "No space left on device")]
    monkeypatch.setattr(os, "fsync", Mock(side_effect=full))
    with pytest.raises(OSError, match="No space"):
        load_profile(STORED / "format-1").save(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_profile_is_checked_against_the_model(folder, tmp_path, caplog):
    shape = load_profile(folder).manifest.shape
    with pytest.raises(KnowsteerError, match="fitted on tiny"):
        find_profile("tiny", shape.model_copy(update={"n_layers": 4}), folder)
    for copy in ("org/tiny-AWQ", str(tmp_path)):
        assert find_profile(copy, shape, folder).manifest.model == "tiny"
        assert f"only if {copy} has the same weights" in caplog.text


def test_a_bundled_profile_is_picked_by_name():
    shape = ModelShape(model_type="llama", n_layers=32, d_model=960)
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    for wanted in (None, name, "smollm2-360m-instruct"):
        assert {"known", "unknown", "epistemic"} <= find_profile(
            name, shape, wanted
        ).manifest.readouts.keys()
    assert not find_profile("HuggingFaceTB/SmolLM2-360M", shape).manifest.readouts
    with pytest.raises(KnowsteerError, match=r"Bundled profiles: gemma.*smollm2"):
        find_profile(name, shape, "nope")


def test_a_latents_dose_can_be_a_multiple_of_its_decoder_row():
    profile = load_profile(STORED / "format-5")
    catalog = Catalog(profile, saes_of(profile))
    (action,) = resolve([Item(direction="published", strength=2.0)], catalog, Layout(3, 2))
    row = profile.tensors["sae.profile:1.decoder"][0]
    assert abs(np.linalg.norm(row) - 1) > 0.1
    np.testing.assert_allclose(action.size * action.vector, 2 * 20 * row, rtol=1e-5)
    llama = load_profile(BUNDLED / "llama-3.1-8b-instruct").manifest.directions
    assert (llama["known"].activation, llama["unknown"].activation) == (15, 20)


def test_the_second_model_has_a_profile_for_answers_without_thinking():
    shape = ModelShape(model_type="smollm3", n_layers=36, d_model=2048)
    manifest = find_profile("HuggingFaceTB/SmolLM3-3B", shape).manifest
    assert {"known", "unknown", "keen", "risk"} <= manifest.readouts.keys()
    assert manifest.claims
    assert manifest.sentences
    assert manifest.thresholds.keys() == {"risk", "claims", "documents"}
    assert manifest.provenance["chat_template_kwargs"] == {"enable_thinking": False}
    assert not find_profile("HuggingFaceTB/SmolLM3-3B-Base", shape).manifest.readouts
