// Calls to the gateway. Paths are relative, so the console works under a proxy's prefix.

const KEY = "sluice-key"; // in sessionStorage, which ends with the tab
const PATIENCE_MS = 5000;

export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const hasKey = () => Boolean(sessionStorage.getItem(KEY));

export async function call(path, body, signal, headers = {}) {
  const key = sessionStorage.getItem(KEY);
  // A header is bytes, and the server compares them with the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  if (body) headers["Content-Type"] = "application/json";
  const method = body ? "POST" : "GET";
  const reply = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (reply.ok) return reply;
  const found = await reply.json().catch(() => ({}));
  const error = new Error(found.error?.message ?? `The server answered ${reply.status}.`);
  throw Object.assign(error, { status: reply.status });
}

export const read = (path, patience = PATIENCE_MS) => call(path, undefined, AbortSignal.timeout(patience));

// The rows of one of the record's routes. Empty parameters are left out.
export async function list(path, parameters = {}, patience = undefined) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return (await (await read(`admin/${path}?${query}`, patience)).json()).data;
}

// What to put in a table whose call failed.
export const whyUnknown = (error) =>
  [401, 403].includes(error.status) ? "Needs the admin key." : error.status ? error.message : "No answer.";

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const whole = (pending + value).split("\n\n");
    pending = whole.pop();
    for (const event of whole) {
      if (event.startsWith(":")) continue; // a comment, which keeps a silent stream open
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
