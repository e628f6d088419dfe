// The record's three tables: requests, events and usage.

import { list, whyUnknown } from "./api.js";
import { byId, count, duration, fillTable, time } from "./dom.js";
import { endingOf, longestPart, openRequest } from "./timeline.js";

const PAGE = 10;
const MOST_ROWS = 1000;
const EVENT_TONES = { death: "problem", crash_loop: "problem", redis_down: "problem", failover: "warn" };

// The table `name`, with its form of filters and its "More" button.
class Table {
  constructor(name, row, whenEmpty) {
    Object.assign(this, { name, row, whenEmpty, limit: PAGE, asked: 0 });
    this.form = byId(`${name}-filters`);
    this.more = byId(`${name}-more`);
    this.form.onsubmit = (event) => event.preventDefault();
    this.form.oninput = () => this.load(PAGE);
    this.more.onclick = () => this.load(Math.min(MOST_ROWS, 3 * this.limit));
  }

  get filters() {
    return Object.fromEntries([...new FormData(this.form)].map(([name, value]) => [name, value.trim()]));
  }

  // New rows would take the focus, or the row, from under someone who is going through them.
  get held() {
    return byId(this.name).matches(":focus-within") || byId("request").open;
  }

  async load(limit, unasked = false) {
    if (unasked && this.held) return;
    const turn = ++this.asked;
    this.limit = limit;
    let [found, whenEmpty] = [[], this.whenEmpty];
    try {
      found = await this.read();
    } catch (error) {
      if (!error.status && this.shown === JSON.stringify(this.filters)) return; // keep what is known
      whenEmpty = whyUnknown(error);
    }
    if (turn !== this.asked || (unasked && this.held)) return;
    this.shown = found.length ? JSON.stringify(this.filters) : null;
    fillTable(this.name, found.slice(0, limit).map(this.row), whenEmpty);
    this.more.hidden = found.length <= limit;
  }

  read() {
    return list(this.name, { ...this.filters, limit: Math.min(MOST_ROWS, this.limit + 1) });
  }
}

class UsageTable extends Table {
  read() {
    return list(this.name, this.filters); // it takes days, not a limit
  }
}

function requestRow(request) {
  return [
    [request.request_id ?? request.id ?? request.route, "name", () => openRequest(request)],
    time(request.started_at),
    [request.key, "name"],
    endingOf(request),
    duration(request.seconds),
    longestPart(request),
    `${count(request.prompt_tokens)} + ${count(request.completion_tokens)}`,
  ];
}

function eventRow({ at, kind, replica, message }) {
  return [time(at), [kind.replaceAll("_", " "), EVENT_TONES[kind]], [replica, "name"], [message, "wraps"]];
}

function usageRow({ day, key, requests, prompt_tokens, cached_tokens, completion_tokens }) {
  return [day, [key, "name"], ...[requests, prompt_tokens, cached_tokens, completion_tokens].map(count)];
}

const tables = [
  new Table("requests", requestRow, "No such request is on record."),
  new Table("events", eventRow, "Nothing has happened."),
  new UsageTable("usage", usageRow, "No usage."),
];

export const showRecord = () => Promise.all(tables.map((table) => table.load(table.limit, true)));
