"""docs/guard-a-service.md, run as it is written: on a tiny model, and slowly on the real one."""

import json
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

from knowsteer_server import cli
from knowsteer_server.cli.flags import config_of
from knowsteer_server.config import ServerConfig
from support import scripted, servers, tiny
from support.answers import WORDS

DOCS = Path(__file__).parents[2] / "docs"
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (DOCS / "guard-a-service.md").read_text(), re.DOTALL)
N_ASKED = 81  # Before the labels are made.


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Runs the page on a model. Returns each output that the page shows, with the real one."""
    monkeypatch.chdir(tmp_path)
    Path("docs").symlink_to(DOCS)

    def follow(model, **given):
        names, outputs, url = {}, [], ""
        flags = [f"--served-model-name={cli.DEFAULT_MODEL}", "--dtype=float32"]
        with ExitStack() as running:
            for language, code in BLOCKS:
                words = shlex.split(code.replace("\\\n", ""))[3:] if language == "sh" else []
                if words[:1] == ["serve"]:
                    settings = config_of(ServerConfig, cli._parse(words))
                    settings = settings.model_dump(exclude_defaults=True) | given
                    running.close()
                    url = running.enter_context(servers.in_thread(model, flags=flags, **settings))
                    if "client" in names:  # Each server has a port of its own.
                        names["client"].base_url = f"{url}/v1"
                elif words:
                    assert not cli.main(words)
                elif language == "python":
                    if "verdicts.jsonl" in code:
                        servers.eventually(lambda: n_logged() == N_ASKED)
                    exec(code.replace("http://127.0.0.1:8000", url), names)
                else:
                    outputs.append((code, capsys.readouterr().out))
        return outputs

    return follow


def n_logged():
    return Path("verdicts.jsonl").read_bytes().count(b"\n")


def figures():
    return {row["name"]: row for row in json.loads(Path("check/summary.json").read_text())["rows"]}


def test_the_guide_runs_from_shadow_mode_to_enforcement(follow, tmp_path):
    model, folder = scripted.talker(WORDS), tmp_path / "model"
    model.config.max_position_embeddings = 2048  # This tokenizer needs many for the policy.
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    tiny.profile(model.config, str(folder)).save(folder / "profile")
    (_, risks), (_, fitted), (_, guarded) = follow(folder, profile=folder / "profile")
    assert re.match(r"\d\.\d\d \S", risks)
    assert "at least 30 right answers and 10 wrong" in fitted
    assert "Stopped:" in guarded
    assert figures()["claims"]["n"] == figures()["guard_answer/documents"]["fired_n"] == N_ASKED
    assert n_logged() == N_ASKED + 1


@pytest.mark.slow
def test_the_default_model_does_what_the_guide_says(follow):
    (shown, risks), (_, fitted), (stopped, guarded) = follow(cli.DEFAULT_MODEL)
    print(risks, fitted, guarded, sep="\n")
    assert risks[4:].splitlines()[:2] == shown[4:].splitlines()[:2]
    supported, invented, *_ = map(float, re.findall(r"^\d\.\d\d", risks, re.MULTILINE))
    assert supported < 0.4 < invented
    assert "--guard abstain --guard-on answer --max-risk" in fitted
    assert figures()["claims"]["auroc_low"] > 0.5
    assert guarded == stopped
