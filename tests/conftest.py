import gc
import os
from functools import cache

import pytest

# Two workers run at once, so each keeps to one core, and so does every process that it starts.
os.environ["OMP_NUM_THREADS"] = "1"
gc.disable()  # Until the tests are collected. Each full collection would walk the libraries.

import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

# Triton reads this as it is imported, which Transformers does.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

pytest.register_assert_rewrite("support.served")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# The slowest files go first, so that both workers finish at about the same time.
_FIRST = ("test_default_model.py", "test_command.py", "test_playground.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share fixtures go to one worker: those of a vLLM server, or else of a file."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
    items.sort(key=lambda item: item.get_closest_marker("xdist_group").args)
    items.sort(key=lambda item: item.path.name not in _FIRST)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a family's tiny model."""
    from support import tiny  # The process that hands out the tests need not import Transformers.

    return cache(lambda family: tiny.save(family, tmp_path_factory.mktemp(family)))
