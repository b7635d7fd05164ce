// The form: filling it from the profile, and turning it into requests.

import { Answer, STEPS, element } from "./answer.js";
import { asCurl, asPython, chat, get, useKey } from "./api.js";

const MEANINGS = {
  known: "The token ends a name that the model recognises.",
  unknown: "The token ends a name that the model does not recognise.",
  epistemic: "The model was unsure here, where a larger one would have been sure.",
  entropy: "How unsure the model was of this token, in nats.",
};
const MAX_SCORES = 16;
const byId = (id) => document.getElementById(id);
const form = byId("request");
const field = form.elements;
let profile, model, running;
let answers = [];

async function connect() {
  try {
    [profile, { data: [{ id: model }] }] = await Promise.all([get("profile"), get("models")]);
  } catch (error) {
    const first = byId("login").hidden;
    byId("login").hidden = first && error.status !== 401;
    if (error.status !== 401) byId("error").textContent = error.message;
    else if (!first) byId("error").textContent = "The server did not accept that key.";
    byId("login").elements.key.focus();
    return;
  }
  byId("error").textContent = "";
  byId("login").hidden = true;
  byId("model").textContent = model;
  form.hidden = false;

  const perToken = Object.keys(profile.readouts).filter((name) =>
    ["token", "previous"].includes(profile.readouts[name].read_at));
  const scores = new Set([...Object.keys(MEANINGS).filter((name) => perToken.includes(name)), ...perToken]);
  field.score.append(...[...scores].slice(0, MAX_SCORES).map((name) => new Option(name, name)));
  field.direction.append(...Object.keys(profile.directions).sort().map((name) => new Option(name, name)));
  field.layer.max = profile.shape.n_layers - 1;
  field.max_risk.placeholder = (profile.guard?.max_risk ?? profile.thresholds.risk)?.toFixed(2) ?? "";
  if (profile.finder) field.entities.placeholder = "found for you";
  if (profile.guard) field.guard.options[0].text = `server's: ${profile.guard.action}`;
  field.guarding.disabled = !profile.readouts.risk || Boolean(profile.guard?.locked);
  field.steering.disabled = Boolean(profile.guard?.locked || profile.limits.presets_only);
  refresh();
  field.question.focus();
}

function sizeName() {
  const direction = profile.directions[field.direction.value];
  const dosed = !direction || direction.dose || direction.doses;
  return { add: dosed ? "strength" : "alpha", clamp: "value" }[field.op.value];
}

function refresh() {
  const direction = profile.directions[field.direction.value];
  const size = sizeName() ?? "strength";
  byId("size-name").textContent = size[0].toUpperCase() + size.slice(1);
  field.op.disabled = field.layer.disabled = field.compare.disabled = !direction;
  field.size.disabled = !direction || !sizeName();
  field.layer.placeholder = field.op.value === "orthogonalize" ? "all" : (direction?.layer ?? "");
  field.max_risk.disabled = !field.guard.value;
  colour();
}

// A raw score has no top of its own, so the highest on the page is used.
function colour() {
  const name = field.score.value;
  const values = answers.flatMap(({ tokens }) => tokens.map(({ scores }) => scores[name] ?? 0));
  const top = profile.readouts[name].calibrated ? 1 : Math.max(1, ...values);
  const edge = (step) => +((top * step) / STEPS).toPrecision(2);
  const steps = Array.from({ length: STEPS }, (_, step) => [step, `${edge(step)}–${edge(step + 1)}`]);
  byId("legend").replaceChildren(...[...steps, ["none", "not read"]].map(([step, text]) => {
    const item = element("li", text);
    item.dataset.step = step;
    return item;
  }));
  byId("meaning").textContent = MEANINGS[name] ?? "";
  answers.forEach((answer) => answer.colour(name, top));
}

function requests() {
  const names = field.entities.value.split("|").map((name) => name.trim()).filter(Boolean);
  const plain = {
    model,
    messages: [{ role: "user", content: field.question.value }],
    temperature: 0,
    max_tokens: field.max_tokens.valueAsNumber,
    entities: !names.length && profile.finder ? "auto" : names,
    scores: [...field.score.options].map((option) => option.value),
  };
  if (field.guard.value) {
    plain.guard = { action: field.guard.value };
    if (field.max_risk.value) plain.guard.max_risk = field.max_risk.valueAsNumber;
  }
  if (!field.direction.value) return [["Plain", plain]];
  const item = { direction: field.direction.value, op: field.op.value };
  if (sizeName()) item[sizeName()] = field.size.valueAsNumber;
  if (field.layer.value) item.layers = [field.layer.valueAsNumber];
  const steered = ["Steered", { ...plain, steering: [item] }];
  return field.compare.checked ? [["Plain", plain], steered] : [steered];
}

async function ask() {
  running?.abort();
  const own = (running = new AbortController());
  const asked = requests();
  answers = asked.map(([title]) => new Answer(title));
  byId("answers").replaceChildren(...answers.map((answer) => answer.root));
  byId("error").textContent = "";
  field.stop.disabled = false;
  await Promise.all(answers.map(async (answer, index) => {
    try {
      for await (const chunk of chat(asked[index][1], own.signal)) {
        answer.add(chunk);
        colour();
      }
    } catch (error) {
      if (!own.signal.aborted) byId("error").textContent = error.message;
    }
    answer.finish();
  }));
  if (running === own) field.stop.disabled = true;
}

async function copy(write) {
  if (!form.reportValidity()) return;
  const snippet = Object.assign(byId("snippet"), { hidden: false, textContent: write(requests().at(-1)[1]) });
  try {
    await navigator.clipboard.writeText(snippet.textContent);
    byId("copied").textContent = "Copied.";
  } catch { // Browsers give no clipboard to plain HTTP from another machine.
    getSelection().selectAllChildren(snippet);
    byId("copied").textContent = "Selected below. Press Ctrl+C.";
  }
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  useKey(event.target.elements.key.value.trim());
  connect();
};
form.onsubmit = (event) => {
  event.preventDefault();
  ask();
};
form.onchange = refresh;
field.question.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
field.stop.onclick = () => running.abort();
field.curl.onclick = () => copy(asCurl);
field.python.onclick = () => copy(asPython);
connect();
