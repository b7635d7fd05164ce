// The search for a latent to steer with.

import { get } from "./api.js";
import { byId, element } from "./dom.js";
import { Mistake, clearProblem, showProblem } from "./problems.js";
import { count, nameOf } from "./words.js";

const LIMIT = 6;

export async function search(choose) {
  const q = byId("theme").value.trim();
  if (byId("find").ariaDisabled === "true") return;
  if (!q) return showProblem(new Mistake(byId("theme"), "write a few words to search for."));
  clearProblem();
  byId("find").ariaDisabled = true;
  byId("found").replaceChildren();
  byId("n-found").textContent = "Searching…";
  try {
    const { data } = await get(`latents?${new URLSearchParams({ q, limit: LIMIT })}`);
    byId("found").append(...data.map((found) => entry(found, choose)));
    byId("n-found").textContent = data.length
      ? `Found ${count(data.length, "latent")}, best first.`
      : "None of this server's latents fires on that. Try other words.";
  } catch (error) {
    byId("n-found").textContent = "";
    showProblem(error);
  }
  byId("find").ariaDisabled = false;
}

function entry(found, choose) {
  const button = element("button", "", { type: "button", onclick: () => choose(found) });
  button.append(
    element("b", found.label, { dir: "auto" }),
    element("span", nameOf(found), { className: "quiet" }),
  );
  if (found.examples.length) {
    button.append(element("span", found.examples[0], { className: "quiet", dir: "auto" }));
  }
  const item = element("li");
  item.append(button);
  return item;
}
