// Rolldown's configuration, for `jco componentize`. It runs in Node.

import { existsSync } from "node:fs";
import { SourceMap } from "node:module";
import path from "node:path";

const here = process.env.TARTLET_BUILD_FOLDER;
const project = process.env.TARTLET_BUILD_PROJECT;
const timers = ["setTimeout", "setInterval", "clearTimeout", "clearInterval"];

function isUsers(file) {
  return (
    !file.startsWith(here + path.sep) && !file.includes("@bytecodealliance") && existsSync(file)
  );
}

/** The engine's stack traces count the bundle's lines. This lets the SDK name the user's. */
const origins = {
  name: "origins",
  generateBundle(_, bundle) {
    for (const [name, chunk] of Object.entries(bundle)) {
      if (chunk.type !== "chunk") {
        if (name.endsWith(".map")) delete bundle[name];
        continue;
      }
      const [map, found] = [new SourceMap(JSON.parse(chunk.map.toString())), {}];
      chunk.code.split("\n").forEach((text, line) => {
        const { generatedLine, originalSource, originalLine } = map.findEntry(line, text.length);
        if (generatedLine !== line || !originalSource) return;
        const file = path.resolve(here, originalSource);
        if (isUsers(file)) {
          found[line + 1] = [path.relative(project, file), originalLine + 1];
        }
      });
      chunk.code += `\nfunction tartletOrigins() { return ${JSON.stringify(found)}; }\n`;
    }
  },
};

/** Source that names an earlier minor version of the WIT gets the present one. */
const versions = {
  name: "versions",
  resolveId(source) {
    if (!source.startsWith("tartlet:inferlet/")) return null;
    const [name, version] = source.split("@");
    const served = process.env.TARTLET_BUILD_VERSIONS.split(" ");
    return { id: served.includes(version) ? `${name}@${served.at(-1)}` : source, external: true };
  },
};

export default {
  resolve: { alias: { "tartlet-sdk": path.join(here, "sdk/index.ts") } },
  transform: {
    target: "es2024", // The engine has no `using`.
    // In place of those that jco would inject.
    inject: Object.fromEntries(
      timers.map((name) => [name, [path.join(here, "sdk/loop.ts"), name]]),
    ),
  },
  output: { dir: here, sourcemap: "hidden" },
  plugins: [versions, origins],
  onLog(level, log, report) {
    if (log.code !== "UNRESOLVED_IMPORT") return report(level, log);
    report("error", `cannot find "${log.exporter}". Install it with npm, or mend the import.`);
  },
};
