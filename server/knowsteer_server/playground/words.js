// The API's terms and results, in plain words.

export const MARKS = {
  claims:
    "A claim is a name, number or date that the model supplied. " +
    "Its risk, from 0 to 1, is the chance that it is wrong.",
  known: "The token ends a name that the model recognises.",
  unknown: "The token ends a name that the model does not recognise.",
  epistemic: "The model was unsure here, where a larger one would have been sure.",
  entropy: "How unsure the model was of this token, in nats.",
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
export const amount = (value) => String(+value.toPrecision(4));
export const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;

export function nameOf({ direction, sae, latent }) {
  return direction ?? (sae ? `${sae}/${latent}` : "a vector");
}

export function titleOf({ steered, guarded }, verdict) {
  if (verdict?.triggered && verdict.action === "steer") {
    return steered ? "Steered by you and by the guard" : "Steered by the guard";
  }
  if (steered) return guarded ? "Steered and guarded" : "Steered";
  return guarded ? "Guarded" : "Plain";
}

// What the guard judged, and how that compares with its limit.
export function finding({ on, score: name, value, threshold, claim, entity, triggered }) {
  let subject = on === "answer" ? "A sentence" : "The question";
  if (on === "answer" && !triggered) subject = "The riskiest sentence";
  if (claim) subject = claim.text ? `The claim “${claim.text}”` : "A claim";
  if (value == null) return `${subject} could not be scored.`;
  const measure = ["claims", "risk"].includes(name) ? "a risk" : `a ${name} score`;
  const limit = `${triggered ? "over" : "within"} the limit of ${score(threshold)}`;
  const weakest = entity ? ` The least known name is “${entity}”.` : "";
  return `${subject} had ${measure} of ${score(value)}, ${limit}.${weakest}`;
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
