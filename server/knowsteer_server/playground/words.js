// The API's terms and results, in plain words.

export const MARKS = {
  claims:
    "Each sentence ends with its risk, from 0 to 1. Its names, numbers and dates are shaded by " +
    "theirs. Point at a sentence to see what its risk means, and what it rests on.",
  known: "The token ends a name that the model recognises.",
  unknown: "The token ends a name that the model does not recognise.",
  epistemic: "The model was unsure here, where a larger one would have been sure.",
  entropy: "How unsure the model was of this token, in nats.",
};

// What a risk is the chance of, on each basis.
const RISKS = {
  documents: "risk of being unsupported",
  memory: "risk of being false",
  none: "risk (it was taken for fiction or small talk)",
};

export const ACTIONS = {
  answer: {
    "": "A guard can hold back what is likely to be wrong. Choose what it should do.",
    flag: "Reports the first risky sentence, and changes nothing.",
    abstain: "Holds each sentence until it passes. Drops the first risky one, and stops there.",
    retry: "Has the model write a risky sentence again. If every try fails, it stops there.",
    steer: "Drops a risky sentence, and steers the model towards saying that it does not know.",
  },
  prompt: {
    "": "A guard can stop a question that the model is likely to get wrong.",
    flag: "Reports a risky question, and changes nothing.",
    abstain: "Gives no answer to a risky question.",
    steer: "On a risky question, steers the model towards saying that it does not know.",
  },
};

export const OPS = {
  add: "Pushes the model's activations along the direction.",
  ablate: "Removes the direction from the activations at these layers.",
  clamp: "Holds the activations at a fixed value along the direction.",
  orthogonalize: "Acts as if these layers' weights could not write the direction at all.",
};

export const DIRECTIONS = {
  known: "Makes the model act as if it knew the subject.",
  unknown: "Makes the model act as if it did not know the subject.",
  known_latent: "The latent that best marks a name that the model knows.",
  unknown_latent: "The latent that best marks a name that the model does not know.",
};

export const score = (value) => (value == null ? "not read" : value.toFixed(2));
export const riskOn = (basis) => RISKS[basis] ?? "risk";
export const amount = (value) => String(+value.toPrecision(4));
export const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;

export function nameOf({ direction, sae, latent }) {
  return direction ?? (sae ? `${sae}/${latent}` : "a vector");
}

export function titleOf({ steered, unmet, guarded }, verdict) {
  if (verdict?.triggered && verdict.action === "steer") {
    return steered ? "Steered by you and by the guard" : "Steered by the guard";
  }
  if (steered) return guarded ? "Steered and guarded" : "Steered";
  if (unmet) return guarded ? "Guarded, and not steered" : "Not steered";
  return guarded ? "Guarded" : "Plain";
}

// A risk and its limit, with enough digits to show which is higher.
export function compared(value, limit) {
  if (value == null || limit == null) return [score(value), ""];
  let digits = 2;
  while (value > limit && value.toFixed(digits) === limit.toFixed(digits)) digits++;
  const side = value > limit ? "over" : "within";
  return [value.toFixed(digits), `${side} the limit of ${limit.toFixed(digits)}`];
}

// The tag at a sentence's end. A loose limit lets a sentence pass, but does not make it supported.
export function standing({ risk, basis, usual }) {
  const amount = `risk ${score(risk)}`;
  if (risk == null || usual == null || basis !== "documents") return amount;
  return `${risk > usual ? "not supported" : "supported"} · ${amount}`;
}

export function explanation({ risk, basis, limit, usual, sources }, messages) {
  const measure = compared(risk, limit).filter(Boolean).join(", ");
  const told = `This sentence's ${riskOn(basis)} is ${measure}.`;
  if (basis !== "documents") return told;
  if (!sources.length) {
    return `${told} ${risk > usual ? "It could still be true." : "No one passage matches it."}`;
  }
  const [{ message, text }] = sources;
  const roles = { system: "the system prompt", user: "your message" };
  return `${told} From ${roles[messages[message]?.role] ?? "the document"}: “${text}”`;
}

