"""The folder of `--out`: what it may hold already, and writing a profile to it whole."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from knowsteer.artifacts.profile import Profile
from knowsteer.calibrate.config import CalibrationConfig
from knowsteer_common.errors import KnowsteerError, listing

Files = Mapping[str, bytes | Path]  # By name: a file's contents, or a folder to copy.
PROFILE = "profile.json"
# What calibration writes, and for each the entry that shows that it is not the user's own.
_WRITTEN = {
    "cache": "cache",
    "data": "cache",
    PROFILE: PROFILE,
    "tensors.safetensors": PROFILE,
    "charts.json": PROFILE,
    "report.html": "charts.json",
    "sae": "charts.json",
    "sae_unknown": "charts.json",
    "labels.json": "cache",
    "questions.jsonl": "labels.json",
}
_STAGED, _WHOLE = ".knowsteer-part", ".knowsteer-whole"


def claim(config: CalibrationConfig) -> None:
    """Refuses a folder in which anything of the user's could be lost."""
    out = config.out
    try:
        out.mkdir(parents=True, exist_ok=True)
        _move_in(out)
        names = {path.name for path in out.iterdir() if not path.name.startswith(".")}
        if PROFILE not in names:
            names -= {"cache", "data"} if "cache" in names else set()
        elif "charts.json" in names:  # A finished calibration, whose cache may have been deleted.
            names.add("cache")
        if others := {name for name in names if _WRITTEN.get(name) not in names}:
            raise KnowsteerError(
                f"{out} holds other files, such as {listing(sorted(others)[:3])}. "
                "Give --out a new folder, or that of an earlier calibration."
            )
        replaced = {(out / name).resolve() for name in _WRITTEN}
        for path in (path for paths in config.files.values() for path in paths):
            if path.resolve() in replaced:
                raise KnowsteerError(f"This run would replace {path}. Give --out another folder.")
        (out / "cache").mkdir(exist_ok=True)
    except OSError as error:
        raise KnowsteerError(f"Cannot write to {out}: {error.strerror}.") from None


def publish(out: Path, profile: Profile, files: Files) -> None:
    """Nothing in `out` changes until all is on the disk. A kill after that is mended by `claim`."""
    shutil.rmtree(staged := out / _STAGED, ignore_errors=True)
    profile.save(staged)
    for name, contents in files.items():
        if isinstance(contents, Path):
            shutil.copytree(contents, staged / name)
        else:
            (staged / name).write_bytes(contents)
    staged.rename(out / _WHOLE)
    _move_in(out)


def _move_in(out: Path) -> None:
    if (whole := out / _WHOLE).is_dir():
        for path in list(whole.iterdir()):
            if path.is_dir():
                shutil.rmtree(out / path.name, ignore_errors=True)
            path.replace(out / path.name)
        whole.rmdir()
