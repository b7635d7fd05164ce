"""What the server offers: the model's names, its catalog, and the edits made at load."""

import json
import logging
from functools import cached_property
from typing import Any, NamedTuple

from knowsteer.artifacts.catalog import open_catalog
from knowsteer.models.weights import resolve_edits
from knowsteer.steering.plan import resolve
from knowsteer.steering.program import LANES
from knowsteer.steering.prompt import Layout
from knowsteer_common.errors import KnowsteerError, RequestError, listing
from knowsteer_common.spec import MAX_ENTITIES, MAX_ITEMS, MAX_READOUTS, Item
from knowsteer_server.config import (
    MAX_ACTIVATION_BYTES,
    MAX_BATCH,
    MAX_BODY,
    MAX_DEFINED,
    ServerConfig,
)
from knowsteer_server.fingerprint import fingerprint_of, source_of
from knowsteer_server.generation.guard_settings import with_defaults
from knowsteer_server.metrics import Metrics
from knowsteer_server.verdict_log import VerdictLog

_RESEARCH_LIMITS = {
    "batch": MAX_BATCH,
    "activation_bytes": MAX_ACTIVATION_BYTES,
    "directions": MAX_DEFINED,
    "readouts": MAX_DEFINED,
}

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """The model as the engine has loaded it."""

    engine: str
    dtype: str
    quantization: str | None
    revision: str | None
    context: int
    adapters: bool = False


