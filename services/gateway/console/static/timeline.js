// One request, in a dialog: how it ended, and where its time went.

import { list, sleep } from "./api.js";
import { byId, count, duration, element, fillTable, show, time } from "./dom.js";

// Each state of a request, as /admin/requests names it.
export const DOING = {
  prepare: "preparing the prompt, and any images",
  no_replica: "waiting for a replica: none is up that can take it",
  queued: "waiting in the queue, behind other requests",
  preempted: "waiting after a preemption: the KV pool was full, or another key had its turn",
  loading: "waiting for its adapter or its images",
  no_worker: "waiting for its worker to start again",
  grammar: "waiting for its grammar to compile",
  prefix: "waiting for another request to compute the same prefix",
  paused: "waiting: an admin has paused generation",
  asleep: "waiting: the model is asleep",
  fetching: "fetching its prefix from a lower tier",
  handoff: "fetching its KV from a prefill replica",
  prefill: "computing the prompt",
  decode: "generating",
  reply: "sending the reply",
};
const ENDINGS = {
  stop: ["finished", "good"],
  length: ["reached its length limit", ""],
  abort: ["aborted by an admin", "warn"],
  client_left: ["the client left", "warn"],
};

const words = (name) => name.replaceAll("_", " ");

export function endingOf({ ending, error, status, state }) {
  if (!ending) return [DOING[state] ?? "running", "warn wraps"];
  return ENDINGS[ending] ?? [`${ending}: ${words(error ?? String(status))}`, "problem"];
}

export function longestPart({ parts, seconds }) {
  const [name, longest] = Object.entries(parts).reduce((a, b) => (b[1] > a[1] ? b : a));
  return `${name}, ${Math.round((100 * longest) / (seconds || 1))}%`;
}

function facts(request) {
  const { prompt_tokens, cached_tokens, completion_tokens, first_token_seconds, failovers } = request;
  return {
    Ending: endingOf(request)[0],
    Started: time(request.started_at),
    Took: duration(request.seconds),
    "Most time in": longestPart(request),
    "First token": first_token_seconds === null ? "none" : duration(first_token_seconds),
    Tokens: `${count(prompt_tokens)} in (${count(cached_tokens)} cached), ${count(completion_tokens)} out`,
    "Image tokens": request.image_tokens ? count(request.image_tokens) : null,
    Adapter: request.adapters.join(", ") || null,
    Choices: request.choices,
    Preemptions: request.preemptions,
    Attempts: request.attempts + (failovers.length ? ` (${failovers.map(words).join(", ")})` : ""),
    Key: request.key,
    Route: request.route + (request.batch ? ", in a batch" : ""),
    "Request id": request.request_id,
    Trace: request.trace_id,
  };
}

function draw(request) {
  show("request-title", request.id ?? "A refused request");
  const known = Object.entries(facts(request)).filter(([, value]) => value !== null);
  const fact = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  byId("facts").replaceChildren(...known.map(fact));
  const rows = request.timeline.map(({ state, start, seconds, replica }) => {
    const bar = element("span", `bar ${["prefill", "decode"].includes(state) ? "" : "waits"}`);
    bar.style.marginLeft = `${(99 * start) / request.seconds}%`;
    bar.style.width = `${(99 * seconds) / request.seconds}%`;
    return [[DOING[state] ?? state, "wraps"], replica, duration(seconds), [bar, "track"]];
  });
  byId("timeline").dataset.shown = ""; // the bars may differ where the text does not
  fillTable("timeline", rows, "It never started.");
}

let opened = null;

// A request that still runs is followed until it ends, or the dialog closes.
export async function openRequest(request) {
  const [dialog, { id, started_at }] = [byId("request"), (opened = request)];
  draw(request);
  dialog.showModal();
  for (let latest = request; id && !latest.ending; ) {
    await sleep(1000);
    const found = await list("requests", { id }).catch(() => []);
    if (!dialog.open || opened !== request) return;
    draw((latest = found.find((one) => one.started_at === started_at) ?? latest));
  }
}
