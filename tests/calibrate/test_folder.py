"""What `--out` may hold, and that a profile is written whole or not at all."""

from pathlib import Path

import pytest

from knowsteer.artifacts.profile import Profile, load_profile
from knowsteer.calibrate import folder
from knowsteer.calibrate.config import CalibrationConfig
from knowsteer_common.errors import KnowsteerError
from support import tiny


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}


@pytest.fixture
def profiles():
    old = tiny.profile(tiny.model("llama").config, "old")
    tensors = {name: 2 * values for name, values in old.tensors.items()}
    return old, Profile(old.manifest.model_copy(update={"model": "new"}), tensors)


@pytest.mark.parametrize(
    "names",
    [
        ["questions.jsonl"],
        ["data/mine.csv"],
        ["cache/x", "report.html"],
        ["cache/x", "labels.json", "questions.jsonl"],
        ["profile.json", "questions.jsonl"],
        ["profile.json", "sae/mine"],
        ["profile.json", "charts.json", "notes.txt"],
    ],
)
def test_a_folder_with_the_users_own_files_is_refused_and_left_alone(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(KnowsteerError, match="holds other files"):
        folder.claim(CalibrationConfig(out=tmp_path))
    assert sorted(tmp_path.rglob("*")) == before


def test_a_full_disk_leaves_the_earlier_profile_as_it_was(tmp_path, profiles, monkeypatch):
    folder.claim(CalibrationConfig(out=tmp_path))
    folder.publish(tmp_path, profiles[0], {"charts.json": b"old"})
    before, write = contents(tmp_path), Path.write_bytes

    def full(path, data):
        if path.name == "charts.json":
            raise OSError(28, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match="No space"):
        folder.publish(tmp_path, profiles[1], {"charts.json": b"new"})
    folder.claim(CalibrationConfig(out=tmp_path))
    assert contents(tmp_path) == before


def test_a_kill_between_two_files_is_mended_by_the_next_run(tmp_path, profiles, monkeypatch):
    folder.claim(CalibrationConfig(out=tmp_path))
    replace = Path.replace

    def dying(path, target):
        replace(path, target)
        if target.parent == tmp_path:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying)
        with pytest.raises(KeyboardInterrupt):
            folder.publish(tmp_path, profiles[1], {"charts.json": b"new"})
    assert len(contents(tmp_path)) == 1
    folder.claim(CalibrationConfig(out=tmp_path))
    assert (load_profile(tmp_path).manifest.model, contents(tmp_path)["charts.json"]) == (
        "new",
        b"new",
    )
