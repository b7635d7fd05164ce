// The settings: offering what this server allows, and explaining what is chosen.

import { byId, element } from "./dom.js";
import { ACTIONS, DIRECTIONS, OPS, amount, nameOf, score } from "./words.js";

const SIZE_NAMES = { strength: "Strength", alpha: "Length", value: "Value" };

export class Settings {
  // What each option of "Steer with" stands for: a `preset`, or the source of a steering `item`.
  #sources = new Map();
  #defaults; // Each control, with its state as this server starts it.

  constructor(profile, model) {
    this.profile = profile;
    this.model = model;
    this.locked = Boolean(profile.guard?.locked);
    this.#offerGuard();
    this.#offerSteering();
    byId("claims").checked = Boolean(profile.claims);
    byId("claims").disabled = !profile.claims;
    show("grounded", profile.claims && !this.locked);
    byId("compare").parentElement.hidden = this.locked;
    byId("names").placeholder = profile.finder ? "found for you" : "Jaws | Paris";
    byId("settings").oninput = byId("settings").onchange = () => this.refresh();
    this.refresh();
    const controls = document.querySelectorAll("#mark, #settings :is(input, select, textarea)");
    this.#defaults = [...controls].map((each) => [each, stateOf(each)]);
  }

  // `values` has some controls' ids, and every other control goes back to its default.
  reset(values) {
    for (const [control, state] of this.#defaults) Object.assign(control, state);
    for (const [id, value] of Object.entries(values)) byId(id).value = value;
    this.refresh();
  }

  get source() {
    return this.#sources.get(byId("source").value);
  }

  // The key of a steering item that takes the number, if the operation has one.
  get sizeKey() {
    return { add: hasDose(this.source) ? "strength" : "alpha", clamp: "value" }[byId("op").value];
  }

  doseOf(step) {
    const source = this.#sources.get(`${step.direction ? "direction" : "latent"} ${nameOf(step)}`);
    return source?.dose ?? source?.doses?.[source.layers.indexOf(step.layers[0])];
  }

  // The profile's own threshold for a sentence of this basis.
  usualLimit(basis) {
    const { thresholds } = this.profile;
    return (basis === "documents" ? thresholds.documents : null) ?? thresholds.claims;
  }

  // The risk over which such a sentence fails, under a request's `guard`.
  limitOf(guard, basis) {
    const judgesRisk = (each) => each?.on === "answer" && (each.score ?? "claims") === "claims";
    const fixed = [guard, this.profile.guard].filter(judgesRisk).map((each) => each.max_risk);
    return fixed.find((limit) => limit != null) ?? this.usualLimit(basis);
  }

  chooseLatent({ sae, latent, label, dose }) {
    const item = { sae, latent };
    const meaning = label ? `A latent that fires on “${label}”.` : "A latent with no label.";
    const hint = `${meaning} It is steered on every token.`;
    const layer = this.profile.saes[sae].layer;
    byId("source").value = this.#offer("latent", nameOf(item), { item, hint, layer, dose });
    this.refresh();
  }

  refresh() {
    this.#refreshGuard();
    this.#refreshSteering();
  }

  #offerGuard() {
    const { guard, claims, readouts, directions } = this.profile;
    const can = { answer: Boolean(claims), prompt: Boolean(readouts.risk) };
    if (guard) can[guard.on] = true;
    for (const each of byId("on").options) each.disabled = !can[each.value];
    byId("on").value = can.answer ? "answer" : "prompt";
    option("action", "steer").disabled = !hasDose(directions.unknown);
    byId("guarding").disabled = this.locked || !(can.answer || can.prompt);
    if (!can.answer && !can.prompt) {
      byId("guard-policy").textContent = "A guard needs a profile. Run knowsteer calibrate.";
    }
    if (!guard) return;
    option("action", "").remove();
    byId("action").value = guard.action;
    byId("on").value = guard.on;
    byId("abstention").value = guard.message;
    if (guard.retries) byId("retries").value = guard.retries;
    byId("guard-policy").textContent = this.locked
      ? "This server's guard is locked, so it cannot be changed here."
      : "This server guards every answer. Choose flag to leave answers as they are.";
  }

