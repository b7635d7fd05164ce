// The search for a latent to steer with.

import { get } from "./api.js";
import { byId, element } from "./dom.js";
import { Mistake, clearProblem, showProblem } from "./problems.js";
import { count, nameOf } from "./words.js";

const LIMIT = 6;
const N_EXAMPLES = 2;

export async function search(saes, choose) {
  const q = byId("theme").value.trim();
  if (byId("find").ariaDisabled === "true") return;
  if (!q) return showProblem(new Mistake(byId("theme"), "write a few words to search for."));
  clearProblem();
  byId("find").ariaDisabled = true;
  byId("found").replaceChildren();
  byId("n-found").textContent = "Searching…";
  try {
    const { data } = await get(`latents?${new URLSearchParams(queryOf(q, saes))}`);
    byId("found").append(...data.map((found) => entry(found, choose)));
    byId("n-found").textContent = data.length
      ? `Found ${count(data.length, "latent")}${data.length > 1 ? ", best first" : ""}.`
      : "None of this server's latents fires on that. Try other words.";
  } catch (error) {
    byId("n-found").textContent = "";
    showProblem(error);
  }
  byId("find").ariaDisabled = false;
}

// A latent can be named in full, or by its index alone where there is one SAE.
function queryOf(q, saes) {
  if (/^\d+$/.test(q) && saes.length === 1) return { latent: `${saes[0]}/${q}` };
  const named = saes.includes(/^(.+)\/\d+$/.exec(q)?.[1]);
  return named ? { latent: q } : { q, limit: LIMIT };
}

function entry(found, choose) {
  const button = element("button", "", { type: "button", onclick: () => choose(found) });
  const firing = found.word ? `, fires on “${found.word}”` : "";
  button.append(
    element("b", found.label, { dir: "auto" }),
    element("span", nameOf(found) + firing, { className: "quiet" }),
    ...found.examples.slice(0, N_EXAMPLES).map(example),
  );
  const item = element("li");
  item.append(button);
  return item;
}

// The server puts the word on which the latent fired between guillemets.
function example(passage) {
  const quote = element("q", "", { className: "quiet", dir: "auto" });
  const parts = passage.split(/«([^«»]*)»/);
  quote.append(...parts.map((part, index) => (index % 2 ? element("mark", part) : part)));
  return quote;
}
