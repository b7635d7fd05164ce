"""What passes between vLLM's three kinds of process: HTTP server, scheduler and worker."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from knowsteer.artifacts.catalog import Catalog, LinearProbe
from knowsteer.artifacts.profile import load_profile
from knowsteer.artifacts.sae import Sae
from knowsteer.models.weights import Removal
from knowsteer.scoring.scores import Capture, Reading, Row
from knowsteer.scoring.sensors import by_run
from knowsteer.steering.program import Programs

KEY = "knowsteer"
_BUNDLE_VARIABLE = "KNOWSTEER_WORKER_BUNDLE"


class Ticket(NamedTuple):
    """A plan, as it rides in a request's `extra_args`. The children of `n > 1` share one."""

    id: bytes
    reading: Reading | None
    packed_programs: bytes | None = None
    digest: bytes = b""
    first_steered: int | None = None

    @staticmethod
    def issue(programs: Programs | None, reading: Reading | None) -> "Ticket":
        if programs is None:
            return Ticket(os.urandom(16), reading)
        packed = safetensors.numpy.save(vars(programs))
        return Ticket(os.urandom(16), reading, packed, programs.digest(), programs.first_steered())

    def programs(self) -> Programs | None:
        packed = self.packed_programs
        return None if packed is None else Programs(**safetensors.numpy.load(packed))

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


def take_rows(outputs: list[Any]) -> Iterator[tuple[bytes, str, int, list[Row]]]:
    """The score rows in these engine outputs, as (ticket id, request id, first position, rows).

    All of a step's rows ride on its first output, so each comes no later than the token after it.
    A preempted request sends some positions again, and a finished one can send a row too many.
    """
    if outputs and (extra := outputs[0].ec_transfer_params):
        outputs[0].ec_transfer_params = None
        for tickets, request_ids, groups in extra[KEY]:
            for index, start, rows in by_run(groups):
                yield tickets[16 * index : 16 * index + 16], request_ids[index], start, rows


@dataclass(frozen=True)
class Bundle:
    """What a worker needs at start. It travels as a folder, named in the environment."""

    catalog: Catalog
    removals: list[Removal]
    as_published: bool
    keep_all: bool = False  # Whether any layer's stream can be read.

    def publish(self, folder: Path) -> None:
        self.catalog.profile.save(folder)
        for index, sae in enumerate(self.catalog.saes.values()):
            sae.save(folder / f"sae{index}.safetensors")
        contents = {
            "saes": list(self.catalog.saes),
            "removals": [(vector.tolist(), layers) for vector, layers in self.removals],
            "as_published": self.as_published,
            "keep_all": self.keep_all,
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
        return Bundle(catalog, removals, contents["as_published"], contents["keep_all"])

    def graph_key(self) -> dict[str, Any]:
        """All of this that shapes the compiled graph, for the key of vLLM's compile cache."""
        return {"embedding_edits": sum(0 in layers for _, layers in self.removals)}
