// One answer: what has arrived of it, and its card.

import { element, fromTemplate, redraw, write } from "./dom.js";
import { withSentences, withTokens } from "./marks.js";
import * as words from "./words.js";

const ENDINGS = {
  length: "Cut off: the answer reached Max tokens, or the model's own limit.",
  stopped: "Stopped: you ended this answer.",
  abort: "Stopped: the server ended this answer.",
  failed: "Failed: this answer broke off.",
};
const EMPTY = "Empty: the model ended its turn without a word.";
const MOVED = "Steering moves the scores, so they no longer show what the model knows.";

export class Answer {
  root = fromTemplate("answer");
  started = false;
  content = "";
  tokens = [];
  #reasoning = "";
  #claims = [];
  #sentences = [];
  #side;
  #settings;
  #point; // It shows a sentence's sources in the document.
  #told;
  #verdict;
  #ending; // The server's `finish_reason`, or else "stopped" or "failed".

  constructor(side, request, settings, point) {
    this.request = request;
    this.#side = side;
    this.#settings = settings;
    this.#point = point;
    this.#part(".note").textContent = words.inheritance(side.inherited);
  }

  get finished() {
    return !["stopped", "abort", "failed"].includes(this.#ending);
  }

  // The ways in which this answer was changed, and in which `side` changes none.
  changesBeyond(side) {
    const { steered, guarded } = this.#side;
    const made = { steered, guarded: guarded && this.#verdict?.triggered };
    return Object.keys(made).filter((change) => made[change] && !side[change]);
  }

  add({ choices: [choice], knowledge, guard, steering }) {
    const delta = choice?.delta ?? {};
    this.started = true;
    this.content += delta.content ?? "";
    this.#reasoning += delta.reasoning ?? "";
    this.#claims.push(...(delta.claims ?? []));
    this.#sentences.push(...(delta.sentences ?? []).map((each) => this.#completed(each)));
    this.tokens.push(...(delta.token_scores ?? []).filter(({ token }) => token));
    this.#verdict = guard ?? this.#verdict;
    this.#ending = choice?.finish_reason ?? this.#ending;
    if (knowledge) this.#drawKnowledge(knowledge);
    if (steering?.length) this.#drawReceipt(steering);
  }

  end(ending) {
    this.#ending ??= ending;
    this.root.removeAttribute("aria-busy");
  }

  draw(scale) {
    const title = words.titleOf(this.#side, this.#verdict);
    this.root.ariaLabel = title;
    write(this.#part("h2"), title);
    write(this.#part(".state"), this.#state());
    this.#part(".state").classList.toggle("ended", Boolean(this.#ending));
    this.#drawText(scale);
    if (this.#verdict) this.#drawVerdict(this.#verdict);
    if (this.#ending) this.#drawRisk(this.#verdict ?? this.#riskiest());
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }

  #completed(sentence) {
    const { start, end, basis } = sentence;
    const claims = this.#claims.filter((claim) => claim.start < end && claim.end > start);
    const limit = this.#settings.limitOf(this.#side.guard, basis);
    return { ...sentence, claims, limit, usual: this.#settings.usualLimit(basis) };
  }

  // What a guard would judge, in the form of its verdict.
  #riskiest() {
    const [worst] = this.#sentences.toSorted((one, other) => (other.risk ?? 2) - (one.risk ?? 2));
    return worst && { on: "answer", score: "claims", value: worst.risk, basis: worst.basis };
  }

  // The guard's own words, if they end the content.
  get #abstention() {
    const { on, action, triggered, abstained } = this.#verdict ?? {};
    const abstains = on === "answer" ? abstained : triggered && action === "abstain";
    const message = this.#side.guard?.message;
    return abstains && this.content.endsWith(message) ? message : "";
  }

  #state() {
    if (this.#ending) return ENDINGS[this.#ending] ?? (this.content.trim() ? "" : EMPTY);
    const { guarded, guard } = this.#side;
    if (guarded && guard.on === "answer") return "The guard holds each sentence until it passes…";
    return this.started ? "" : "Waiting for the model…";
  }

  #drawText(scale) {
    const instead = this.#abstention;
    const text = this.content.slice(0, this.content.length - instead.length);
    const tell = (values) => write(this.#part(".values"), values);
    const explain = (sentence) => {
      this.#told = sentence;
      tell(words.explanation(sentence, this.request.messages));
      this.#point(sentence.sources);
    };
    if (this.#part(".text").classList.contains("claims") === Boolean(scale.name)) {
      this.#told = null; // The marks have changed their kind.
      tell("");
    }
    const nodes = scale.name
      ? withTokens(text, this.tokens, scale, tell)
      : withSentences(text, this.#sentences, this.#told, explain);
    redraw(this.#part(".text"), nodes);
    this.#part(".text").classList.toggle("claims", !scale.name);
    write(this.#part(".reasoning"), scale.name ? "" : this.#reasoning); // Tokens include it.
    write(this.#part(".instead"), instead);
  }

  #drawVerdict(verdict) {
    const { on, action, triggered, abstained, retries, claim } = verdict;
    const allowed = this.#side.guard?.retries;
    const told = [words.outcome(verdict, allowed), words.culprit(verdict)];
    write(this.#part(".verdict"), told.join(" ").trim());
    this.#part(".verdict").classList.toggle("fired", triggered);
    if (on !== "answer" || action === "flag" || !triggered) return;
    const dropped = this.#part(".dropped");
    const replaced = action === "retry" && !abstained;
    dropped.replaceChildren(replaced ? "Replaced a sentence" : "Dropped a sentence");
    // The verdict names the first claim that failed, and the answer may have ended at a later one.
    if (!claim?.text || (abstained && (action === "steer" || retries > allowed))) return;
    dropped.append(" that said ", element("s", claim.text, { dir: "auto" }));
  }

  #drawRisk(verdict) {
    if (!verdict || (verdict.value == null && verdict.triggered === false)) return;
    const [value, side] = words.compared(verdict.value, verdict.threshold);
    this.#part(".risk").hidden = false;
    this.#part(".risk label span").textContent = words.judged(verdict);
    this.#part("meter").value = verdict.value ?? 0;
    this.#part(".risk strong").textContent = value;
    this.#part(".limit").textContent = side;
  }

  #drawReceipt(steps) {
    const lines = steps.map((step) => words.applied(step, this.#settings.doseOf(step)));
    const moved = steps.some((step) => !step.at_load && step.applied !== false);
    if (moved) lines.push(MOVED);
    else if (this.#side.steered) Object.assign(this.#side, { steered: false, unmet: true });
    this.#part(".receipt").textContent = lines.join("\n");
  }

  #drawKnowledge(knowledge) {
    const [text, { entities }] = [words.knowledgeOf(knowledge), knowledge];
    this.#part("details").hidden = !text && !entities.length;
    this.#part(".knowledge").textContent = text;
    this.#part(".names").hidden = !entities.length;
    for (const { text: name, known, unknown, keen } of entities) {
      const cells = [name, ...[known, unknown, keen].map(words.score)];
      const row = this.#part("tbody").insertRow();
      row.append(...cells.map((cell) => element("td", cell, { dir: "auto" })));
    }
  }
}
