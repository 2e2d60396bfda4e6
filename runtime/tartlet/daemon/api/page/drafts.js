// The tenant's drafts in this browser. Each is an entry of the menu, "draft:ID".

import * as storage from "./storage.js";

const FORMAT = 1;

export const isDraft = (choice) => choice.startsWith("draft:");

export const newChoice = () => `draft:${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;

export const read = (choice) => storage.read(choice);

/** `origin` is the choice that it began as, if any. Says whether it is kept. */
export const write = ({ choice, filename, source, origin }) =>
  storage.write(choice, { format: FORMAT, filename, source, origin, time: Date.now() });

export function remove(choice) {
  storage.write(choice, null);
  storage.write(`arguments ${choice}`, null);
}

/** The newest first. */
export function all() {
  const choices = storage.namesAfter("draft:").map((id) => `draft:${id}`);
  return choices.map((choice) => ({ choice, ...read(choice) })).sort((a, b) => b.time - a.time);
}

/** Before format 1, a draft was its text under "draft CHOICE", and had no tenant. */
export function adoptUnowned() {
  for (const origin of storage.rawNamesAfter("draft ")) {
    const source = storage.raw(`draft ${origin}`);
    const draft = { choice: newChoice(), filename: `${origin.split(":")[1]}.py`, source, origin };
    if (!write(draft)) return;
    storage.setRaw(`draft ${origin}`, null);
    if (storage.raw("choice") === origin) storage.write("choice", draft.choice);
  }
}
