"""What a server runs: noticing that it has changed, and the command that starts it again."""

import re
import shlex
from dataclasses import dataclass

from knowsteer_client.replies import Json
from knowsteer_common.errors import KnowsteerError

_IDENTITY = re.compile(r"ks-[0-9a-f]{12}")
_FLAGS = ("profile", "engine", "dtype", "quantization", "revision")


def recorded(profile: Json | None) -> Json | None:
    """The part of GET /v1/profile's `served` that a result depends on."""
    served = (profile or {}).get("served")
    return served and {key: served.get(key) for key in ("model", "fingerprint", *_FLAGS, "flags")}


def command(served: Json, *more: str) -> str:
    own = [word for key in _FLAGS if served.get(key) for word in (f"--{key}", served[key])]
    others = served.get("flags") or []
    return shlex.join(["knowsteer", "serve", served["model"], *own, *others, *more])


@dataclass
class Weights:
    """Holds a knowsteer server to one fingerprint. Others' change with no change of model."""

    whose: str
    expected: str | None = None
    _met: bool = False  # A gateway may drop the field, but not only now and then.

    def check(self, fingerprint: str | None) -> str | None:
        """Returns what is worth storing of a reply's `system_fingerprint`."""
        if not (found := _IDENTITY.search(fingerprint or "")) and not self._met:
            return fingerprint
        identity = found[0] if found else None
        if _IDENTITY.match(self.expected or "") and identity != self.expected:
            raise KnowsteerError(
                f"{self.whose} now has other weights or another profile: its fingerprint was "
                f"{self.expected}, and is {identity or 'missing'}. That reply was not used. "
                "Start it as before, or begin a new run."
            )
        self.expected, self._met = identity, True
        return identity
