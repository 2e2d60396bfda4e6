// The editor's buttons: New, Save as an upload, Download and Discard.

import { ask, request } from "./api.js";
import * as fields from "./arguments.js";
import { $, element, setText, showDialog } from "./dom.js";
import * as drafts from "./drafts.js";
import * as inferlet from "./inferlet.js";
import * as menu from "./menu.js";
import * as problem from "./problem.js";

/** As a browser leaves it, and as a command can take it. */
export const downloadName = (filename) =>
  `${filename.replace(/\.py$/, "").replace(/[^\w-]/g, "_")}.py`;

export function download({ filename, source }) {
  const href = URL.createObjectURL(new Blob([source], { type: "text/x-python" }));
  element("a", { href, download: downloadName(filename) }).click();
  URL.revokeObjectURL(href);
}

async function create() {
  const template = await request("GET", "page/examples/answer.py");
  inferlet.openNew("untitled.py", await template.text());
  $("source").focus();
}

async function saveAsUpload() {
  const served = await menu.listServed();
  const field = $("upload-name");
  field.oninput = () => {
    const origin = served.find(({ name }) => name === field.value)?.origin;
    const warnings = {
      upload: "It replaces your upload of that name.",
      library: "It takes the place of the library's inferlet of that name.",
    };
    setText($("save-note"), warnings[origin] ?? "");
  };
  field.value = downloadName(inferlet.current.filename).slice(0, -".py".length);
  field.oninput();
  if (!(await showDialog($("save-dialog"))) || !inferlet.current) return;
  const { choice, filename, source: body } = inferlet.current;
  const path = `v1/inferlets/${encodeURIComponent(field.value)}`;
  const { name } = await ask("PUT", `${path}?${new URLSearchParams({ filename })}`, { body });
  await menu.listServed();
  if (inferlet.current?.source !== body) return; // The user has gone on meanwhile.
  fields.copyTo(`name:${name}`);
  if (await inferlet.open(`name:${name}`)) remove(choice);
}

async function discard() {
  const { choice, origin } = inferlet.current;
  if (await inferlet.open(origin ?? menu.FIRST, { orFirst: true, undoable: true })) remove(choice);
}

function remove(choice) {
  if (drafts.isDraft(choice)) drafts.remove(choice);
  menu.listDrafts();
}

const showingErrors = (work) => () =>
  work().catch((error) => problem.show(error, inferlet.current?.filename));

$("new").onclick = showingErrors(create);
$("save").onclick = showingErrors(saveAsUpload);
$("discard").onclick = showingErrors(discard);
$("download").onclick = () => download(inferlet.current);
