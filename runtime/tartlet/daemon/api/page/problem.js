// Shows an error. Its lines in the edited file are links, and the last of them is marked.

import { $, element, link } from "./dom.js";
import * as editor from "./editor.js";

export function clear() {
  $("problem").replaceChildren();
  editor.mark(0);
}

export function show({ message, traceback = "" }, filename) {
  const numbers = [];
  const linked = (text) =>
    text.split(/(?<=\n)/).flatMap((line) => {
      const [, before, file, place, number, after] =
        line.match(/^([ |]*(?:File ")?([^"]+?)"?, )(line (\d+))([^]*)/) ?? [];
      if (!place || file !== filename) return [line];
      numbers.push(Number(number));
      return [before, link(place, () => editor.goTo(Number(number))), after];
    });
  const details = traceback ? [element("pre", {}, ...linked(traceback.trimEnd()))] : [];
  $("problem").replaceChildren(element("strong", {}, ...linked(message)), ...details);
  editor.mark(numbers.at(-1))?.scrollIntoView({ block: "nearest" });
}