  #offerSteering() {
    const { directions, presets, limits, saes } = this.profile;
    const free = !this.locked && !limits.presets_only;
    for (const name of free ? Object.keys(directions).sort() : []) {
      const hint = DIRECTIONS[name] ?? "A direction in the model's activations.";
      this.#offer("direction", name, { ...directions[name], item: { direction: name }, hint });
    }
    for (const [name, items] of this.locked ? [] : Object.entries(presets)) {
      const steps = items.map((item) => `${item.op ?? "add"} “${nameOf(item)}”`).join(", then ");
      this.#offer("preset", name, { preset: name, hint: `This server's own recipe: ${steps}.` });
    }
    for (const each of byId("op").options) {
      each.disabled = limits.no_removals && each.value !== "add";
    }
    byId("latents").hidden = !free || !Object.keys(saes).length;
    byId("steering").disabled = this.locked;
    if (free) return;
    byId("steering-policy").textContent = this.locked
      ? "A server with a locked guard allows no steering."
      : "This server allows only its own presets.";
  }

  #offer(kind, name, source) {
    const [value, label] = [`${kind} ${name}`, `${kind}s`];
    if (!this.#sources.has(value)) {
      const group =
        byId("source").querySelector(`[label=${label}]`) ??
        byId("source").appendChild(element("optgroup", "", { label }));
      group.append(new Option(name, value));
    }
    this.#sources.set(value, source);
    return value;
  }

  #refreshGuard() {
    const on = byId("on").value;
    option("action", "retry").disabled = on !== "answer";
    if (on !== "answer" && byId("action").value === "retry") byId("action").value = "abstain";
    const action = byId("action").value;
    byId("action-hint").textContent = ACTIONS[on][action];
    show("on", action);
    show("max-risk", action);
    show("retries", action === "retry");
    show("abstention", action && action !== "flag");
    const [first, second] = this.#defaultLimits(on).filter((limit) => limit != null).map(score);
    const both = second ? ` Left empty, it is ${first} with a document, or else ${second}.` : "";
    byId("max-risk").placeholder = second ? `${first} or ${second}` : (first ?? "");
    byId("risk-hint").textContent = `From 0 to 1. A lower limit stops more.${both}`;
  }

  // There are two if the answer's basis chooses between them.
  #defaultLimits(on) {
    const { guard, thresholds } = this.profile;
    if (guard?.on === on && guard.max_risk != null) return [guard.max_risk];
    if (on === "prompt") return [thresholds.risk];
    return [...new Set([this.usualLimit("documents"), this.usualLimit("memory")])];
  }

  #refreshSteering() {
    const { source, sizeKey } = this;
    const op = byId("op").value;
    const last = this.profile.shape.n_layers - 1;
    show("op", source?.item);
    show("layers", source?.item);
    show("size", source?.item && sizeKey);
    byId("source-hint").textContent =
      source?.hint ?? "Steering changes the model's activations, for your request alone.";
    if (!source?.item) return;
    byId("op-hint").textContent = OPS[op];
    byId("size").labels[0].textContent = SIZE_NAMES[sizeKey] ?? "Strength";
    byId("size-hint").textContent = this.#sizeHint();
    byId("layers").placeholder = op === "orthogonalize" ? "all" : (source.layer ?? "its own");
    byId("layers-hint").textContent = `From 0 to ${last}. Write “0, 2”, “0-${last}” or “all”.`;
  }

  #sizeHint() {
    const [{ dose }, strength] = [this.source, byId("size").valueAsNumber];
    if (this.sizeKey === "value") return "The value to hold, in the activations' own units.";
    if (this.sizeKey === "alpha") return "The length of the push, in the activations' own units.";
    const meaning = "Strength counts doses. A dose is the usual length of a push";
    if (!dose || Number.isNaN(strength)) return `${meaning}.`;
    const sum = `${amount(strength)} × ${amount(dose)} = ${amount(strength * dose)}`;
    return `${meaning}, here ${amount(dose)}, so each layer gets ${sum}.`;
  }
}

const stateOf = ({ value, checked }) => ({ value, checked });

function hasDose(source) {
  return Boolean(source?.dose || source?.doses?.[0]);
}

function option(id, value) {
  return [...byId(id).options].find((each) => each.value === value);
}

// A hidden control is also disabled, so that it is not validated.
function show(id, shown) {
  byId(id).disabled = byId(id).closest(".field").hidden = !shown;
}
