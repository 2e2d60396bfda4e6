// The daemon's routes. Events are read with fetch, since EventSource can't send a key.

import * as storage from "./storage.js";

const BATCH = 200;
const READING_MS = 20;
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

/** Gives the events of a response, in batches. */
export async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let pauseAt = 0;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    const events = lines.filter((line) => line.startsWith("data:"));
    for (let at = 0; at < events.length; at += BATCH) {
      yield events.slice(at, at + BATCH).map(event);
      // What has piled up is read without a pause, which would leave no time for input or drawing.
      if (performance.now() > pauseAt && !document.hidden) {
        await new Promise((resolve) => setTimeout(resolve));
        pauseAt = performance.now() + READING_MS;
      }
    }
  }
}

/** `json` is its value as it was sent. */
function event(line) {
  const json = line.slice(line.indexOf('"value":') + '"value":'.length, -1);
  return { ...JSON.parse(line.slice("data:".length)), json };
}
