export const $ = (id) => document.getElementById(id);

/** Children that are strings become text nodes: this is the only way the page shows text. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const span = (className, ...children) => element("span", { className }, ...children);

export const link = (text, onclick) =>
  element("button", { type: "button", className: "link", onclick }, text);

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** Leaves equal text alone, so that a selection stays and a screen reader doesn't repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Three digits or so, with a true minus sign. */
export const short = (number) =>
  String(Number.isInteger(number) ? number : Number(number.toPrecision(3))).replace("-", "−");

/** Resolves to the value of the button that has closed it, or to "" after Esc. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}