// What an answer's one risk belongs to, and what it means.
export function judged({ on, action, triggered, score: name, basis }) {
  const other = ["claims", "risk"].includes(name) ? "" : `${name} score`;
  if (on === "prompt") return `The question's ${other || "risk of a false answer"}`;
  const failed = action === "flag" ? "First flagged" : "First dropped";
  return `${triggered ? failed : "Riskiest"} sentence's ${other || riskOn(basis)}`;
}

export function culprit({ action, claim, entity }) {
  if (entity) return `The least known name is “${entity}”.`;
  return action === "flag" && claim?.text ? `The claim most in doubt is “${claim.text}”.` : "";
}

export function inheritance(changes) {
  if (!changes.length) return "";
  const how = [...new Set(changes)].join(" or ");
  return `This goes on from earlier answers that were ${how}. Start a new chat for a fair test.`;
}

// `retries` counts over the whole answer, and each sentence is `allowed` its own.
export function outcome({ on, action, triggered, retries, abstained }, allowed) {
  if (!triggered) return "The guard passed this.";
  if (action === "flag") return "The guard flagged this, and changed nothing.";
  if (on !== "answer") {
    return action === "steer" ? "The guard steered the model." : "The guard gave no answer.";
  }
  if (action === "abstain") return "The guard dropped a sentence, and stopped there.";
  if (action === "steer") {
    const then = abstained ? " Another sentence failed, so it stopped there." : "";
    return `The guard dropped a sentence, and steered the rest.${then}`;
  }
  const rewrote = (n) => `The guard had risky text written again ${count(n, "time")}`;
  if (!abstained) return `${rewrote(retries)}, until all had passed.`;
  const failed = `was written again ${count(allowed, "time")} and never passed`;
  if (retries === allowed) return `A sentence ${failed}, so the guard dropped it and stopped.`;
  const mended = `${rewrote(retries - allowed)}, and that passed.`;
  return `${mended} A later sentence ${failed}, so the guard dropped it and stopped.`;
}

// One item of the receipt.
export function applied(step, dose) {
  if (!step.when) return effect(step, dose);
  const { score: name, value, above, below } = step.when;
  const needed = above == null ? `below ${below}` : `above ${above}`;
  const reason = `${name} had to be ${needed}, and was ${score(value)}.`;
  const result = step.applied ? effect(step, dose) : `Did not apply “${nameOf(step)}”.`;
  return `${result} The score ${reason}`;
}

function effect(step, dose) {
  const { op, alpha, value, layers, start, end } = step;
  const name = `“${nameOf(step)}”`;
  const where = layersOf(layers);
  if (op === "orthogonalize") {
    const always = step.at_load ? ", as this server does for every request" : "";
    return `Removed ${name} from the weights of ${where}${always}.`;
  }
  const place = `at ${where}, on ${tokensOf(start, end)}`;
  if (op === "ablate") return `Removed ${name} ${place}.`;
  if (op === "clamp") return `Held ${name} at ${amount(value)}, ${place}.`;
  const sum = dose ? ` (strength ${amount(alpha / dose)} × dose ${amount(dose)})` : "";
  return `Added ${name} ${place}, with a length of ${amount(alpha)}${sum}.`;
}

function layersOf(layers) {
  if (layers.length === 1) return `layer ${layers[0]}`;
  const unbroken = layers.length > 2 && layers.at(-1) - layers[0] === layers.length - 1;
  return `layers ${unbroken ? `${layers[0]} to ${layers.at(-1)}` : layers.join(", ")}`;
}

function tokensOf(start, end) {
  if (end == null) return start ? `every token from number ${start}` : "every token";
  return end - start === 1 ? `token ${start}` : `tokens ${start} to ${end - 1}`;
}

export function knowledgeOf({ risk, answerable, warnings = [] }) {
  const lines = [];
  if (risk != null) lines.push(`From the question alone, the risk of error was ${score(risk)}.`);
  if (answerable != null) {
    const held = "The chance that the document or earlier turns hold the answer";
    lines.push(`${held} was ${score(answerable)}.`);
  }
  return [...lines, ...warnings].join("\n");
}