class Service:
    loaded: Loaded  # The engine gives this to `note`, once it has settled.
    fingerprint: str
    n_servers = 1  # The HTTP processes behind this port. Each has a service of its own.

    def __init__(
        self, model: str, config: ServerConfig, names: list[str], model_config: Any, tokenizer: Any
    ) -> None:
        self._model = model
        self.config, self.names, self.tokenizer = config, names, tokenizer
        sources = config.profile, dict(config.sae), config.directions
        # The research routes replace it, so a request reads this only once.
        self.catalog = catalog = open_catalog(model, model_config, *sources)
        for name, items in catalog.own_presets.items():
            try:
                resolve(items, catalog, Layout(1, 0, (("", 0),)))
            except RequestError as error:
                raise KnowsteerError(f"The preset {name!r} cannot be used. {error}") from None
        if not (catalog.profile.manifest.readouts or catalog.profile.manifest.directions):
            log.warning(
                "This model has no profile, so it has no scores, directions or guard. %s",
                catalog.how_to_calibrate(),
            )
        self.edits = resolve_edits(config.orthogonalize, catalog)
        guard = config.default_guard()
        try:
            self.guard = guard and with_defaults(guard, None, catalog)
        except RequestError as error:
            raise KnowsteerError(f"--guard cannot be used. {error}") from None
        self.metrics = Metrics(catalog.directions)
        path = config.verdict_log
        self.verdict_log = VerdictLog(path, self.metrics.lost_lines) if path else None
        self._template_flag: dict[str, Any] = {}

    def template_defaults(self, flag: dict[str, Any]) -> dict[str, Any]:
        """The chat template's variables: the operator's, over those of the profile's fitting."""
        self._template_flag = flag
        fitted = self.catalog.profile.manifest.provenance.get("chat_template_kwargs")
        return {**(fitted or {}), **flag}

    @cached_property
    def weights(self) -> str | list[str]:
        return source_of(self._model)

    @property
    def profile_name(self) -> str:
        """As --profile gave it. A bundled profile goes by its model."""
        return self.config.profile or self.catalog.profile.manifest.model

    @property
    def float16(self) -> bool:
        return self.loaded.dtype == "float16"

    def note(self, loaded: Loaded) -> None:
        """Say how the served weights differ from those that the scores were fitted on."""
        self.loaded, revision, quantization = loaded, loaded.revision, loaded.quantization
        settings = loaded.dtype, quantization, revision, self.edit_receipts()
        self.fingerprint = fingerprint_of(self.weights, self.catalog, *settings)
        manifest = self.catalog.profile.manifest
        fitted = manifest.provenance.get("quantization")
        differences = {
            f"the revision is {revision}, and not {manifest.revision}": revision
            and manifest.revision not in (None, revision),
            f"the quantization is {quantization}, and not {fitted}": quantization != fitted,
            "LoRA adapters are enabled": loaded.adapters,
            "the weights are orthogonalized": self.edits,
        }
        for difference, differs in differences.items():
            if differs and manifest.readouts:
                log.warning(
                    "The profile was fitted on other weights: %s. Its scores and the guard's "
                    "threshold may not hold. Check them with `knowsteer eval detect`.",
                    difference,
                )

    def preset_names(self) -> list[str]:
        return [f"{self.names[0]}:{preset}" for preset in self.catalog.presets]

    def split_preset(self, model: Any) -> tuple[Any, list[Item] | None]:
        """A request's `model` as the engine knows it, and the preset's items if it names one."""
        if not isinstance(model, str) or model in self.names:
            return model, None
        base, _, preset = model.rpartition(":")
        if base not in self.names:
            return model, None
        if preset not in self.catalog.presets:
            raise self.unknown_model(model)
        return base, self.catalog.presets[preset]

    def unknown_model(self, model: str) -> RequestError:
        valid = listing([*self.names, *self.preset_names()])
        return RequestError("model", f"{model!r} is not served. Valid models: {valid}.", status=404)

    def edit_receipts(self) -> list[dict[str, Any]]:
        extra = {"at_load": True} | ({"as_published": True} if self.config.as_published else {})
        return [edit.receipt() | extra for edit in self.edits]

    def describe(self) -> dict[str, Any]:
        """The body of GET /v1/profile."""
        manifest = self.catalog.extended_profile.manifest
        readouts = {
            name: {
                "calibrated": readout.of is None,
                "read_at": readout.read_at,
                "layers": sorted(
                    {term.layer for term in readout.terms()}
                    | {manifest.saes[each.sae].layer for each in readout.latents()}
                ),
            }
            for name, readout in manifest.readouts.items()
        }
        bulky = {"saes": {"__all__": {"labels", "examples"}}}
        body, config = manifest.model_dump(exclude_none=True, exclude=bulky), self.config
        return body | {
            "directions": {
                name: body["directions"].get(name, {}) | each.describe()
                for name, each in self.catalog.directions.items()
            },
            "presets": {
                name: [item.model_dump(exclude_none=True) for item in items]
                for name, items in self.catalog.presets.items()
            },
            "readouts": {"entropy": {"calibrated": False, "read_at": "previous"}} | readouts,
            "saes": {
                name: {"layer": sae.layer, "n_latents": sae.n_latents, "calibrated": False}
                | body["saes"].get(name, {})
                for name, sae in self.catalog.saes.items()
            },
            "edits": self.edit_receipts(),
            "guard": self.guard
            and self.guard.model_dump(exclude_none=True) | {"locked": config.lock_guard},
            "limits": {
                "steering": MAX_ITEMS,
                "removals_per_layer": LANES,
                "scores": MAX_READOUTS,
                "entities": MAX_ENTITIES,
                "body_bytes": MAX_BODY,
                "queue": config.max_queue,
                "strength": config.max_strength,
                "no_removals": config.no_removals,
                "no_vectors": config.no_vectors,
                "presets_only": config.presets_only,
            },
            "served": {
                "model": self._model,
                "profile": config.profile,
                "fingerprint": self.fingerprint,
                "flags": self._flags(),
                "shape": self.catalog.shape,
                **self.loaded._asdict(),
            },
            "research": _RESEARCH_LIMITS if config.enable_research_api else None,
        }

    def _flags(self) -> list[str]:
        """Those others that change a reply or its scores."""
        config = self.config
        flags = [f"--orthogonalize={edit}" for edit in config.orthogonalize]
        flags += ["--as-published"] if config.as_published else []
        flags += [f"--sae={name}={source}" for name, source in config.sae]
        flags += [f"--directions={config.directions}"] if config.directions else []
        if config.grounded is not None:
            flags.append("--grounded" if config.grounded else "--no-grounded")
        if self._template_flag:
            flags.append(f"--default-chat-template-kwargs={json.dumps(self._template_flag)}")
        return flags
