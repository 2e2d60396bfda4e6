// The daemon's routes. Events are read with fetch, since EventSource can't send a key.

import * as storage from "./storage.js";

let key = storage.raw("key", "sessionStorage");

export const hasKey = () => Boolean(key);

export function setKey(given) {
  key = given;
  storage.setRaw("key", key, "sessionStorage");
}

/** After a 401, the window also gets the event "refused". */
export async function request(method, path, { type, body, signal } = {}) {
  const sent = key;
  const headers = {
    ...(sent && { Authorization: `Bearer ${sent}` }),
    ...(type && { "Content-Type": type }),
  };
  const response = await fetch(path, { method, headers, body, signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("The daemon doesn't answer. It may be restarting.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (sent === key) dispatchEvent(new Event("refused"));
    throw new Error("This daemon needs a key.");
  }
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(`The daemon answered HTTP ${response.status}.`), error);
}

export const ask = async (...words) => (await request(...words)).json();

/** Gives the events of a response, in the batches in which they arrive. */
export async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield lines.filter((line) => line.startsWith("data:")).map(event);
  }
}

/** `json` is its value as it was sent. */
function event(line) {
  const json = line.slice(line.indexOf('"value":') + '"value":'.length, -1);
  return { ...JSON.parse(line.slice("data:".length)), json };
}
