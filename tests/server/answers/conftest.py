"""A test that takes `talker` runs on every engine, with answers that have sentences and claims."""

import pytest

from support import scripted, servers, setups, tiny
from support.answers import WORDS, Talker, vllm_talker
from support.reference import Reference
from support.served import Served


@pytest.fixture(scope="session")
def talker_folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("talker"), scripted.talker(WORDS)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    tiny.profile(model.config, str(folder)).save(folder / "profile")
    return folder


@pytest.fixture(scope="session")
def embedded_talker(talker_folder):
    profile, flags = talker_folder / "profile", [*setups.FLAGS, "--dtype=float32"]
    with servers.in_thread(talker_folder, flags=flags, profile=profile) as url:
        served, model = Served(url, "transformers", "llama", []), scripted.talker(WORDS)
        served.reference = Reference(model, tiny.profile(model.config))
        yield Talker(served, {})


@pytest.fixture(params=[setups.on(engine) for engine in ("transformers", "vllm", "gpu")])
def talker(request, serve):
    """vLLM can keep the shared model to the words, so it needs no server of its own."""
    if request.param.engine == "transformers":
        return request.getfixturevalue("embedded_talker")
    return vllm_talker(serve(request.param))
