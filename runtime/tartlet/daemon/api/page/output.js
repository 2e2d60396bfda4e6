// What a run emits, prints and returns.

import { $, span } from "./dom.js";
import { indented, inLine } from "./json.js";

const MAX_CHARACTERS = 200_000; // The newest stay: laying out megabytes would stall the page.
const MAX_BLOCKS = 2000;
const pane = $("output");
let pending = [];
let streamed = "";
let size = 0;

export function clear() {
  pane.replaceChildren();
  pending = [];
  streamed = "";
  size = 0;
}

/** An event, or a `message` that the user has sent. It is shown at the next `flush`. */
export function add({ type, value, json }) {
  const isText = typeof value === "string";
  if (type === "result" && (value === null || value === streamed)) return;
  if (type === "output" && isText) streamed += value;
  const text = isText ? value : type === "result" ? indented(json) : inLine(json);
  const kind = isText ? type : `${type} json`;
  const last = pending.at(-1);
  if (flows(kind) && last?.kind === kind) last.text += text;
  else pending.push({ kind, text });
}

const flows = (kind) => kind === "output" || kind === "log";

export function flush() {
  if (!pending.length) return;
  const following = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 30;
  for (const { kind, text } of pending.splice(0)) {
    if (flows(kind) && pane.lastChild?.className === kind)
      pane.lastChild.firstChild.appendData(text);
    else pane.append(span(kind, text));
    size += text.length;
  }
  for (
    let blocks = pane.childElementCount;
    size > MAX_CHARACTERS || blocks > MAX_BLOCKS;
    blocks--
  ) {
    const oldest = pane.firstChild.firstChild;
    const cut =
      blocks > MAX_BLOCKS ? oldest.length : Math.min(oldest.length, size - MAX_CHARACTERS);
    oldest.deleteData(0, cut);
    size -= cut;
    if (!oldest.length) pane.firstChild.remove();
    pane.firstChild.dataset.cut = "(Earlier output is left out. `tartlet logs` has it all.)\n";
  }
  const result = pane.querySelector(":scope > .result");
  if (following)
    pane.scrollTop = result ? result.offsetTop - pane.offsetTop - 8 : pane.scrollHeight;
}
