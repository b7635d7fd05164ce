// Talking to the server, and writing a request as code. The key stays in memory, and out of the code.

const BASE = new URL("v1", location.href).href;
let key = "";

export function useKey(value) {
  key = value;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`${BASE}/${path}`, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server gave ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function get(path) {
  return (await call(path)).json();
}

export async function* chat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The stream ended before the answer did.");
}

export function asCurl(request) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(`${BASE}/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(key ? ['-H "Authorization: Bearer $KNOWSTEER_API_KEY"'] : []),
    `-d ${quoted(JSON.stringify(request))}`,
  ].join(" \\\n  ");
}

// A request holds no booleans or nulls, so its JSON is also Python.
export function asPython({ model, messages, temperature, max_tokens, ...extra_body }) {
  const named = Object.entries({ model, messages, temperature, max_tokens, extra_body });
  return [
    ...(key ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(BASE)}, api_key=${key ? 'os.environ["KNOWSTEER_API_KEY"]' : '"none"'})`,
    "reply = client.chat.completions.create(",
    ...named.map(([name, value]) => `    ${name}=${JSON.stringify(value)},`),
    ")",
    "print(reply.choices[0].message.content, reply.knowledge)",
  ].join("\n");
}
