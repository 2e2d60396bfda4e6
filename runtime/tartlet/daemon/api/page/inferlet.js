// The inferlet in the editor. What is shown is what runs, and an edit makes it a draft.

import { ask, request } from "./api.js";
import * as fields from "./arguments.js";
import { $, element, link } from "./dom.js";
import * as drafts from "./drafts.js";
import * as editor from "./editor.js";
import * as menu from "./menu.js";
import * as problem from "./problem.js";
import * as storage from "./storage.js";

const NO_SOURCE = ["", "# A WebAssembly component, which has no source here.\n"];
const READ_ONLY = "This runs, but only an inferlet of one Python file can be edited here.";
const NOT_KEPT = "This browser has no room for the draft, or keeps nothing. Download it.";

/**
 * It has a `choice`, a `filename`, its `source`, and whether it is `editable`. One of the daemon's
 * has a `name`, and the `ref` and the `parameters` of that very version, which may have been
 * replaced since (`hasSuccessor`) or removed (`isRemoved`). A draft has an `origin`.
 */
export let current = null;
let wanted = null; // The last choice to be opened, until an edit.
let opening = null;
let descriptions = 0;
let described = null; // The source that was last sent.

export async function start() {
  menu.listDrafts();
  const listing = refresh();
  const last = storage.read("choice", "sessionStorage") ?? storage.read("choice");
  await open(last ?? menu.FIRST, { orFirst: true });
  await listing;
  if (current) $("choice").value = current.choice;
}

/**
 * Resolves to whether it is shown. If it fails, or the user edits or chooses again meanwhile, the
 * editor keeps what it has. With `orFirst`, the first example stands in for one that fails.
 */
export function open(choice, { orFirst, undoable } = {}) {
  wanted = choice;
  const fetching = orFirst ? fetchOne(choice).catch(() => fetchOne(menu.FIRST)) : fetchOne(choice);
  opening = fetching.then(
    (found) => wanted === choice && show(found, undoable),
    (error) => {
      if (wanted !== choice) return false;
      problem.show(error);
      if (current) $("choice").value = current.choice;
      return false;
    },
  );
  return opening;
}

export function openNew(filename, source) {
  wanted = drafts.newChoice();
  show({ choice: wanted, filename, source, editable: true });
  save();
}

/** Gives what to run. */
export async function prepare(signal) {
  await opening;
  if (current?.name) await refresh();
  const found = await describe(signal);
  if (found.source !== current.source) throw new Error("The inferlet has changed. Run it again.");
  return found;
}

/** Sends the source unless the daemon has it, and brings the fields up to date. */
async function describe(signal) {
  const turn = ++descriptions;
  if (!current) throw new Error("No inferlet is open. Choose one.");
  // The source is all that is left of a removed version.
  const isUnknown = current.isRemoved && current.editable;
  const shown = { ...current, ...(isUnknown && { name: null, ref: null }) };
  const query = new URLSearchParams({ filename: shown.filename });
  const body = (described = shown.source);
  const { ref, parameters } = shown.ref
    ? shown
    : await ask("POST", `v1/inferlets?${query}`, { body, signal });
  if (turn === descriptions) fields.show(parameters);
  return { ...shown, ref };
}

/** Renews the menu, and says so if the daemon has another version by now, or none. */
async function refresh() {
  const inferlets = await menu.listServed().catch(() => null);
  const shown = current;
  if (!inferlets || !shown?.name) return;
  $("choice").value ||= shown.choice; // It may be back in the menu.
  const newest = inferlets.find(({ name }) => name === shown.name);
  shown.hasSuccessor = newest && newest.ref !== shown.ref;
  shown.isRemoved = !newest || (shown.hasSuccessor && (await isMissing(shown.ref)));
  if (shown === current) showNotice();
}

const isMissing = (ref) =>
  request("GET", `v1/inferlets/${ref}`).then(
    () => false,
    (error) => error.kind === "not-found",
  );

function showNotice() {
  const { name, editable, hasSuccessor, isRemoved } = current;
  let text = editable ? "" : READ_ONLY;
  if (isRemoved) {
    text = `This version of ${name} has been removed.${editable ? " Download it to keep it." : ""}`;
  } else if (hasSuccessor) {
    text = `${name} has been replaced. This is the version before, and Run runs it.`;
  }
  const again = hasSuccessor ? [" ", link("Open the new one", () => open(current.choice))] : [];
  const notice = element("div", {}, text, ...again);
  if ($("notice").textContent === notice.textContent) return; // Its button may be in use.
  $("notice").replaceChildren(...notice.childNodes);
}

async function fetchOne(choice) {
  const [kind, name] = choice.split(":");
  if (kind === "draft") {
    const draft = drafts.read(choice);
    if (!draft) throw new Error("That draft has been discarded.");
    return { ...draft, choice, editable: true };
  }
  if (kind === "example") {
    const source = await (await request("GET", `page/examples/${name}.py`)).text();
    return { choice, filename: `${name}.py`, source, editable: true };
  }
  const { ref, parameters } = await ask("GET", `v1/inferlets/${name}`);
  const { files, bundle } = await ask("GET", `v1/inferlets/${ref}/source`);
  const sources = Object.entries(files);
  const [filename, source] = sources[0] ?? NO_SOURCE;
  // A bundle's data files and packages would not go with an edit.
  const editable = sources.length === 1 && !bundle;
  return { choice, name, ref, parameters, filename, source, editable };
}

function show(inferlet, undoable) {
  current = null; // So that this is not taken for an edit.
  if (undoable && inferlet.editable) editor.replace(inferlet.source);
  else editor.load(inferlet.source, !inferlet.editable);
  current = { ...inferlet, source: editor.source() }; // The editor has its own line ends.
  fields.open(current.choice);
  problem.clear();
  showChoice();
  check();
  return true;
}

function showChoice() {
  const { choice, editable } = current;
  for (const area of ["localStorage", "sessionStorage"]) storage.write("choice", choice, area);
  $("choice").value = choice;
  $("discard").hidden = !drafts.isDraft(choice);
  $("save").disabled = $("download").disabled = !editable;
  showNotice();
}

function noteEdit() {
  if (!current || editor.source() === current.source) return;
  wanted = null;
  if (!drafts.isDraft(current.choice) || isChangedElsewhere()) becomeNewDraft();
  current.source = editor.source();
  save();
}

function isChangedElsewhere() {
  const kept = drafts.isDraft(current.choice) && drafts.read(current.choice);
  return kept && kept.source !== current.source;
}

function becomeNewDraft() {
  const { choice, filename, source } = current;
  const origin = drafts.isDraft(choice) ? current.origin : choice;
  current = { choice: drafts.newChoice(), filename, source, origin, editable: true };
  fields.copyTo(current.choice);
}

function save() {
  const isKept = drafts.write(current);
  menu.listDrafts();
  showChoice();
  if (!isKept) $("notice").replaceChildren(NOT_KEPT);
}

async function check() {
  const { source, filename } = current;
  const isShown = () => source === current?.source;
  try {
    await describe();
    if (isShown()) problem.clear();
  } catch (error) {
    if (isShown()) problem.show(error, filename);
  }
}

$("choice").onchange = () => open($("choice").value);
$("source").addEventListener("input", noteEdit);
// Not while typing: describing a file runs its top level.
$("source").addEventListener("blur", () => current && current.source !== described && check());
addEventListener("focus", () => current && refresh());
// Another tab has edited this draft. Both texts stay.
addEventListener("storage", () => {
  if (!current) return;
  if (!isChangedElsewhere()) return menu.listDrafts();
  becomeNewDraft();
  save();
});
