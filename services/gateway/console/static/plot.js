// A line plot of the last two minutes, in SVG.

import { element, number } from "./dom.js";

const SECONDS = 120;
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [320, 140, 44, 8, 120];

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

export class Plot {
  constructor(figure, names, top) {
    Object.assign(this, { names, top, points: [] });
    this.legend = element("figcaption");
    const label = figure.querySelector("h2").textContent;
    this.svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label });
    figure.append(this.legend, this.svg);
    this.add(0, []);
  }

  add(now, values) {
    this.points = [...this.points.filter(({ at }) => at >= now - SECONDS), { at: now, values }];
    const known = this.points.flatMap((point) => point.values).filter(Number.isFinite);
    const top = this.top ?? roundUp(Math.max(1, ...known));
    const x = (at) => (WIDTH - 2 - ((now - at) / SECONDS) * (WIDTH - 2 - LEFT)).toFixed(1);
    const y = (value) => (BOTTOM - (value / top) * (BOTTOM - TOP)).toFixed(1);
    const grid = [0, top / 2, top].flatMap((level) => [
      shape("line", { x1: LEFT, x2: WIDTH, y1: y(level), y2: y(level) }),
      shape("text", { x: LEFT - 6, y: y(level), dy: 4, "text-anchor": "end" }, number(level)),
    ]);
    this.svg.replaceChildren(
      ...grid,
      shape("text", { x: LEFT, y: HEIGHT - 4 }, "2 min ago"),
      shape("text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, "now"),
      ...this.names.map((_, n) => shape("path", { class: `series-${n}`, d: this.path(n, x, y) })),
    );
    const entry = (name, n) =>
      element("span", `series-${n}`, `${name} `, element("b", "", number(values[n])));
    this.legend.replaceChildren(...this.names.map(entry));
  }

  // A gap where there is no value, and a dot for a value between two gaps.
  path(series, x, y) {
    let [path, drawing] = ["", false];
    for (const { at, values } of this.points) {
      const known = Number.isFinite(values[series]);
      if (known) path += `${drawing ? "L" : "M"}${x(at)} ${y(values[series])}h0`;
      drawing = known;
    }
    return path;
  }
}
