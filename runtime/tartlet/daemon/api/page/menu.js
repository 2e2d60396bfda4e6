// The menu of inferlets. A choice is "example:NAME", "name:NAME" or "draft:ID".

import { ask } from "./api.js";
import { $ } from "./dom.js";
import * as drafts from "./drafts.js";

const menu = $("choice");
export const FIRST = menu.options[0].value;

/** Lists the daemon's inferlets, and gives them. */
export async function listServed() {
  const { inferlets } = await ask("GET", "v1/inferlets");
  for (const origin of ["upload", "library"]) {
    const own = inferlets.filter((inferlet) => inferlet.origin === origin);
    fill(
      origin,
      own.map(({ name }) => [name, `name:${name}`]),
    );
  }
  return inferlets;
}

export function listDrafts() {
  const when = (time) =>
    new Date(time).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });
  fill(
    "drafts",
    drafts.all().map(({ choice, filename, time }) => [`${filename}, ${when(time)}`, choice]),
  );
}

function fill(id, entries) {
  const group = $(id);
  const shown = [...group.children].map((option) => [option.textContent, option.value]);
  if (String(shown) === String(entries)) return; // The user may have the menu open.
  const chosen = menu.value;
  group.replaceChildren(...entries.map((entry) => new Option(...entry)));
  group.hidden = !entries.length;
  menu.value = chosen;
}
