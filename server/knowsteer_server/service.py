"""What the server offers: the model's names, its catalog, and the edits made at load."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from knowsteer.artifacts.catalog import Catalog, open_catalog
from knowsteer.models.weights import resolve_edits
from knowsteer.steering.plan import Action, resolve
from knowsteer.steering.program import LANES
from knowsteer.steering.prompt import Layout
from knowsteer_common.errors import KnowsteerError, RequestError, listing
from knowsteer_common.spec import MAX_ENTITIES, MAX_ITEMS, MAX_READOUTS, Item
from knowsteer_server import asgi, guard
from knowsteer_server.metrics import Metrics
from knowsteer_server.settings import Policy, Settings

log = logging.getLogger(__name__)


@dataclass
class Service:
    names: list[str]
    catalog: Catalog
    tokenizer: Any
    edits: list[Action]
    as_published: bool
    policy: Policy
    metrics: Metrics = field(default_factory=Metrics)
    # The engine sets these once it has settled them.
    context: int = 0
    float16: bool = False

    @staticmethod
    def open(settings: Settings, names: list[str], config: Any, tokenizer: Any) -> "Service":
        if settings.as_published and not settings.orthogonalize:
            raise KnowsteerError("--as-published changes --orthogonalize, which is not given.")
        sources = settings.profile, settings.saes, settings.directions
        catalog = open_catalog(settings.model, config, *sources)
        for name, items in catalog.own_presets.items():
            try:
                resolve(items, catalog, Layout(1, 0, (("", 0),)))
            except RequestError as error:
                raise KnowsteerError(f"The preset {name!r} cannot be used. {error}") from None
        edits = resolve_edits(settings.orthogonalize, catalog)
        if (policy := settings.policy).guard:
            try:
                policy = replace(policy, guard=guard.settled(policy.guard, None, catalog))
            except RequestError as error:
                raise KnowsteerError(f"--guard cannot be used. {error}") from None
        return Service(names, catalog, tokenizer, edits, settings.as_published, policy)

    def warn_of_drift(
        self, revision: str | None, quantization: str | None, *, adapters: bool
    ) -> None:
        """Say how the served weights differ from those that the scores were fitted on."""
        manifest = self.catalog.profile.manifest
        fitted = manifest.provenance.get("quantization")
        differences = {
            f"the revision is {revision}, and not {manifest.revision}": revision
            and manifest.revision not in (None, revision),
            f"the quantization is {quantization}, and not {fitted}": quantization != fitted,
            "LoRA adapters are enabled": adapters,
            "the weights are orthogonalized": self.edits,
        }
        for difference, differs in differences.items():
            if differs and manifest.readouts:
                log.warning(
                    "The profile was fitted on other weights: %s. Its scores and the guard's "
                    "threshold may not hold. Check them with `knowsteer eval detect`.",
                    difference,
                )

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def check_characters(self, param: str, count: int) -> None:
        """Refuse a text that cannot fit, before seconds are spent on searching or tokenizing it."""
        if count > self.context * self._longest_token:
            raise RequestError(param, f"is longer than the context of {self.context} tokens.")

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
        extra = {"at_load": True} | ({"as_published": True} if self.as_published else {})
        return [edit.receipt() | extra for edit in self.edits]

    def describe(self) -> dict[str, Any]:
        """The body of GET /v1/profile."""
        manifest = self.catalog.profile.manifest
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
        body, policy = manifest.model_dump(exclude_none=True), self.policy
        body["directions"] |= {name: each.describe() for name, each in self.catalog.own.items()}
        return body | {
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
            "guard": policy.guard and policy.guard.model_dump() | {"locked": policy.locked},
            "limits": {
                "steering": MAX_ITEMS,
                "removals_per_layer": LANES,
                "scores": MAX_READOUTS,
                "entities": MAX_ENTITIES,
                "body_bytes": asgi.MAX_BODY,
                "queue": policy.max_queue,
                "strength": policy.max_strength,
                "no_vectors": policy.no_vectors,
                "presets_only": policy.presets_only,
            },
        }
