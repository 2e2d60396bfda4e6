// The header: the daemon's state, the served models, and the chosen one's pages and speed.

import { $, setText, span } from "./dom.js";

const POINTS = 61;
const STATES = {
  loading: "The model is loading.",
  unresponsive: "The model hangs. The daemon will restart it, and runs wait for that.",
  restarting: "The model is restarting. Runs wait for it.",
};
let speeds = [];
let last = null;

export function show(status) {
  const menu = $("model");
  const names = status.models.map((model) => model.name);
  if (String(names) !== String([...menu.options].map((option) => option.value))) {
    const short = (name) => name.split("/").findLast(Boolean);
    menu.replaceChildren(...names.map((name) => new Option(short(name), name)));
  }
  const model = status.models[menu.selectedIndex] ?? { state: "missing" };
  setText($("health"), trouble(status, model));
  if (model.pages) {
    showPages(model.pages);
    showSpeed(model);
  }
}

/** In place of a status. */
export function showGap(reason = "") {
  setText($("health"), reason);
  last = null;
}

function trouble({ draining, workers }, { state, error }) {
  if (draining) return "The daemon is draining: it lets its runs end, and takes no new ones.";
  if (state !== "ready") return STATES[state] ?? error?.message ?? `The model is ${state}.`;
  return workers.length ? "" : "The sandbox's workers are restarting.";
}

function showPages(pages) {
  const number = (name) => pages[name].toLocaleString("en");
  for (const part of $("pool").children) {
    const used = pages[part.className];
    part.style.width = used ? `max(2px, ${(100 * used) / pages.total}%)` : "0";
  }
  $("pages").replaceChildren(
    `${number("total")} pages: `,
    span("in_use", `${number("in_use")} in use`),
    " · ",
    span("cached", `${number("cached")} cached`),
    ` · ${number("free")} free`,
    pages.swapped ? ` · ${number("swapped")} swapped` : "",
  );
}

function showSpeed({ name, computed_tokens: tokens }) {
  const now = performance.now();
  if (last && last.name !== name) speeds = [];
  const known = last?.name === name && tokens >= last.tokens;
  const speed = known ? (1000 * (tokens - last.tokens)) / (now - last.now) : 0;
  last = { name, tokens, now };
  speeds = [...Array(POINTS).fill(0), ...speeds, speed].slice(-POINTS);
  const top = Math.max(1, ...speeds);
  $("history").setAttribute(
    "points",
    speeds.map((s, x) => `${x},${19 - (18 * s) / top}`).join(" "),
  );
  setText($("speed"), `${Math.round(speed).toLocaleString("en")} tokens/s`);
}
