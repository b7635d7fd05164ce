// The turns of the chat: asking, keeping and showing them.

import { Answer } from "./answer.js";
import { stream } from "./api.js";
import { byId, element, fromTemplate } from "./dom.js";
import { chosenScale, drawLegend } from "./marks.js";
import { messagesOf, sidesOf } from "./requests.js";

const HEADROOM = 72; // Pixels of the question that stay in view above its answers.
const ASIDE = "You asked again, and that did not finish. The chat goes on from the answer above.";

export class Chat {
  #turns = [];
  #settings;
  #running;
  #scrolledTo;

  constructor(settings) {
    this.#settings = settings;
  }

  get last() {
    return this.#turns.at(-1);
  }

  // With `again`, the turn takes the last one's place, but only if it finishes. If the server
  // refuses a turn, the chat is left as it was, and the error is thrown with `refused` set.
  async ask(question, { again }) {
    const before = this.#turns;
    const kept = before.filter((turn) => !turn.aside);
    const earlier = again ? kept.slice(0, -1) : kept;
    const turn = this.#newTurn(question, earlier);
    this.#show([...earlier, turn]);
    const running = (this.#running = new AbortController());
    const errors = await Promise.all(turn.answers.map((each) => this.#receive(each, running)));
    if (this.last !== turn) return; // The chat was cleared.
    const refusal = errors.find((error) => error?.refused);
    if (refusal) this.#show(before);
    else if (again && !turn.answers.every((answer) => answer.finished)) this.#setAside(turn, kept);
    this.draw();
    const error = refusal ?? errors.find(Boolean);
    if (error) throw error;
  }

  stop() {
    this.#running?.abort();
  }

  clear() {
    this.stop();
    this.#show([]);
  }

  draw(only) {
    const answers = this.#turns.flatMap((turn) => turn.answers);
    const scale = chosenScale(this.#settings.profile, answers);
    drawLegend(scale);
    for (const answer of only ? [only] : answers) answer.draw(scale);
  }

  #newTurn(question, earlier) {
    const doseOf = (step) => this.#settings.doseOf(step);
    const answers = sidesOf(this.#settings).map((side) => {
      const history = historyOf(earlier, side);
      const pairs = history.map(({ question, answer }) => [question, answer.content]);
      const inherited = history.flatMap(({ answer }) => answer.changesBeyond(side));
      return new Answer({ ...side, inherited }, messagesOf(pairs, question), doseOf);
    });
    const root = fromTemplate("turn");
    root.querySelector(".question").textContent = question;
    root.querySelector(".answers").append(...answers.map((answer) => answer.root));
    return { question, answers, root };
  }

  #setAside(turn, kept) {
    turn.aside = true;
    turn.root.querySelector(".question").replaceWith(element("p", ASIDE, { className: "note" }));
    this.#show([...kept, turn], kept.at(-1));
  }

  // Returns the error that ended the answer, if one did.
  async #receive(answer, running) {
    try {
      for await (const chunk of stream(answer.request, running.signal)) {
        answer.add(chunk);
        this.#update(answer);
      }
      answer.end("stop");
    } catch (error) {
      answer.end(running.signal.aborted ? "stopped" : "failed");
      if (running.signal.aborted) return;
      if (!answer.started) running.abort(); // The other side is of no use alone.
      return Object.assign(error, { refused: !answer.started });
    } finally {
      this.#update(answer);
    }
  }

  #show(turns, followed = turns.at(-1)) {
    this.#turns = turns;
    byId("turns").replaceChildren(...turns.map((turn) => turn.root));
    this.draw();
    this.#follow(followed);
  }

  // The chat follows an answer until the reader scrolls.
  #update(answer) {
    const following = byId("chat").scrollTop === this.#scrolledTo;
    this.draw(answer);
    if (following) this.#follow(this.last);
  }

  #follow(turn) {
    const answers = turn?.root.querySelector(".answers");
    byId("chat").scrollTop = answers ? answers.offsetTop - HEADROOM : 0;
    this.#scrolledTo = byId("chat").scrollTop;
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
