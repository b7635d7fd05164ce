// One answer as it arrives. Text from the model or the user only ever becomes a text node.

export const STEPS = 5;
const PLACE = ["index", "token", "offset"];
const number = (value) => (value == null ? "not read" : value.toFixed(2));

export function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

export class Answer {
  tokens = [];

  constructor(title) {
    this.root = document.querySelector("#answer").content.firstElementChild.cloneNode(true);
    this.part("h2").textContent = title;
    this.root.setAttribute("aria-label", title);
    this.root.setAttribute("aria-busy", "true");
    this.part(".values").textContent = "Waiting for the model…";
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  add(chunk) {
    if (chunk.knowledge) this.#summarise(chunk);
    const delta = chunk.choices[0]?.delta ?? {};
    if (delta.token_scores?.length) delta.token_scores.forEach((scores) => this.#addToken(scores));
    else this.part(".text").append(delta.content ?? delta.refusal ?? "");
  }

  finish() {
    this.root.removeAttribute("aria-busy");
    if (!this.tokens.length) this.part(".values").textContent = "";
  }

  colour(name, top) {
    for (const { span, scores } of this.tokens) {
      const value = scores[name];
      span.dataset.step = value == null ? "none" : Math.min(Math.floor((value / top) * STEPS), STEPS - 1);
    }
  }

  // An answer is one stop for Tab, and the arrow keys move through its tokens.
  #addToken(scores) {
    if (!scores.token) return;
    const span = element("span", scores.token);
    const index = this.tokens.push({ span, scores }) - 1;
    const names = Object.keys(scores).filter((name) => !PLACE.includes(name));
    span.title = names.map((name) => `${name} ${number(scores[name])}`).join(" · ");
    span.tabIndex = index ? -1 : 0;
    span.onmouseenter = span.onfocus = () => {
      this.part(".values").textContent = `${JSON.stringify(scores.token)}: ${span.title}`;
    };
    span.onkeydown = (event) => {
      const moves = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: this.tokens.length - 1 };
      const next = this.tokens[moves[event.key]]?.span;
      if (!next) return;
      event.preventDefault();
      span.tabIndex = -1;
      next.tabIndex = 0;
      next.focus();
    };
    if (!index) this.part(".values").textContent = "Point at a token, or Tab here and use the arrow keys.";
    this.part(".text").append(span);
  }

  #summarise({ knowledge: { risk, entities }, guard, steering }) {
    this.part(".risk").hidden = risk == null;
    this.part("meter").value = risk ?? 0;
    this.part(".risk strong").textContent = number(risk);
    this.part("table").hidden = !entities.length;
    for (const { text, known, unknown, keen } of entities) {
      const cells = [text, ...[known, unknown, keen].map(number)];
      this.part("tbody").insertRow().append(...cells.map((cell) => element("td", cell)));
    }
    if (guard) {
      const outcome = guard.triggered ? `Guard fired (${guard.action})` : "Guard passed";
      const about = guard.entity ? ` Least known: ${guard.entity}.` : "";
      this.part(".verdict").classList.toggle("fired", guard.triggered);
      this.part(".verdict").textContent =
        `${outcome}: risk ${number(guard.value)}, threshold ${number(guard.threshold)}.${about}`;
    }
    this.part(".receipt").textContent = steering.map(applied).join(" ");
  }
}

function applied({ op, direction, alpha, value, layers, start, end }) {
  const size = alpha == null ? (value == null ? "" : ` to ${value}`) : ` × ${+alpha.toFixed(2)}`;
  const where = layers.length > 1 ? `${layers.length} layers` : `layer ${layers[0]}`;
  const tokens = end == null ? `${start} onward` : `${start} to ${end - 1}`;
  return `Applied: ${op} ${direction ?? "a latent"}${size} at ${where}, tokens ${tokens}.`;
}
