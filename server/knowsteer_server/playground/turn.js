// One turn of the chat: its question, the document that went with it, and its answers.

import { Answer } from "./answer.js";
import { element, fromTemplate, spliced } from "./dom.js";
import { contextOf, requestOf, sidesOf } from "./requests.js";
import { count } from "./words.js";

const ASIDE = "You asked again, and that did not finish. The chat goes on from the answer above.";

export class Turn {
  root = fromTemplate("turn");
  context = contextOf();
  aside = false; // It is shown, but is no part of the chat.

  constructor(question, earlier, settings) {
    this.question = question;
    this.answers = sidesOf(settings).map((side) => {
      const history = historyOf(earlier, side);
      const pairs = history.map(({ question, answer }) => [question, answer.content]);
      const inherited = history.flatMap(({ answer }) => answer.changesBeyond(side));
      const request = requestOf(side, this.context, [...pairs.flat(), question]);
      return new Answer({ ...side, inherited }, request, settings, (found) => this.#point(found));
    });
    this.#part(".question").textContent = question;
    this.#part(".note").textContent = changes(earlier.at(-1)?.context, this.context);
    this.#part(".answers").append(...this.answers.map((answer) => answer.root));
    this.#attach(this.context.document);
  }

  // What must be in view when the answers start.
  get top() {
    return this.#part(this.context.document ? ".attached" : ".answers").offsetTop;
  }

  setAside() {
    this.aside = this.#part(".question").hidden = true;
    this.#part(".note").textContent = ASIDE;
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }

  #attach(text) {
    const size = count([...text].length, "character");
    this.#part(".attached").hidden = !text;
    this.#part(".attached summary").textContent = `Attached document, ${size}`;
    this.#part(".passages").textContent = text;
  }

  // The best source comes first. Only the document's own box scrolls, so the pointer stays put.
  #point(sources) {
    const box = this.#part(".passages");
    const inDocument = sources.filter((source) => source.document != null);
    const marks = new Map();
    const mark = (source, text) => marks.set(source, element("mark", text)).get(source);
    box.replaceChildren(...spliced(this.context.document, inDocument, mark));
    const best = marks.get(inDocument[0]);
    if (!best) return;
    best.className = "best";
    box.scrollTop = best.offsetTop - Math.max(0, box.clientHeight - best.offsetHeight) / 2;
  }
}

// A side goes on from the answers that it could have given itself, where a turn has one. A turn
// with no answer is left out, since many chat templates need the roles to alternate.
function historyOf(turns, side) {
  const isOwn = (answer) => !answer.changesBeyond(side).length;
  return turns
    .map(({ question, answers }) => ({ question, answer: answers.findLast(isOwn) ?? answers[0] }))
    .filter(({ answer }) => answer.content.trim());
}

function changes(before, now) {
  const changed = Object.entries({ system: "system prompt", document: "document" })
    .filter(([key]) => before && before[key] !== now[key])
    .map(([key, name]) => `${now[key] ? "a new" : "no"} ${name}`);
  return changed.length ? `From here on, the model has ${changed.join(" and ")}.` : "";
}
