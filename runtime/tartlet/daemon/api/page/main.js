// Starts the page: follows the daemon's status, and runs or stops on the user's word.

import * as account from "./account.js";
import { ask, request } from "./api.js";
import { $, setText } from "./dom.js";
import "./files.js";
import * as inferlet from "./inferlet.js";
import * as meters from "./meters.js";
import { Run } from "./run.js";

const POLL_MS = 1000;
const PATIENCE_MS = 2500;
let running = null;

async function askForStatus() {
  if (document.hidden && account.isKnown()) return meters.showGap();
  const answered = new AbortController();
  const timer = setTimeout(() => sayWhatHangs(answered.signal), PATIENCE_MS);
  try {
    const status = await ask("GET", "v1/status");
    meters.show(status);
    const isFirst = !account.isKnown();
    account.setTenant(status.tenant);
    document.querySelector("main").inert = false;
    if (isFirst) inferlet.start();
  } catch (error) {
    meters.showGap(error.message);
  }
  clearTimeout(timer);
  answered.abort();
}

/** The status waits for each model. A file doesn't. */
async function sayWhatHangs(answered) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const what = await request("HEAD", "page/icon.svg", { signal }).then(
    () => "The model hangs, or is in a long step.",
    () => "The daemon hangs, or the way to it does.",
  );
  if (!answered.aborted) meters.showGap(what);
}

async function poll() {
  await askForStatus();
  setTimeout(poll, POLL_MS);
}

async function runOrStop() {
  if (running) return running.stop();
  showRunning(new Run());
  await running.execute().finally(() => showRunning(null));
}

function showRunning(run) {
  running = run;
  document.body.classList.toggle("running", Boolean(run));
  setText($("run-label"), run ? "Stop" : "Run");
}

addEventListener("keychange", askForStatus);
// A browser keeps a page that was left for its Back button, and with it the run's connection.
addEventListener("pagehide", () => running?.hangUp());

$("run").onclick = runOrStop;
$("arguments").onkeydown = ({ key, target }) => {
  if (key === "Enter" && target.tagName === "INPUT" && !running) runOrStop();
};
addEventListener(
  "keydown",
  (event) => {
    const isShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
    if (!isShortcut || document.querySelector("dialog[open], main[inert]")) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.repeat) return;
    if ($("input").contains(event.target)) $("input").requestSubmit();
    else runOrStop();
  },
  { capture: true },
);
$("input").onsubmit = (event) => {
  event.preventDefault();
  running.send($("message").value);
  $("message").value = "";
};
$("end-input").onclick = () => running.endInput();

poll();
