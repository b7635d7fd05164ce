// The turns of the chat: asking, keeping and showing them.

import { Answer } from "./answer.js";
import { stream } from "./api.js";
import { byId, fromTemplate } from "./dom.js";
import { chosenScale, drawLegend } from "./marks.js";
import { messagesOf, sidesOf } from "./requests.js";

const HEADROOM = 72; // Pixels of the question that stay in view above its answers.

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

  // With `again`, the turn takes the last one's place. If the server refuses it, the chat is left
  // as it was, and the error is thrown with `refused` set.
  async ask(question, { again = false } = {}) {
    const before = this.#turns;
    const earlier = again ? before.slice(0, -1) : before;
    const turn = this.#newTurn(question, earlier);
    this.#show([...earlier, turn]);
    const running = (this.#running = new AbortController());
    const errors = await Promise.all(turn.answers.map((each) => this.#receive(each, running)));
    const refusal = errors.find((error) => error?.refused);
    if (refusal && this.last === turn) this.#show(before);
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
    const sides = sidesOf(this.#settings);
    const doseOf = (step) => this.#settings.doseOf(step);
    const answers = sides.map((side, index) => {
      const history = historyOf(earlier, index < sides.length - 1 ? 0 : -1);
      return new Answer(side, messagesOf(history, question), doseOf);
    });
    const root = fromTemplate("turn");
    root.querySelector(".question").textContent = question;
    root.querySelector(".answers").append(...answers.map((answer) => answer.root));
    return { question, answers, root };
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

  #show(turns) {
    this.#turns = turns;
    byId("turns").replaceChildren(...turns.map((turn) => turn.root));
    this.draw();
    this.#follow();
  }

  // The chat follows an answer until the reader scrolls.
  #update(answer) {
    const following = byId("chat").scrollTop === this.#scrolledTo;
    this.draw(answer);
    if (following) this.#follow();
  }

  #follow() {
    const answers = this.last?.root.querySelector(".answers");
    byId("chat").scrollTop = answers ? answers.offsetTop - HEADROOM : 0;
    this.#scrolledTo = byId("chat").scrollTop;
  }
}

// Each column goes on from its own answers. A turn with no answer is left out, since many chat
// templates need the roles to alternate.
function historyOf(turns, column) {
  return turns
    .map(({ question, answers }) => [question, answers.at(column).content])
    .filter(([, answer]) => answer.trim());
}
