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

// A cell is a value, or [value, class]. Unchanged rows are left alone, to keep a selection.
export function fillTable(id, rows, whenEmpty) {
  const body = byId(id);
  const shown = JSON.stringify([rows, whenEmpty]);
  if (body.dataset.shown === shown) return;
  body.dataset.shown = shown;
  const cell = (value) =>
    Array.isArray(value) ? element("td", value[1], value[0]) : element("td", "", value);
  body.replaceChildren(...rows.map((row) => element("tr", "", ...row.map(cell))));
  if (!rows.length) {
    const note = element("td", "empty", whenEmpty);
    note.colSpan = body.parentElement.rows[0].cells.length;
    body.append(element("tr", "", note));
  }
}

export function number(value) {
  if (!Number.isFinite(value)) return "–";
  const options = { maximumSignificantDigits: 3, notation: value < 1e4 ? "standard" : "compact" };
  return value.toLocaleString("en", options);
}
