// A line plot in SVG, shaded where the server did not serve.

import { element, number } from "./dom.js";
import { STATES } from "./state.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [320, 140, 44, 8, 120];
const GAP_SECONDS = 7; // points further apart are not joined

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

// The runs of points in one state other than serving, as {state, from, to}.
function outages(points) {
  const runs = [];
  points.forEach(({ at, state }, n) => {
    const from = points[n - 1]?.at ?? at;
    if (state === "serving") return;
    if (runs.at(-1)?.state === state && runs.at(-1).to === from) runs.at(-1).to = at;
    else runs.push({ state, from: Math.max(from, at - GAP_SECONDS), to: at });
  });
  return runs;
}

export class Plot {
  // `fields` maps each line's name to its field of a point, whose values are multiplied by `scale`.
  constructor(figure, fields, scale, top) {
    Object.assign(this, { fields, scale, top });
    this.legend = element("figcaption");
    const label = figure.querySelector("h2").textContent;
    this.svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label });
    figure.append(this.legend, this.svg);
  }

  // `points` are those of the last `minutes`, oldest first.
  draw(points, now, minutes) {
    const lines = Object.values(this.fields).map((field) =>
      points.map((point) => [point.at, (point[field] ?? NaN) * this.scale]),
    );
    const known = lines.flat().map(([, value]) => value).filter(Number.isFinite);
    const top = this.top ?? roundUp(Math.max(1, ...known));
    const x = (at) => Math.max(LEFT, WIDTH - 2 - ((now - at) / 60 / minutes) * (WIDTH - 2 - LEFT)).toFixed(1);
    const y = (value) => (BOTTOM - (value / top) * (BOTTOM - TOP)).toFixed(1);
    const grid = [0, top / 2, top].flatMap((level) => [
      shape("line", { x1: LEFT, x2: WIDTH, y1: y(level), y2: y(level) }),
      shape("text", { x: LEFT - 6, y: y(level), dy: 4, "text-anchor": "end" }, number(level)),
    ]);
    const bands = outages(points).map(({ state, from, to }) => {
      const box = { x: x(from), width: Math.max(1, x(to) - x(from)), y: TOP, height: BOTTOM - TOP };
      return shape("rect", { class: STATES[state][1], ...box });
    });
    this.svg.replaceChildren(
      ...bands,
      ...grid,
      shape("text", { x: LEFT, y: HEIGHT - 4 }, `${minutes} min ago`),
      shape("text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, "now"),
      ...lines.map((line, n) => shape("path", { class: `series-${n}`, d: path(line, x, y) })),
    );
    const latest = (line) => line.findLast(([at, value]) => now - at < GAP_SECONDS && !isNaN(value))?.[1];
    const entry = (name, n) => element("span", `series-${n}`, `${name} `, element("b", "", number(latest(lines[n]))));
    this.legend.replaceChildren(...Object.keys(this.fields).map(entry));
  }
}

// A gap where there is no value, and a dot for a value between two gaps.
function path(line, x, y) {
  let [drawn, last] = ["", -Infinity];
  for (const [at, value] of line) {
    const known = Number.isFinite(value);
    if (known) drawn += `${at - last < GAP_SECONDS ? "L" : "M"}${x(at)} ${y(value)}h0`;
    last = known ? at : -Infinity;
  }
  return drawn;
}
