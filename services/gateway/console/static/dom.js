// Everything reaches the page as a text node, so no name or output can become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function show(id, text, className) {
  const target = byId(id);
  if (target.textContent !== String(text)) target.textContent = text;
  if (className !== undefined) target.className = className;
}

export function button(label, className, onclick) {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

// A cell is a value, [value, class], or [value, class, onclick] for a button. Unchanged rows are
// left alone, to keep a selection. Each cell names its column, for a phone's stacked rows.
export function fillTable(id, rows, whenEmpty) {
  const body = byId(id);
  const shown = JSON.stringify([rows, whenEmpty]);
  if (body.dataset.shown === shown) return;
  body.dataset.shown = shown;
  const columns = body.parentElement.rows[0].cells;
  function cell(given, index) {
    const [value, className, onclick] = Array.isArray(given) ? given : [given];
    const made = element("td", className, onclick ? button(value, "link", onclick) : (value ?? ""));
    made.dataset.label = columns[index].textContent;
    return made;
  }
  body.replaceChildren(...rows.map((row) => element("tr", "", ...row.map(cell))));
  if (!rows.length) {
    const note = element("td", "empty", whenEmpty);
    note.colSpan = columns.length;
    body.append(element("tr", "", note));
  }
}

// With the date, unless it is today.
export function time(seconds) {
  const date = new Date(seconds * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return today ? date.toLocaleTimeString() : date.toLocaleString();
}

export const duration = (seconds) => (seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`);

export const count = (value) => value.toLocaleString("en");

export function number(value) {
  if (!Number.isFinite(value)) return "–";
  const options = { maximumSignificantDigits: 3, notation: value < 1e4 ? "standard" : "compact" };
  return value.toLocaleString("en", options);
}
