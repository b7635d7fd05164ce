"""docs/workbench.md, run as it is written but on a tiny model."""

import json
import re
import shlex
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from knowsteer.artifacts.profile import load_profile
from knowsteer_server.cli import DEFAULT_MODEL, main
from support import servers

PAGE = Path(__file__).parents[2] / "docs" / "workbench.md"
FEWER_LAYERS = {"layer=21": "layer=1", "--layers 18 21": "--layers 0 1", "@8-24": "@1-2"}


def test_the_example_runs_from_the_search_to_the_checkpoint(folder_of, tmp_path, monkeypatch):
    folder, names = folder_of("llama"), {}
    monkeypatch.chdir(tmp_path)
    with servers.in_thread(folder, profile=folder / "profile", enable_research_api=True) as url:
        page = PAGE.read_text("utf-8").replace("\\\n", "")
        changes = FEWER_LAYERS | {"http://127.0.0.1:8000": url, DEFAULT_MODEL: str(folder)}
        for written, tiny in changes.items():
            assert written in page
            page = page.replace(written, tiny)
        for language, code in re.findall(r"```(python|sh)\n(.*?)```", page, re.DOTALL):
            if language == "python":
                exec(code, names)
            else:
                assert not main(shlex.split(code.removeprefix("uv run knowsteer")))

    assert names["item"]["alpha"] > 0
    rows = json.loads(Path("sweep/summary.json").read_text())["rows"]
    assert {"unfamiliar@0.5:layer0", "unfamiliar@1:layer1"} < {row["name"] for row in rows}
    direction = torch.tensor(load_profile(Path("my-profile")).vector("unfamiliar"))
    blocks = AutoModelForCausalLM.from_pretrained("edited").model.layers
    writes = [float((direction @ each.mlp.down_proj.weight.detach()).norm()) for each in blocks]
    assert writes[0] > 0.1
    assert max(writes[1:]) < 1e-4
