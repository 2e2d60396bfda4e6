// The box with a token's probability, its alternatives and its records.

import { $, element, short, span } from "./dom.js";

const KINDS = { append: "appended", generate: "generated", picked: "picked by the inferlet" };
const LISTED = 32; // Numbers of a vector.
const GAP = 6;
const tip = $("tip");

/** `anchor` is a rectangle on the screen. */
export function show(token, anchor) {
  const { text, kind, logprob, entropy, top = [], records = [] } = token;
  const facts = [
    KINDS[kind],
    logprob !== undefined && percent(logprob),
    entropy != null && `entropy ${short(entropy)}`,
  ];
  tip.replaceChildren(
    element("div", {}, spelled(text), " ", span("note", facts.filter(Boolean).join(" · "))),
    ...top.map(alternative),
    ...[...records].map(([name, value]) =>
      element("div", { className: "record" }, `${name}: ${inWords(value)}`),
    ),
  );
  tip.hidden = false;
  const fitsBelow = anchor.bottom + GAP + tip.offsetHeight < innerHeight;
  tip.style.top = `${fitsBelow ? anchor.bottom + GAP : anchor.top - GAP - tip.offsetHeight}px`;
  tip.style.left = `${Math.max(0, Math.min(anchor.left, innerWidth - tip.offsetWidth - GAP))}px`;
}

export function hide() {
  tip.hidden = true;
  tip.replaceChildren();
}

const spelled = (text) => element("code", {}, JSON.stringify(text));

const percent = (logprob) => `${short(100 * Math.exp(logprob ?? -Infinity))}%`;

function alternative([text, logprob]) {
  const line = element(
    "div",
    { className: "alternative" },
    spelled(text),
    " ",
    span("", percent(logprob)),
  );
  line.style.setProperty("--share", `${100 * Math.exp(logprob ?? -Infinity)}%`);
  return line;
}

function inWords(value) {
  if (value === null) return "too long, or not finite";
  if (!Array.isArray(value)) return short(value);
  const numbers = value.slice(0, LISTED).map((number) => (number === null ? "?" : short(number)));
  return numbers.join(", ") + (value.length > LISTED ? ", …" : "");
}
