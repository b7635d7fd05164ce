// A request as code to copy. The API key stays out of it.

import { BASE, hasKey } from "./api.js";
import { byId } from "./dom.js";

export function asCurl(request) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(`${BASE}/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey() ? ['-H "Authorization: Bearer $KNOWSTEER_API_KEY"'] : []),
    `-d ${quoted(JSON.stringify(request))}`,
  ].join(" \\\n  ");
}

export function asPython({ model, messages, temperature, max_tokens, ...extra_body }) {
  const named = Object.entries({ model, messages, temperature, max_tokens, extra_body });
  const key = hasKey() ? 'os.environ["KNOWSTEER_API_KEY"]' : '"none"';
  return [
    ...(hasKey() ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(BASE)}, api_key=${key})`,
    "reply = client.chat.completions.create(",
    ...named.map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    "message = reply.choices[0].message",
    `print(message.content, ${extra_body.claims ? "message.sentences" : "reply.knowledge"})`,
  ].join("\n");
}

function literal(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map((pair) => pair.map(literal).join(": "));
  return `{${pairs.join(", ")}}`;
}

export async function copy(code) {
  const snippet = Object.assign(byId("snippet"), { hidden: false, textContent: code });
  snippet.scrollIntoView({ block: "nearest" });
  try {
    await navigator.clipboard.writeText(code);
    byId("copied").textContent = "Copied.";
  } catch { // Browsers give no clipboard to plain HTTP from another machine.
    getSelection().selectAllChildren(snippet);
    byId("copied").textContent = "Selected below. Press Ctrl+C.";
  }
}

export function hideCode() {
  byId("snippet").hidden = true;
  byId("copied").textContent = "";
}
