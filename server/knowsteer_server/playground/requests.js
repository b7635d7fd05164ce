// Turning the settings and the chat into requests.

import { byId } from "./dom.js";
import { scoreNames } from "./marks.js";
import { Mistake, checkValidity } from "./problems.js";

// One side for each answer that a turn gets. A side's `body` is a request without its messages.
export function sidesOf(settings) {
  checkValidity(byId("settings"));
  const { profile, locked, source } = settings;
  const common = commonFields(settings);
  const guard = guardOf();
  const guarded = Boolean(guard) && guard.action !== "flag";
  const chosen = {
    steered: Boolean(source),
    guarded,
    guard,
    body: { ...common, ...(guard && !locked && { guard }), ...steeringOf(settings) },
  };
  if (locked || !byId("compare").checked || !(source || guarded)) return [chosen];

  // A server's own guard cannot be turned off, but it can be told only to flag.
  const flags = guard && (profile.guard || !guarded);
  const body = { ...common, ...(flags && { guard: { ...guard, action: "flag" } }) };
  return [{ steered: false, guarded: false, body }, chosen];
}

export function contextOf() {
  return { system: byId("system").value.trim(), document: byId("document").value.trim() };
}

// `contents` has each earlier question and its answer, and then the new question.
export function requestOf({ body }, { system, document: text }, contents) {
  const messages = contents.map((content, index) => ({
    role: index % 2 ? "assistant" : "user",
    content,
  }));
  if (system) messages.unshift({ role: "system", content: system });
  return { model: body.model, messages, ...(text && { documents: [{ text }] }), ...body };
}

function commonFields({ profile, model }) {
  const names = byId("names").value.split("|").map((name) => name.trim()).filter(Boolean);
  return {
    model,
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    ...(byId("claims").checked && { claims: true }),
    ...(byId("grounded").value && { grounded: byId("grounded").value === "true" }),
    entities: !names.length && profile.finder ? "auto" : names,
    scores: scoreNames(profile).filter((name) => name !== "entropy" || byId("entropy").checked),
  };
}

function guardOf() {
  const action = byId("action").value;
  if (!action) return null;
  const guard = { on: byId("on").value, action };
  if (byId("max-risk").value) guard.max_risk = byId("max-risk").valueAsNumber;
  if (action === "retry") guard.retries = byId("retries").valueAsNumber;
  if (action !== "flag") guard.message = byId("abstention").value;
  return guard;
}

function steeringOf({ profile, model, source, sizeKey }) {
  if (!source) return {};
  if (source.preset) return { model: `${model}:${source.preset}` };
  const item = { ...source.item, op: byId("op").value };
  const size = byId("size").valueAsNumber;
  // Only a profile's own SAE has a dose on the server. Any other's came from the search.
  const searched = item.sae && !profile.saes[item.sae].dose;
  if (searched && sizeKey === "strength") item.alpha = size * source.dose;
  else if (sizeKey) item[sizeKey] = size;
  const layers = byId("layers").value.trim();
  if (layers) item.layers = parseLayers(layers, profile.shape.n_layers - 1);
  return { steering: [item] };
}

function parseLayers(text, last) {
  if (text.toLowerCase() === "all") return "all";
  const layers = new Set();
  const parts = text.replace(/\s*(?:[-–]|to)\s*/g, "-").split(/[\s,;]+/);
  for (const part of parts.filter(Boolean)) {
    const ends = /^\d+(-\d+)?$/.test(part) ? part.split("-").map(Number) : null;
    if (!ends) {
      const cause = `“${part}” is not a layer. Write “0, 2”, “0-${last}” or “all”.`;
      throw new Mistake(byId("layers"), cause);
    }
    const [low, high] = [Math.min(...ends), Math.max(...ends)];
    if (high > last) {
      throw new Mistake(byId("layers"), `there is no layer ${high}. They run from 0 to ${last}.`);
    }
    for (let layer = low; layer <= high; layer++) layers.add(layer);
  }
  if (!layers.size) throw new Mistake(byId("layers"), "name a layer, or leave this empty.");
  return [...layers];
}
