// Talking to the server. The key stays in memory.

export const BASE = new URL("v1", location.href).href;
let key = "";

export const hasKey = () => Boolean(key);

// A header holds bytes, and the server compares them with its key's UTF-8.
export function useKey(value) {
  key = String.fromCharCode(...new TextEncoder().encode(value));
}

function failure({ message, param, code }, status) {
  return Object.assign(new Error(message), { param, code, status });
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`${BASE}/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running, and try again.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = `The server gave the status ${response.status}.`;
  throw failure({ message, ...body.error }, response.status);
}

export async function get(path) {
  return (await call(path)).json();
}

export async function* stream(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let read = await next(); !read.done; read = await next()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw failure(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The connection was lost before the answer ended.");
}
