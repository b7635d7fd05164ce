"""What passes between vLLM's three kinds of process: HTTP server, scheduler and worker."""

import json
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from knowsteer.artifacts.catalog import Catalog, LinearProbe
from knowsteer.artifacts.profile import load_profile
from knowsteer.artifacts.sae import Sae
from knowsteer.models.weights import Removal
from knowsteer.scoring.readings import Extras, Readings
from knowsteer.scoring.scores import Capture, Reading
from knowsteer.steering.program import Programs

KEY = "knowsteer"
OTHER_SETUP = "Another node was started in another way"
_BUNDLE_VARIABLE = "KNOWSTEER_WORKER_BUNDLE"


class Ticket(NamedTuple):
    """A plan, as it rides in a request's `extra_args`. The children of `n > 1` share one."""

    id: bytes
    reading: Reading | None
    packed_programs: list[Any] | None = None
    digest: bytes = b""
    first_steered: int | None = None

    @staticmethod
    def issue(programs: Programs | None, reading: Reading | None) -> "Ticket":
        if programs is None:
            return Ticket(os.urandom(16), reading)
        arrays = packed([*vars(programs).values()])
        return Ticket(os.urandom(16), reading, arrays, programs.digest(), programs.first_steered())

    def programs(self) -> Programs | None:
        return Programs(*unpacked(self.packed_programs)) if self.packed_programs else None

    @staticmethod
    def of(sampling_params: Any) -> "Ticket | None":
        fields = ((sampling_params and sampling_params.extra_args) or {}).get(KEY)
        # Callers can write to extra_args, but only in JSON, which has no bytes.
        if not (isinstance(fields, list | tuple) and fields and isinstance(fields[0], bytes)):
            return None
        ticket, reading, *rest = fields
        return Ticket(ticket, reading and _with_tuples(Reading(*reading)), *rest)


def _with_tuples(reading: Reading) -> Reading:
    """Each tuple has travelled as a list."""
    capture = reading.capture and Capture(*reading.capture)
    return reading._replace(
        wanted=None if reading.wanted is None else tuple(reading.wanted),
        probes=tuple(LinearProbe(*probe) for probe in reading.probes),
        capture=capture and capture._replace(layers=tuple(capture.layers)),
    )


# Whose run it is: its ticket's id, and which of that ticket's choices.
OWNER = struct.Struct("16sq")


def packed(value: Any) -> Any:
    """Nested tuples of arrays, in the types that vLLM's processes can pass in a free-form field."""
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": value.shape, "data": value.tobytes()}
    return [*map(packed, value)] if isinstance(value, list | tuple) else value


def unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        return np.ndarray(value["shape"], value["dtype"], value["data"])
    return [*map(unpacked, value)] if isinstance(value, list | tuple) else value


def take_readings(outputs: list[Any]) -> Iterator[tuple[list[tuple[bytes, int]], Readings]]:
    """Each step's readings in these engine outputs, after the owner of each of its runs.

    All of a step's rows ride on its first output, so each comes no later than the token after it.
    A preempted request sends some positions again, and a finished one can send a row too many.
    """
    if outputs and (extra := outputs[0].ec_transfer_params):
        outputs[0].ec_transfer_params = None
        for owners, step in extra[KEY]:
            readings = Readings(*unpacked(step))
            extras = [Extras(*each) for each in readings.extras]
            yield [*OWNER.iter_unpack(owners)], readings._replace(extras=extras)


@dataclass(frozen=True)
class Bundle:
    """What a worker needs at start. Each node writes its own folder, named in the environment."""

    catalog: Catalog
    removals: list[Removal]
    as_published: bool
    keep_all: bool = False  # Whether any layer's stream can be read.
    setup: str = ""  # What every process of one server must agree on.

    def publish(self, folder: Path) -> None:
        self.catalog.profile.save(folder)
        for index, sae in enumerate(self.catalog.saes.values()):
            sae.save(folder / f"sae{index}.safetensors")
        contents = {
            "saes": list(self.catalog.saes),
            "removals": [(vector.tolist(), layers) for vector, layers in self.removals],
            "as_published": self.as_published,
            "keep_all": self.keep_all,
            "setup": self.setup,
        }
        (folder / "bundle.json").write_text(json.dumps(contents))
        os.environ[_BUNDLE_VARIABLE] = str(folder)

    @staticmethod
    def fetch() -> "Bundle":
        folder = Path(os.environ[_BUNDLE_VARIABLE])
        contents = json.loads((folder / "bundle.json").read_text())
        saes = {
            name: Sae.load(folder / f"sae{index}.safetensors")
            for index, name in enumerate(contents["saes"])
        }
        removals = [(np.array(vector), layers) for vector, layers in contents["removals"]]
        catalog = Catalog(load_profile(folder), saes)
        return Bundle(catalog, removals, *map(contents.get, ("as_published", "keep_all", "setup")))

    def graph_key(self) -> dict[str, Any]:
        """All of this that shapes the compiled graph, for the key of vLLM's compile cache."""
        return {"embedding_edits": sum(0 in layers for _, layers in self.removals)}
