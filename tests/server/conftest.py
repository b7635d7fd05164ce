"""The shared servers. A test that takes `server` or `every_server` runs on every engine."""

from contextlib import ExitStack
from functools import cache

import pytest

from support import setups, tiny
from support.setups import Setup, on


@pytest.fixture(scope="session")
def serve(folder_of, tmp_path_factory):
    @cache
    def embedded(setup):
        return start(setup, lasting)

    def start(setup, stack):
        scratch = tmp_path_factory.mktemp("server")
        return stack.enter_context(setups.served(setup, folder_of(setup.family), scratch))

    def serve(setup):
        if setup.engine == "transformers":
            return embedded(setup)
        if setup not in latest:
            passing.close()
            latest.clear()
            latest[setup] = None  # A server that cannot start is not tried again.
            latest[setup] = start(setup, passing)
        return latest[setup] or pytest.fail("The server did not start. The first test says why.")

    latest = {}
    with ExitStack() as lasting, ExitStack() as passing:
        yield serve


MAIN = [on(engine) for engine in ("transformers", "vllm", "vllm_new", "gpu")]
OTHERS = [
    on("vllm_new" if (engine, family) == ("vllm", "gemma2") else engine, family)
    for engine in ("transformers", "vllm", "gpu")
    for family in tiny.FAMILIES
    if family != "llama"
]


@pytest.fixture(params=MAIN)
def server(request, serve):
    return serve(request.param)


@pytest.fixture(params=MAIN + OTHERS)
def every_server(request, serve):
    return serve(request.param)


@pytest.fixture(params=MAIN[1:])
def vllm(request, serve):
    return serve(request.param)


@pytest.fixture
def embedded(serve):
    return serve(Setup("transformers", "llama", "float32"))


@pytest.fixture
def served(request, serve):
    """The server that `served_by` names."""
    return serve(request.param)
