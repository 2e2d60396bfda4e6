// A run as a command or a program. None holds the key: each reads TARTLET_API_KEY.

import { hasKey } from "./api.js";
import { $, setText, showDialog } from "./dom.js";
import { KEYWORDS } from "./editor.js";
import { download, downloadName } from "./files.js";
import { inLine, inPython, members } from "./json.js";

const BREAK = " \\\n  ";
const daemonUrl = () => new URL(".", location).href.slice(0, -1);

/** One word for a POSIX shell. */
const quoted = (text) =>
  /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;

/** `args` is JSON. */
export function show({ inferlet, model, args }) {
  const file = !inferlet.name && downloadName(inferlet.filename);
  const named = inferlet.ref === inferlet.newestRef ? inferlet.name : inferlet.ref;
  const run = { ...inferlet, file, target: file || named, model, args };
  $("as-curl").value = curl(run);
  $("as-python").value = python(run);
  $("as-command").value = command(run);
  $("code-key").hidden = !hasKey();
  $("code-file").hidden = !file;
  setText($("code-download"), file || "");
  $("code-download").onclick = () => download(inferlet);
  showDialog($("code-dialog"));
}

function curl({ file, filename, ref, target, model, args }) {
  const key = hasKey() ? ['-H "Authorization: Bearer $TARTLET_API_KEY"'] : [];
  const post = (path, ...more) =>
    [`curl ${quoted(daemonUrl() + path)}`, ...key, ...more].join(BREAK);
  const options = JSON.stringify({ inferlet: file ? ref : target, model });
  const body = inLine(`${options.slice(0, -1)}, "args": ${args}}`);
  const run = post("/v1/runs", "-H 'Content-Type: application/json'", `-d ${quoted(body)}`);
  if (!file) return run;
  const send = post(`/v1/inferlets?${new URLSearchParams({ filename })}`, `--data-binary @${file}`);
  return `${send}\n${run}`;
}

function python({ target, model, args }) {
  const isName = (name) => /^[a-z_]\w*$/i.test(name) && !KEYWORDS.includes(name);
  const keywords = [...new Map(members(args))].map(([name, value]) =>
    isName(name) ? `${name}=${inPython(value)}` : `**{${JSON.stringify(name)}: ${inPython(value)}}`,
  );
  const options = model ? `.options(model=${JSON.stringify(model)})` : "";
  return `import tartlet

with tartlet.Client(${JSON.stringify(daemonUrl())}) as client:
    run = client${options}.launch(
        ${[JSON.stringify(target), ...keywords].join(",\n        ")},
    )
    for output in run:
        print(output, end="")
    print(run.result())`;
}

function command({ file, target, model, args }) {
  const options = [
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
