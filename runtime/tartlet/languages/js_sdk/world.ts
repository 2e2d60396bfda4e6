/** The component's exports, around the inferlet's module. */

import type { Failure } from "tartlet:inferlet/runtime@1.1.0";
import { bind, type Schema, schemaOf } from "./arguments";
import * as check from "./check";
import { TartletError, translate } from "./errors";
import * as loop from "./loop";

interface Inferlet {
  main?: unknown;
  description?: string;
  parameters?: Record<string, Schema>;
}

/** Where each line of the bundle came from, if from the user. `bundle.mjs` appends it. */
declare function tartletOrigins(): Record<string, [string, number] | undefined>;

/** The module is loaded by each run. What runs earlier runs in the build, where no host is. */
export function world(entry: string, load: () => Promise<Inferlet>) {
  async function answer(work: (inferlet: Inferlet, main: Function) => unknown): Promise<string> {
    try {
      return await loop.run(async () => {
        const inferlet = await load();
        if (typeof inferlet.main !== "function") {
          throw new TartletError("failed", `${entry} has no \`export async function main\`.`);
        }
        return check.json(await work(inferlet, inferlet.main), "the result of main");
      });
    } catch (error) {
      throw explain(translate(error)); // The bindings trap on an Error, but return a record.
    }
  }

  return {
    run: (args: string) =>
      answer(({ parameters = {} }, main) => main(bind(parameters, JSON.parse(args)))),
    describe: () =>
      answer(({ description = "", parameters = {} }) => ({
        summary: description.split("\n")[0],
        description,
        parameters: schemaOf(parameters),
      })),
  };
}

function explain(error: unknown): Failure {
  const origins = tartletOrigins();
  const stack = error instanceof Error ? String(error.stack) : "";
  const frames = [...stack.matchAll(/^(.*)@.*entry\.js:(\d+):\d+$/gm)].flatMap(([, name, line]) => {
    const origin = origins[line];
    return origin ? [{ name: name.replace(/^async\*/, ""), file: origin[0], line: origin[1] }] : [];
  });
  const traceback = frames.map((f) => `  at ${f.name || "?"} (${f.file}:${f.line})\n`).join("");
  if (error instanceof TartletError) {
    return { kind: String(error.kind), message: error.message, traceback };
  }
  const where = frames.length ? `${frames[0].file}, line ${frames[0].line}: ` : "";
  return { kind: "failed", message: where + inWords(error), traceback };
}

/** Anything at all can be thrown. */
function inWords(thrown: unknown): string {
  try {
    return typeof thrown === "object" && !(thrown instanceof Error)
      ? JSON.stringify(thrown)
      : String(thrown);
  } catch {
    return "a value was thrown that has no text.";
  }
}
