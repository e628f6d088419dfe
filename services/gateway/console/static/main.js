// The page: poll the metrics and the status once a second, and wire up the buttons.

import { call, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, fillTable, number, show } from "./dom.js";
import { Scrape } from "./metrics.js";
import { Plot } from "./plot.js";

const INTERVAL_MS = 1000;
const PATIENCE_MS = 5000;
const WINDOW = 5; // scrapes that a rate or a quantile spans
const TONES = { done: "good", failed: "problem" };

const plots = {
  throughput: new Plot(byId("throughput"), ["output", "prompt"]),
  firstToken: new Plot(byId("first-token"), ["p50", "p99"]),
  betweenTokens: new Plot(byId("between-tokens"), ["p50", "p99"]),
  tiers: new Plot(byId("tiers"), ["device", "host"], 100),
};
let scrapes = [];
let operating = false;

const read = (path) => call(path, undefined, AbortSignal.timeout(PATIENCE_MS));

async function showMetrics() {
  const now = new Scrape(await (await read("metrics")).text());
  const then = scrapes[0] ?? now;
  scrapes = [...scrapes.slice(1 - WINDOW), now];
  const rates = ["generation", "prompt"].map((kind) => now.rate(`vllm:${kind}_tokens_total`, then));
  const latency = (name) => [0.5, 0.99].map((share) => 1000 * now.quantile(name, share, then));
  plots.throughput.add(now.at, rates);
  plots.firstToken.add(now.at, latency("vllm:time_to_first_token_seconds"));
  plots.betweenTokens.add(now.at, latency("vllm:inter_token_latency_seconds"));
  plots.tiers.add(now.at, [now.percentFilled("device"), now.percentFilled("host")]);

  show("model", now.samples[0]?.labels.model_name ?? "");
  if (!now.sum("sluice:replicas_ready")) show("state", "No replica is up", "badge problem");
  else if (now.sum("sluice:sleeping")) show("state", "Asleep", "badge warn");
  else if (now.sum("sluice:paused")) show("state", "Paused", "badge warn");
  else show("state", "Serving", "badge good");
}

function replicaRow(replica) {
  const blocks = ({ used, cached, total }) => (total ? `${used} + ${cached} / ${total}` : "none");
  let state = replica.ready ? ["ready", "good"] : ["not ready", "problem"];
  if (replica.draining) state = ["draining", "warn"];
  const { id, role, running, waiting, blocks: tiers } = replica;
  return [id, role, state, running, waiting, blocks(tiers.device), blocks(tiers.host)];
}

function operationRow({ id, kind, state, error, started_at, finished_at }) {
  return [
    new Date(started_at * 1000).toLocaleTimeString(),
    kind.replaceAll("_", " "),
    [error ? `${state}: ${error}` : state, TONES[state] ?? "warn"],
    finished_at ? `${number(1000 * (finished_at - started_at))} ms` : "",
    [id, "id"],
  ];
}

async function showControl() {
  const paths = ["admin/status", "admin/operations?limit=8"];
  const [status, { operations }] = await Promise.all(
    paths.map(async (path) => (await read(path)).json()),
  );
  const shut = status.transfers.paused;
  show("gate", shut ? "shut" : "open", shut ? "warn" : "good");
  show("inflight", status.transfers.inflight);
  show("epoch", status.epoch);
  show("weights", status.weight_version ?? "–");
  byId("weights").title = status.weight_version ?? "";
  byId("controls").disabled = operating;
  byId("pause").disabled = status.paused;
  byId("resume").disabled = !status.paused;
  byId("open-gate").hidden = !shut || status.sleeping || Boolean(status.operation);
  fillTable("replicas", status.replicas.map(replicaRow), "No replica has a heartbeat.");
  fillTable("operations", operations.map(operationRow), "None yet.");
}

function hideControl(reason) {
  for (const id of ["gate", "inflight", "epoch", "weights"]) show(id, "–", "");
  for (const id of ["replicas", "operations"]) fillTable(id, [], reason);
  byId("controls").disabled = true;
}

async function refresh() {
  const [metrics, control] = await Promise.allSettled([showMetrics(), showControl()]);
  if (metrics.reason) {
    show("state", "No answer", "badge problem");
    for (const plot of Object.values(plots)) plot.add(performance.now() / 1000, []);
  }
  let notice = "";
  if (control.reason) {
    const { status, message } = control.reason;
    notice = status ? message : "The gateway does not answer.";
    if (status === 401) notice = "Enter the admin key to see and control the replicas.";
    hideControl([401, 403].includes(status) ? "Needs the admin key." : "Unknown.");
  }
  show("notice", notice);
  byId("notice").hidden = !notice;
}

function operation(id, path, done, question) {
  byId(id).onclick = async () => {
    if (question && !confirm(question)) return;
    operating = byId("controls").disabled = true;
    show("outcome", "Working…", "");
    try {
      const { state } = await (await call(path, {})).json();
      show("outcome", state === "done" ? done : "Committed. The replicas are applying it.", "good");
    } catch (error) {
      show("outcome", error.message, "problem");
    }
    operating = false;
    await showControl().catch(() => {}); // the next refresh says why
  };
}

const CLEAR = "Drop every tier of the cache? Running requests will be recomputed.";
operation("clear", "admin/cache/clear", "Cleared.", CLEAR);
operation("pause", "admin/pause", "Paused.");
operation("resume", "admin/resume", "Resumed.");
operation("open-gate", "admin/cache/resume", "The gate is open.");
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
};
startChat();

for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
}
