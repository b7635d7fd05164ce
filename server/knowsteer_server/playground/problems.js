// Showing what went wrong, under the name of the control that can mend it.

import { byId } from "./dom.js";

// The first pattern that matches an error's `param` gives the control.
const CONTROLS = [
  [/^steering.*\.layers/, "layers"],
  [/^steering.*\.op$/, "op"],
  [/^steering(.*\.(strength|alpha|value))?$/, "size"],
  [/^steering/, "source"],
  [/^guard\.max_risk/, "max-risk"],
  [/^guard\.retries/, "retries"],
  [/^guard\.message/, "abstention"],
  [/^guard\.(on|score)/, "on"],
  [/^guard/, "action"],
  [/^entities/, "names"],
  [/^max_(completion_)?tokens/, "max-tokens"],
  [/^temperature/, "temperature"],
  [/^claims/, "claims"],
  [/^scores/, "entropy"],
  [/^documents/, "document"],
  [/^grounded/, "grounded"],
  [/^messages/, "message"],
  [/^(q|latent)$/, "theme"],
];
const REWORDED = [
  [/^Input should/, "should"],
  [/^String should/, "should"],
  [/the items add up to a strength of/, "over all its layers, the strength adds up to"],
  [/gives alpha/, "gives a length of"],
  [/a smaller alpha/, "a smaller number"],
  [/Give "op": "ablate"/, "Choose ablate"],
];
const TOO_LONG = "the chat is too long for this model. Shorten this, or start a new chat.";

export class Mistake extends Error {
  constructor(control, cause) {
    super(`${nameOf(control)}: ${cause}`);
    this.control = control;
  }
}

const nameOf = (control) => control.labels[0].textContent.trim();

// The browser's own bubble cannot point at a control that is out of view.
export function checkValidity(form) {
  const control = [...form.elements].find((each) => each.willValidate && !each.validity.valid);
  if (control) throw new Mistake(control, control.validationMessage);
}

function explained(error) {
  const { param, code, message, status } = error;
  if (!status || status >= 500) return error;
  if (status === 401) return new Mistake(byId("key"), "the server did not accept that key.");
  let id = CONTROLS.find(([pattern]) => pattern.test(param ?? ""))?.[1];
  if ((code === "context_length_exceeded" && id !== "max-tokens") || status === 413) {
    if (id !== "theme") return new Mistake(longestText(), TOO_LONG);
  }
  // Some chat templates refuse a system message, each in its own words.
  if ((id ?? "message") === "message" && /system/i.test(message)) id = "system";
  if (!id) return error;
  const cause = message.startsWith(`${param}: `) ? message.slice(param.length + 2) : message;
  return new Mistake(byId(id), REWORDED.reduce((text, pair) => text.replace(...pair), cause));
}

function longestText() {
  const texts = ["message", "document", "system"].map(byId);
  return texts.reduce((most, each) => (each.value.length > most.value.length ? each : most));
}

export function showProblem(error) {
  clearProblem();
  const { message, control } = explained(error);
  control?.setAttribute("aria-invalid", "true");
  const label = byId("settings").contains(control ?? null) ? `Go to ${nameOf(control)}` : "";
  showNotice(message, label, () => reveal(control));
}

// With a `label`, a button beside the message does `act`.
export function showNotice(message, label, act) {
  const [text, button] = byId("problem").children;
  byId("problem").hidden = false;
  text.textContent = message;
  Object.assign(button, { hidden: !label, textContent: label, onclick: act });
}

export function clearProblem() {
  byId("problem").hidden = true;
  document.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
}

function reveal(control) {
  byId("open-settings").ariaExpanded = true;
  control.closest("details")?.setAttribute("open", "");
  control.focus();
}
