// A textarea with line numbers, colours and indentation for Python.

import { $, element, span } from "./dom.js";

export const KEYWORDS = (
  "False None True and as assert async await break class continue def del elif else except " +
  "finally for from global if import in is lambda nonlocal not or pass raise return try while " +
  "with yield"
).split(" ");
const TOKENS = new RegExp(
  [
    /(?<comment>#.*)/.source,
    /(?<string>(?:\b[rbfRBF]{1,2})?(?:("""|''')[^]*?(?:\3|$)|(["'])(?:\\.|(?!\4).)*\4?))/.source,
    `(?<keyword>\\b(?:${KEYWORDS.join("|")})\\b)`,
    /(?<number>\b\d[\w.]*)|(?<call>\w+(?=\())|\w+|[^]/.source,
  ].join("|"),
  "g",
);
const INDENT = "    ";
const area = $("source");
let indents = false; // Until the user types or clicks here, Tab only passes through.

export const source = () => area.value;

export function load(text, readOnly) {
  Object.assign(area, { value: text, readOnly, selectionStart: 0, selectionEnd: 0 });
  paint();
  $("editor").scrollTo(0, 0);
}

/** As an edit, so that it can be undone. */
export function replace(text) {
  area.readOnly = false;
  area.select();
  type(text);
}

export function mark(number) {
  $("lines").querySelector(".wrong")?.classList.remove("wrong");
  const line = $("lines").children[number - 1];
  line?.classList.add("wrong");
  return line;
}

export function goTo(number) {
  const before = area.value.split("\n").slice(0, number - 1);
  const start = before.reduce((sum, line) => sum + line.length + 1, 0);
  area.focus({ preventScroll: true });
  area.setSelectionRange(start, start);
  indents = false;
  mark(number)?.scrollIntoView({ block: "center" });
}

function paint() {
  const scrolled = { left: area.scrollLeft, top: area.scrollTop };
  const lines = new DocumentFragment();
  lines.append(element("div"));
  for (const match of area.value.matchAll(TOKENS)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    match[0].split("\n").forEach((part, number) => {
      if (number) lines.append(element("div"));
      if (part) lines.lastChild.append(kind ? span(kind, part) : part);
    });
  }
  lines.normalize();
  $("lines").replaceChildren(lines);
  // The textarea scrolls to its caret before its twin has made room. The editor does it instead.
  $("editor").scrollBy(scrolled);
  area.scrollTo(0, 0);
}

function type(text) {
  area.focus();
  document.execCommand("insertText", false, text); // Unlike setRangeText, it keeps undo.
}

function shift(out) {
  const { value, selectionStart: start, selectionEnd: end } = area;
  if (!out && start === end) return type(INDENT);
  const first = value.slice(0, start).lastIndexOf("\n") + 1;
  const last = (value + "\n").indexOf("\n", Math.max(start, end - 1));
  const old = value.slice(first, last);
  const shifted = out ? old.replace(/^ {1,4}/gm, "") : old.replace(/^(?=.)/gm, INDENT);
  if (shifted === old) return;
  area.setSelectionRange(first, last);
  type(shifted);
  const caret = Math.max(first, start + shifted.length - old.length);
  area.setSelectionRange(...(start === end ? [caret, caret] : [first, first + shifted.length]));
}

area.addEventListener("input", paint);
area.addEventListener("beforeinput", () => (indents = true));
area.addEventListener("mousedown", () => (indents = true));
area.addEventListener("blur", () => (indents = false));
area.addEventListener("keydown", (event) => {
  const plain = !(event.ctrlKey || event.metaKey || event.altKey || event.isComposing);
  if (area.readOnly || !plain) return;
  if (event.key === "Tab" && indents) {
    event.preventDefault();
    shift(event.shiftKey);
  } else if (event.key === "Enter") {
    event.preventDefault();
    const line = area.value.slice(0, area.selectionStart).split("\n").pop();
    type(`\n${line.match(/^[ \t]*/)[0]}${line.trimEnd().endsWith(":") ? INDENT : ""}`);
    indents = true;
  } else if (event.key === "Escape") {
    indents = false;
  }
});
