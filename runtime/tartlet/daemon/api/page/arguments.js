// A field for each argument of main, from their JSON Schema.

import { $, element, span } from "./dom.js";
import * as storage from "./storage.js";

const OTHERS = "**others"; // For a main that takes any keyword.
const NUMBER = /^(?:\+|(-))?(?=\.?\d)0*(\d*)(?:\.(\d*))?(e[-+]?\d+)?$/i;
let owner = null; // The choice of inferlet that they belong to.
let typed = new Map();
let fields = [];
let shown = "";

/** Recalls what was typed for this inferlet. The fields come with `show`. */
export function open(choice) {
  owner = choice;
  typed = new Map(storage.read(`arguments ${choice}`) ?? []);
  fields = [];
  shown = "";
  $("arguments").replaceChildren();
}

/** What is typed now goes on as another inferlet's. */
export function copyTo(choice) {
  owner = choice;
  keep();
}

const keep = () => storage.write(`arguments ${owner}`, [...typed]);

export function show(schema) {
  if (shown === (shown = JSON.stringify(schema))) return;
  const focused = fields.find((field) => field.input === document.activeElement)?.name;
  const members = Object.entries(schema.properties ?? {});
  if (schema.additionalProperties) members.push([OTHERS, { type: "object" }]);
  const required = Array.isArray(schema.required) ? schema.required : [];
  fields = members.map(([name, member]) => field(name, member, required.includes(name)));
  $("arguments").replaceChildren(...fields.map((field) => field.label));
  fields.find((field) => field.name === focused)?.input.focus();
}

/** The arguments as JSON, in which numbers are as they were typed. An empty field is left out. */
export function read() {
  const members = [];
  for (const field of fields) {
    const { name, input } = field;
    if (!input.value) {
      if (field.required) refuse(input, `The inferlet needs the argument ${name}.`);
    } else if (name === OTHERS) {
      members.push(toJson(field).trim().slice(1, -1).trim());
    } else {
      members.push(`${JSON.stringify(name)}: ${toJson(field)}`);
    }
  }
  return `{${members.filter(Boolean).join(", ")}}`;
}

function toJson({ name, types, input }) {
  if (input.tagName === "SELECT") return input.value;
  const mayBeText = types.includes("string") || types.includes("any"); // Such as 007.
  const json =
    mayBeText && !/^-?\./.test(input.value) ? input.value : withStrictNumber(input.value);
  try {
    const value = JSON.parse(json);
    const found = Array.isArray(value) ? ["array"] : value === null ? [] : [typeof value];
    if (Number.isInteger(value)) found.push("integer");
    if (found.some((type) => type !== "string" && types.includes(type))) return json;
    if (types.includes("any")) return json;
  } catch {}
  if (types.includes("string") || types.includes("any")) return JSON.stringify(input.value);
  refuse(input, `${name} must be ${types.map(inWords).join(" or ")}.`);
}

/** JSON takes none of .7, 7., +7 and 07. */
function withStrictNumber(text) {
  const [matched, sign = "", whole, fraction, exponent = ""] = text.trim().match(NUMBER) ?? [];
  if (!matched) return text;
  return `${sign}${whole || 0}${fraction === undefined ? "" : `.${fraction || 0}`}${exponent}`;
}

function refuse(input, message) {
  input.ariaInvalid = "true";
  input.focus();
  throw new Error(message);
}

function inWords(type) {
  const words = { integer: "a whole number", number: "a number", boolean: "true or false" };
  return words[type] ?? `a JSON ${type}`;
}

function alternatives(schema) {
  if (Array.isArray(schema?.anyOf)) return schema.anyOf.flatMap(alternatives);
  return [schema?.type ?? "any"].flat().map((type) => ({ type, choices: schema?.enum }));
}

function field(name, schema, required) {
  const options = alternatives(schema).filter((option) => option.type !== "null");
  const types = options.map((option) => option.type);
  const choices = options.map((option) =>
    option.type === "boolean" ? [true, false] : option.choices,
  );
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const placeholder = required ? "required" : schema.default == null ? "" : text(schema.default);
  const short = types.every((type) => ["integer", "number"].includes(type));
  let input;
  if (choices.every(Array.isArray)) {
    const entries = choices.flat().map((value) => new Option(text(value), JSON.stringify(value)));
    input = element("select", {}, new Option(`(${placeholder || "default"})`, ""), ...entries);
  } else {
    input = short ? element("input") : element("textarea", { rows: 1, spellcheck: false });
    input.placeholder = placeholder || (short || types.includes("string") ? "" : "JSON");
  }
  Object.assign(input, { name, required, value: typed.get(name) ?? "" });
  if (input.selectedIndex < 0) input.selectedIndex = 0;
  input.oninput = () => {
    typed.set(name, input.value);
    keep();
    input.ariaInvalid = null;
  };
  const className = input.tagName === "TEXTAREA" ? "wide" : "";
  const help = span("note", schema.description ?? "");
  const title = element("code", {}, name);
  const parts = className ? [span("", title, " ", help), input] : [title, input, help];
  return { name, types, required, input, label: element("label", { className }, ...parts) };
}
