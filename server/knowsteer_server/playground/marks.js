// Marking an answer's text: its sentences and claims by their risk, or its tokens by a score.

import { byId, element, spliced } from "./dom.js";
import { MARKS, riskOn, score, standing } from "./words.js";

const STEPS = 5;
const PLACE = ["index", "token", "offset"];

// The scores that each token has. Those that can be explained come first.
export function scoreNames({ readouts, limits }) {
  const perToken = (name) => ["token", "previous"].includes(readouts[name]?.read_at);
  const names = [...Object.keys(MARKS), ...Object.keys(readouts)].filter(perToken);
  return [...new Set(names)].slice(0, limits.scores);
}

export function offerMarks(profile) {
  if (profile.claims) byId("mark").append(new Option("sentences, by risk", ""));
  byId("mark").append(...scoreNames(profile).map((name) => new Option(`tokens, by ${name}`, name)));
}

// The chosen score's `name`, which is empty for risks, and the `top` of its scale. A raw score has
// no top of its own, so the highest in the chat is used.
export function chosenScale(profile, answers) {
  const name = byId("mark").value;
  if (!name || profile.readouts[name].calibrated) return { name, top: 1 };
  const tokens = answers.flatMap((answer) => answer.tokens);
  return { name, top: tokens.reduce((top, token) => Math.max(top, token[name] ?? 0), 1) };
}

export function drawLegend({ name, top }) {
  const edge = (step) => +((top * step) / STEPS).toPrecision(2);
  const items = Array.from({ length: STEPS }, (_, step) =>
    stepped("li", `${edge(step)}–${edge(step + 1)}`, (step + 0.5) / STEPS));
  if (name) items.push(stepped("li", "not read", null));
  byId("legend").className = name ? "" : "claims";
  byId("legend").replaceChildren(...items);
  byId("meaning").textContent = name
    ? `${MARKS[name] ?? "A score from this server's profile."} Point at a token for its numbers.`
    : MARKS.claims;
}

// Each sentence has its `claims`, the `limit` over which it fails, and the profile's `usual` one.
// `told` is the sentence that was last explained.
export function withSentences(text, sentences, told, tell) {
  const nodes = spliced(text, sentences, (sentence, part) => {
    const { start, claims, risk, basis, limit } = sentence;
    const span = element("span", "", { className: "sentence" });
    const within = (claim) => ({ ...claim, start: claim.start - start, end: claim.end - start });
    const own = claims.map(within);
    span.append(...spliced(part, own, (claim, words) => claimMark(words, claim.risk, basis)));
    const fails = risk == null || risk > limit;
    Object.assign(span.dataset, { basis, fails, standing: standing(sentence) });
    span.classList.toggle("told", sentence === told);
    span.onmouseenter = () => {
      span.parentElement.querySelector(".told")?.classList.remove("told");
      span.classList.add("told");
      tell(sentence);
    };
    return span;
  });
  walkable(nodes.filter((node) => node instanceof Element));
  return nodes;
}

function claimMark(text, risk, basis) {
  const mark = stepped("mark", text, risk);
  mark.dataset.risk = score(risk);
  mark.title = `This claim's ${riskOn(basis)}: ${score(risk)}`;
  return mark;
}

export function withTokens(text, tokens, { name, top }, tell) {
  const spans = tokens.map((scores) => {
    const span = stepped("span", scores.token, scores[name] == null ? null : scores[name] / top);
    const names = Object.keys(scores).filter((each) => !PLACE.includes(each));
    span.title = names.map((each) => `${each} ${score(scores[each])}`).join(" · ");
    span.onmouseenter = () => tell(`${JSON.stringify(scores.token)}: ${span.title}`);
    return span;
  });
  walkable(spans);
  // The guard can pass the start of a token whose end it drops.
  const scored = tokens.map(({ token }) => token).join("");
  return text.startsWith(scored) ? [...spans, text.slice(scored.length)] : spans;
}

// An answer is one stop for Tab, and the arrow keys move through its parts.
function walkable(spans) {
  for (const [index, span] of spans.entries()) {
    span.tabIndex = index ? -1 : 0;
    span.onkeydown = (event) => move(event, spans, index);
    span.onfocus = () => {
      for (const each of spans) each.tabIndex = each === span ? 0 : -1;
      span.onmouseenter();
    };
  }
}

function move(event, spans, index) {
  const moves = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: spans.length - 1 };
  const next = spans[moves[event.key]];
  if (!next) return;
  event.preventDefault();
  next.focus();
}

function stepped(tag, text, share) {
  const node = element(tag, text);
  const step = Math.max(0, Math.min(Math.floor(share * STEPS), STEPS - 1));
  node.dataset.step = share == null ? "none" : step;
  return node;
}
