// A measure along a branch: a line for a number, and a heat map for a vector.

import { $, count, setText, short } from "./dom.js";

const HEAT = [224, 122, 20]; // As --heat. A cell's opacity is its value.
let plotted = []; // The tokens, from left to right.

export function draw(path, measure) {
  plotted = path.filter((token) => measure.of(token) != null);
  $("plot").hidden = !plotted.length;
  if (!plotted.length) return;
  const values = plotted.map((token) => measure.of(token));
  $("heat-map").hidden = !measure.isVector;
  $("curve").setAttribute("points", measure.isVector ? "" : points(values, measure));
  const range = `from ${short(measure.low)} to ${short(measure.high)}`;
  const rows = measure.isVector && drawHeatMap(values, measure);
  setText($("plot-top"), rows ? `[${rows - 1}]` : short(measure.high));
  setText($("plot-bottom"), rows ? "[0]" : short(measure.low));
  setText($("plot-title"), `${measure.name} along ${count(plotted.length, "token")}, ${range}`);
}

/** The token under a pointer. */
export function tokenAt({ clientX }) {
  const { left, width } = $("plot-area").getBoundingClientRect();
  return plotted[Math.floor(((clientX - left) / width) * plotted.length)];
}

export function point(token) {
  const at = plotted.indexOf(token);
  $("plot-cursor").hidden = at < 0;
  $("plot-cursor").style.left = `${(100 * at) / plotted.length}%`;
  $("plot-cursor").style.width = `${100 / plotted.length}%`;
}

function points(values, measure) {
  const x = (at) => (at + 0.5) / values.length;
  // The first is there twice, so that one value alone shows as a dot.
  const all = values.map((value, at) => `${x(at)},${1 - measure.share(value)}`);
  return [all[0], ...all].join(" ");
}

/** A pixel for each number, with the first at the bottom. Gives the count of rows. */
function drawHeatMap(values, measure) {
  const vectors = values.map((value) => [value].flat());
  const rows = vectors.reduce((most, vector) => Math.max(most, vector.length), 0);
  const image = new ImageData(vectors.length, rows);
  vectors.forEach((vector, x) =>
    vector.forEach((number, y) => {
      const opacity = number === null ? 0 : 255 * measure.share(number);
      image.data.set([...HEAT, opacity], 4 * ((rows - 1 - y) * vectors.length + x));
    }),
  );
  const canvas = Object.assign($("heat-map"), { width: image.width, height: rows });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return rows;
}
