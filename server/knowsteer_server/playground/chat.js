// The turns of the chat: asking, keeping and showing them.

import { stream } from "./api.js";
import { byId } from "./dom.js";
import { chosenScale, drawLegend } from "./marks.js";
import { Turn } from "./turn.js";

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

  // With `again`, the turn takes the last one's place, but only if it finishes. If the server
  // refuses a turn, the chat is left as it was, and the error is thrown with `refused` set.
  async ask(question, { again }) {
    const before = this.#turns;
    const kept = before.filter((turn) => !turn.aside);
    const earlier = again ? kept.slice(0, -1) : kept;
    const turn = new Turn(question, earlier, this.#settings);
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

  #setAside(turn, kept) {
    turn.setAside();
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
    byId("chat").scrollTop = turn ? turn.top - HEADROOM : 0;
    this.#scrolledTo = byId("chat").scrollTop;
  }
}
