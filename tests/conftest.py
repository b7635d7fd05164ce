import os
from functools import cache

import pytest
import torch
from hypothesis import settings

# Triton reads this as it is imported, which Transformers does.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

pytest.register_assert_rewrite("support.served")

from support import tiny  # noqa: E402

torch.set_num_threads(1)  # Tiny models gain nothing from more, and the servers need the cores.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a family's tiny model."""
    return cache(lambda family: tiny.save(family, tmp_path_factory.mktemp(family)))
