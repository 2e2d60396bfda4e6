// A run as a command or a program. None holds the key: each reads TARTLET_API_KEY.

import { hasKey } from "./api.js";
import { $, setText, showDialog } from "./dom.js";
import { KEYWORDS } from "./editor.js";
import { download, downloadName } from "./files.js";
import { inLine, inPython, members } from "./json.js";
import * as menu from "./menu.js";

const BREAK = " \\\n  ";
const daemonUrl = () => new URL(".", location).href.slice(0, -1);

/** One word for a POSIX shell. */
const quoted = (text) =>
  /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;

/** `args` is JSON. `messages` are those that it was sent, or null if it has asked for none. */
export async function show({ inferlet, model, args }, messages) {
  const file = !inferlet.name && downloadName(inferlet.filename);
  const target = file || (await nameOf(inferlet));
  const run = { ...inferlet, file, target, model, args, messages };
  $("as-curl").value = curl(run);
  $("as-python").value = python(run);
  $("as-command").value = command(run);
  $("code-key").hidden = !hasKey();
  $("code-file").hidden = !file;
  setText($("code-download"), file || "");
  $("code-download").onclick = () => download(inferlet);
  showDialog($("code-dialog"));
}

/** With its version, unless that is still the newest. */
async function nameOf({ name, ref }) {
  const served = await menu.listServed().catch(() => []);
  return served.some((newest) => newest.ref === ref) ? name : ref;
}

function curl({ file, filename, ref, target, model, args, messages }) {
  const key = hasKey() ? ['-H "Authorization: Bearer $TARTLET_API_KEY"'] : [];
  const call = (words, ...more) => [`curl ${words}`, ...key, ...more].join(BREAK);
  const post = (words, json) =>
    call(words, "-H 'Content-Type: application/json'", `-d ${quoted(json)}`);
  const runs = quoted(`${daemonUrl()}/v1/runs`);
  const inferlets = quoted(`${daemonUrl()}/v1/inferlets?${new URLSearchParams({ filename })}`);
  const detach = messages ? true : undefined;
  const options = JSON.stringify({ inferlet: file ? ref : target, model, detach });
  const body = inLine(`${options.slice(0, -1)}, "args": ${args}}`);
  const lines = file ? [call(inferlets, `--data-binary @${file}`)] : [];
  if (!messages) return [...lines, post(runs, body)].join("\n");
  return [
    ...lines,
    `id=$(${post(`-sS ${runs}`, body)} | cut -d '"' -f 4)`,
    ...messages.map((text) => post(`${runs}/"$id"/input`, JSON.stringify(text))),
    call(`-X DELETE ${runs}/"$id"/input`),
    call(`-N ${runs}/"$id"/events`),
  ].join("\n");
}

function python({ target, model, args, messages }) {
  const isName = (name) => /^[a-z_]\w*$/i.test(name) && !KEYWORDS.includes(name);
  const keywords = [...new Map(members(args))].map(([name, value]) =>
    isName(name) ? `${name}=${inPython(value)}` : `**{${JSON.stringify(name)}: ${inPython(value)}}`,
  );
  const options = model ? `.options(model=${JSON.stringify(model)})` : "";
  const sends = messages?.map((text) => `    run.send(${JSON.stringify(text)})\n`);
  const input = sends ? `${sends.join("")}    run.close_input()\n` : "";
  return `import tartlet

with tartlet.Client(${JSON.stringify(daemonUrl())}) as client:
    run = client${options}.launch(
        ${[JSON.stringify(target), ...keywords].join(",\n        ")},
    )
${input}    for output in run:
        print(output, end="")
    print(run.result())`;
}

function command({ file, target, model, args, messages }) {
  const options = [
    messages?.length && `printf '%s\\n' ${messages.map(quoted).join(" ")} |`,
    `tartlet run --server ${quoted(daemonUrl())}`,
    model && `--model ${quoted(model)}`,
    args !== "{}" && `--args ${quoted(inLine(args))}`,
    quoted(file ? `./${file}` : target),
  ];
  return options.filter(Boolean).join(BREAK);
}

for (const button of $("code-dialog").querySelectorAll("[data-copies]")) {
  button.onclick = () => {
    $(button.dataset.copies).select();
    document.execCommand("copy"); // navigator.clipboard needs HTTPS.
  };
}
