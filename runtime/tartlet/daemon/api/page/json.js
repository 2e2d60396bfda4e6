// Lays JSON out without parsing it, which would sort numeric keys and round long numbers.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;
const LONGEST = 1e6; // Only the end of a longer text is shown anyway.
const STEP = { "{": 1, "[": 1, "}": -1, "]": -1 };
const SPACED = { ",": ", ", ":": ": " };
const PYTHON = { ...SPACED, true: "True", false: "False", null: "None" };

/** Strings lose the escapes that they don't need. */
const tokens = (json) =>
  json.match(TOKEN).map((token) => (token[0] === '"' ? JSON.stringify(JSON.parse(token)) : token));

const joined = (json, words) =>
  tokens(json)
    .map((token) => words[token] ?? token)
    .join("");

export const inLine = (json) => (json.length > LONGEST ? json : joined(json, SPACED));

export const inPython = (json) => joined(json, PYTHON);

/** A list of numbers, such as tokens, stays on one line. */
export function indented(json) {
  if (json.length > LONGEST) return json;
  let depth = 0;
  const parts = tokens(json).map((token, at, all) => {
    const opened = STEP[all[at - 1]] > 0;
    const closes = STEP[token] < 0;
    if (closes) depth--;
    const start = opened !== closes || all[at - 1] === "," ? `\n${"  ".repeat(depth)}` : "";
    if (STEP[token] > 0) depth++;
    return start + (token === ":" ? ": " : token);
  });
  const inline = (_, numbers) => `[${numbers.trim().replace(/\s+/g, " ")}]`;
  return parts.join("").replace(/\[\n([-+\de.,\s]+)\]/g, inline);
}

/** Of an object: each name, with its value as JSON. */
export function members(json) {
  const found = [];
  let depth = 0;
  for (const token of tokens(json).slice(1, -1)) {
    if (!found.length || (!depth && token === ",")) found.push([]);
    if (depth || token !== ",") found.at(-1).push(token);
    depth += STEP[token] ?? 0;
  }
  return found.map(([name, _, ...value]) => [JSON.parse(name), value.join("")]);
}
