"""All that differs between the vLLM releases that we run in.

`tests/server/test_vllm_versions.py` holds the adapter to each release's source.
"""

from collections.abc import Callable
from dataclasses import fields
from importlib import import_module
from typing import Any, Self

import vllm
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from knowsteer_common.errors import KnowsteerError

# By release: the modules that hold `vllm serve`'s flags and its `cli_env_setup`.
LAUNCHERS = {
    "0.32": ("vllm.entrypoints.launchers.cli_args", "vllm.entrypoints.serve.utils.api_utils"),
    "0.36": ("vllm.entrypoints.common.cli_args", "vllm.entrypoints.common.startup"),
}
RELEASE = ".".join(vllm.__version__.split(".")[:2])
_OUTPUT_FIELDS = [field.name for field in fields(ModelRunnerOutput)]


def launcher() -> tuple[Any, Callable[[], None]]:
    """The module with `vllm serve`'s flags, and the function that prepares its environment."""
    if RELEASE not in LAUNCHERS:
        raise KnowsteerError(
            f"This knowsteer needs vLLM {' or '.join(f'{each}.x' for each in LAUNCHERS)}, and "
            f"{vllm.__version__} is installed. Install knowsteer's `vllm` extra."
        )
    flags, startup = map(import_module, LAUNCHERS[RELEASE])
    return flags, startup.cli_env_setup


def limit_cache_hits(coordinator: Any, limit: Callable[[], int | None]) -> None:
    """0.32 has no bound on a hit's length but this argument. 0.36 passes one more after it."""
    find = coordinator.find_longest_cache_hit

    def find_within_limit(hashes: Any, length: int, *rest: Any) -> Any:
        most = limit()
        return find(hashes, length if most is None else min(length, most), *rest)

    coordinator.find_longest_cache_hit = find_within_limit


class OutputWithRows(ModelRunnerOutput):
    """A step's output and its score rows. In 0.36 the stock class has slots, and so no room."""

    rows: Any

    @classmethod
    def of(cls, output: Any, rows: Any) -> Self:
        made = cls(**{name: getattr(output, name) for name in _OUTPUT_FIELDS})
        made.rows = rows
        return made


class LaterOutput(AsyncModelRunnerOutput):
    """Under async scheduling, a step's output is collected while the next step runs."""

    def __init__(self, output: Any, finish: Callable[[Any], Any]) -> None:
        self._output, self._finish = output, finish

    def get_output(self) -> Any:
        return self._finish(self._output.get_output())

    def get_kv_connector_output(self) -> Any:
        """Only 0.36 has this."""
        return self._output.get_kv_connector_output()
