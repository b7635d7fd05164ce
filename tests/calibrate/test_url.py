"""`knowsteer calibrate --url`, against the embedded engine. The model is test_command.py's."""

import shutil
import threading
from contextlib import ExitStack
from dataclasses import replace

import httpx
import numpy as np
import pytest

from knowsteer.artifacts.profile import load_profile
from knowsteer.calibrate import config
from knowsteer.calibrate.engine import local, remote
from knowsteer.calibrate.engine.remote import RemoteEngine
from knowsteer_client import client
from knowsteer_server.cli import main
from support import scripted, servers, tiny
from support.served import close

KEY = "a-key"
STAGES = ["--stages", "dose", "recognition", "keen"]
SMALL = {"screened": 1, "finalists": 2, "judged": 2, "tested": 2, "max_documents": 10}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"), " France")


@pytest.fixture(scope="module")
def calibrate(tmp_path_factory):
    folder, ends = tmp_path_factory.mktemp("data"), {"Paris": "France", "Zq": "Spain"}
    rows = [f"city,N{i} {end},{x},{x}" for i in range(10) for end, x in ends.items()]
    (folder / "entities.csv").write_text("\n".join(["type,name,a,b", *rows]))
    texts = [f"the river ran past Mans in the year {i}" for i in range(10)]
    (folder / "text.csv").write_text("\n".join(["text", *texts]))

    def run(out, *flags):
        files = [f"--entities={folder}/entities.csv", f"--text={folder}/text.csv"]
        main(["calibrate", *map(str, flags), *files, f"--out={out}", "--quick"])
        return load_profile(out)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("knowsteer.calibrate.config.QUICK", replace(config.QUICK, **SMALL))
        patch.setattr("knowsteer.calibrate.pipeline.estimate", lambda *_: "")
        patch.setattr("knowsteer_common.statistics._RESAMPLES", 5)
        patch.setenv("KNOWSTEER_API_KEY", KEY)
        yield run


class Restartable(ExitStack):
    """A server that comes back on the same port."""

    def __init__(self, model, monkeypatch):
        super().__init__()
        self.model, port = model, servers.free_port()
        monkeypatch.setattr(servers, "free_port", lambda: port)

    def start(self, **settings):
        self.close()
        settings = {"enable_research_api": True, "api_keys": [KEY]} | settings
        return self.enter_context(servers.in_thread(self.model, **settings))


@pytest.fixture
def serving(model, monkeypatch):
    with Restartable(model, monkeypatch) as restartable:
        yield restartable


def test_through_two_restarts_the_profile_is_the_one_made_in_process(
    calibrate, model, serving, tmp_path, monkeypatch
):
    own = calibrate(tmp_path / "own", model, *STAGES)
    monkeypatch.delattr(local, "load_model")
    url, post, sent = serving.start(), RemoteEngine.post, []

    def failing(self, path, bodies):
        sent.append(bodies)
        if len(sent) in (3, 6):
            serving.close()
        if len(sent) == 3:  # It comes back the first time, and is given up on the second.
            threading.Timer(0.2, serving.start).start()
        monkeypatch.setattr(remote, "PATIENCE", 60 * (len(sent) != 6))
        return post(self, path, bodies)

    monkeypatch.setattr(RemoteEngine, "post", failing)
    monkeypatch.setattr(client, "PAUSE", 0.05)
    with pytest.raises(SystemExit, match="No answer from"):
        calibrate(tmp_path / "served", f"--url={url}", *STAGES)
    assert len(sent) == 6

    served = calibrate(tmp_path / "served", f"--url={serving.start()}/v1/", *STAGES)
    assert sent[1] not in sent[6:]  # The labels.
    assert served.manifest.readouts.keys() == {"known", "unknown", "keen"}
    assert close(served.manifest.model_dump(), own.manifest.model_dump())
    for name, tensor in own.tensors.items():
        assert np.linalg.norm(served.tensors[name] - tensor) < 2e-3 * np.linalg.norm(tensor), name
    assert KEY not in (tmp_path / "served" / "profile.json").read_text()


def test_what_needs_the_weights_is_skipped_with_the_reason(
    calibrate, serving, tmp_path, monkeypatch
):
    thorough = replace(config.QUICK, thorough=True)
    monkeypatch.setattr(config, "QUICK", thorough)
    figures = calibrate(tmp_path, f"--url={serving.start()}", "--stages=keen").manifest.figures
    assert figures["keen"]["pearson"]["n"] > 0
    assert figures["keen"]["paper_template"].keys() == {"skipped"}
    assert "which a server does not give" in (tmp_path / "report.html").read_text()


def test_a_server_that_comes_back_with_other_weights_is_refused(serving):
    connection = RemoteEngine(serving.start(), KEY, 1)
    serving.start(flags=["--dtype=bfloat16"])
    with pytest.raises(remote.KnowsteerError, match="its dtype is now bfloat16"):
        connection.post("completions", [{"prompt": [5], "max_tokens": 1}])


def test_a_mistake_is_named_at_the_start(calibrate, model, serving, tmp_path):
    def refused(words, *flags):
        with pytest.raises(SystemExit, match=words):
            calibrate(tmp_path / "out", f"--url={url}", *flags)

    other = shutil.copytree(model, tmp_path / "other")
    (other / "chat_template.jinja").write_text(tiny.tokenizer("gemma2").chat_template)
    url = serving.start()
    refused("Give the server's key with --api-key", "--api-key=wrong")
    refused("With --url, give no MODEL", other)
    refused("runs in float32", "--dtype=bfloat16")
    refused(r"The server's prompt is '<start>system.*would be '<bos>", f"--tokenizer={other}")
    refused("Only its tokenizer is needed", f"--tokenizer={tmp_path}")
    refused("404", f"--url={url}/nope")
    serving.start(enable_research_api=False)
    refused("with --enable-research-api")
    serving.start(no_vectors=True)
    refused("without --no-vectors")
    serving.close()
    refused("No answer from")
    refused("A URL starts with", f"--url={httpx.URL(url).netloc.decode()}")
