// The pane of forks: its tree, the choice of a measure, its plot, and the user's place in it.

import { branchesOf } from "./branches.js";
import { $, count, setText, short } from "./dom.js";
import { Measure, nameOf } from "./measures.js";
import * as plot from "./plot.js";
import * as tip from "./tip.js";
import { Tree } from "./tree.js";

const SETTLING_FRAMES = 5;
const pane = $("tree-pane");
let forest = null;
let tree = null;
let measure = null;
let preferred = null; // The measure that the user has chosen.
let selected = null; // A row.
let cursor = null; // One of its tokens.

export function draw(given = forest) {
  if (given !== forest) {
    forest = given;
    tree = new Tree(() => draw());
    selected = cursor = null;
    pane.scrollTop = 0;
    tip.hide();
  }
  const branches = branchesOf(forest);
  measure = chooseMeasure();
  tree.draw(branches, measure);
  if (selected && !tree.rows.has(selected.branch.id)) selected = cursor = null;
  drawPlot();
  const notes = [
    forest.sequenceCount && count(forest.sequenceCount, "sequence"),
    branches.omitted && `${count(branches.omitted, "older end")} left out`,
    branches.omittedMarks && `${count(branches.omittedMarks, "older mark")} left out`,
    forest.full && "the trace is full, and ends here",
  ];
  setText($("tree-note"), notes.filter(Boolean).join(" · "));
}

/** Unless the user is looking at another. */
export async function showWinner() {
  const winner = [...tree.rows.values()].find((row) => row.branch.last.isChosen);
  if (!winner || selected || pane.scrollTop) return;
  // A row gets its true height only once it is near the view, and then pushes the winner on.
  for (let frame = 0; frame < SETTLING_FRAMES; frame++) {
    winner.element.scrollIntoView({ block: "nearest" });
    await new Promise(requestAnimationFrame);
  }
}

/** Until the user chooses, a hook's record is shown before the probability. */
function chooseMeasure() {
  const { ranges } = forest;
  const { records } = ranges;
  const group = $("records");
  if (String(records) !== String([...group.children].map((option) => option.value))) {
    group.replaceChildren(...records.map((key) => new Option(nameOf(key), key)));
    group.hidden = !records.length;
  }
  const isOffered = [...$("measure").options].some((option) => option.value === preferred);
  const usual = records.find((key) => !ranges.get(key).isWhole) ?? records[0] ?? "probability";
  const key = isOffered ? preferred : usual;
  if ($("measure").value !== key) $("measure").value = key;
  const chosen = new Measure(key, ranges);
  const ends = key === "probability" ? [1, 0] : [chosen.low, chosen.high];
  $("scale").hidden = !key;
  ends.forEach((end, at) => setText($("scale").children[2 * at], short(end)));
  return chosen;
}

/** Of the selected branch, else of the chosen one, else of the first that has the measure. */
function drawPlot() {
  const rows = [...tree.rows.values()];
  const hasValues = (row) => row.branch.last.path().some((token) => measure.of(token) != null);
  const row =
    selected ??
    rows.find((each) => each.branch.last.isChosen) ??
    rows.find((each) => !each.branch.children.length && hasValues(each));
  for (const each of rows) each.element.toggleAttribute("data-plotted", each === row);
  plot.draw(row?.branch.last.path() ?? [], measure);
  plot.point(cursor);
}

function select(row, token) {
  cursor?.node.removeAttribute("data-cursor");
  selected = row;
  cursor = token;
  cursor?.node.setAttribute("data-cursor", "");
  drawPlot();
  (cursor?.node ?? row.element).scrollIntoView({ block: "nearest", inline: "nearest" });
  showCursor();
  const text = cursor ? $("tip").innerText : row.element.textContent;
  setText($("spoken"), `${text}. ${row.summary}`);
}

function showCursor() {
  const isShown = cursor?.node.isConnected && document.activeElement === pane;
  if (isShown) tip.show(cursor, cursor.node.getBoundingClientRect());
  else tip.hide();
  plot.point(cursor);
}

function move(key) {
  const rows = [...tree.rows.values()];
  const row = selected ?? rows.find((each) => each.element.hasAttribute("data-plotted")) ?? rows[0];
  const toRow = (other = row) => select(other, other.tokens[0]);
  const toToken = (at) => select(row, row.tokens[at] ?? cursor);
  const moves = {
    ArrowUp: () => toRow(rows[rows.indexOf(row) - 1]),
    ArrowDown: () => toRow(rows[rows.indexOf(row) + 1]),
    ArrowLeft: () => toToken(row.tokens.indexOf(cursor) - 1),
    ArrowRight: () => toToken(row.tokens.indexOf(cursor) + 1),
    Home: () => toToken(0),
    End: () => toToken(row.tokens.length - 1),
    Enter: () => row.expand(),
    " ": () => row.fold(),
    Escape: tip.hide,
  };
  if (!row || !(key in moves)) return false;
  if (selected || !key.startsWith("Arrow")) moves[key]();
  else toRow();
  return true;
}

pane.onkeydown = (event) => {
  const isPlain = !(event.ctrlKey || event.metaKey || event.altKey || event.shiftKey);
  if (isPlain && event.target === pane && move(event.key)) event.preventDefault();
};
pane.onclick = ({ target }) => {
  const row = target.closest(".row")?.row;
  if (target.closest("button")) pane.focus({ preventScroll: true });
  else if (row) select(row, target.token);
};
pane.onpointerover = ({ target }) => {
  if (!target.token) return showCursor();
  tip.show(target.token, target.getBoundingClientRect());
  plot.point(target.token);
};
pane.onpointerleave = pane.onfocus = pane.onblur = pane.onscroll = showCursor;

$("plot-area").onpointermove = (event) => {
  const token = plot.tokenAt(event);
  const { top, bottom } = $("plot-area").getBoundingClientRect();
  if (token) tip.show(token, { left: event.clientX, top, bottom });
  plot.point(token);
};
$("plot-area").onpointerleave = showCursor;
$("measure").onchange = () => {
  preferred = $("measure").value;
  draw();
};
