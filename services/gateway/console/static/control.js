// The gate, the replicas, recent operations, and the buttons that start one.

import { call, read, whyUnknown } from "./api.js";
import { byId, duration, fillTable, show, time } from "./dom.js";

const TONES = { done: "good", failed: "problem" };
const CLEAR = "Drop every tier of the cache? Running requests will be recomputed.";
const APPLYING = "Committed. The replicas are applying it.";

let [paused, operating] = [false, false];
let outcome = null; // {id, done} of the operation that the line beside the buttons tells of

function replicaRow(replica) {
  const blocks = ({ used, cached, total }) => (total ? `${used} + ${cached} / ${total}` : "none");
  let state = replica.ready ? ["ready", "good"] : ["not ready", "problem"];
  if (replica.draining) state = ["draining", "warn"];
  if (replica.excluded) state = [`left out: ${replica.excluded}`, "problem"];
  const { id, role, running, waiting, blocks: tiers } = replica;
  return [id, role, state, running, waiting, blocks(tiers.device), blocks(tiers.host)];
}

function operationRow({ id, kind, state, error, started_at, finished_at }) {
  return [
    time(started_at),
    kind.replaceAll("_", " "),
    [error ? `${state}: ${error}` : state, TONES[state] ?? "warn"],
    finished_at ? duration(finished_at - started_at) : "",
    [id, "id"],
  ];
}

// The line goes as soon as another operation has run, from here or from anywhere.
function ageOutcome(newest) {
  outcome.id ??= newest?.id ?? ""; // a refusal has no id of its own
  if (outcome.id !== (newest?.id ?? "")) forgetOutcome();
  else if (outcome.done && newest.state === "done") show("outcome", outcome.done, "good");
}

function forgetOutcome() {
  outcome = null;
  show("outcome", "");
}

function offer(id, offered) {
  if (!offered && document.activeElement === byId(id)) byId("pause").focus();
  byId(id).hidden = !offered;
}

export async function showControl() {
  const told = outcome;
  const paths = ["admin/status", "admin/operations?limit=5"];
  let status, operations;
  try {
    [status, { operations }] = await Promise.all(paths.map(async (path) => (await read(path)).json()));
  } catch (error) {
    for (const id of ["gate", "inflight", "epoch", "weights"]) show(id, "–", "");
    for (const id of ["replicas", "operations"]) fillTable(id, [], whyUnknown(error));
    byId("controls").disabled = true;
    if (outcome?.done) forgetOutcome();
    throw error;
  }
  if (outcome && outcome === told) ageOutcome(operations[0]);
  const shut = status.transfers.paused;
  show("gate", shut ? "shut" : "open", shut ? "warn" : "good");
  show("inflight", status.transfers.inflight);
  show("epoch", status.epoch);
  show("weights", status.weight_version ?? "–");
  byId("weights").title = status.weight_version ?? "";
  byId("controls").disabled = false;
  paused = status.paused;
  show("pause", paused ? "Resume" : "Pause");
  offer("wake", status.sleeping);
  offer("open-gate", shut && !status.sleeping && !status.operation);
  fillTable("replicas", status.replicas.map(replicaRow), "No replica has a heartbeat.");
  fillTable("operations", operations.map(operationRow), "None yet.");
}

// The buttons stay enabled meanwhile, as a disabled one would lose the keyboard's focus.
async function operate(path, done) {
  if (operating) return;
  [operating, outcome] = [true, null];
  show("outcome", "Working…", "");
  try {
    const { id, state } = await (await call(path, {})).json();
    outcome = { id, done };
    show("outcome", state === "done" ? done : APPLYING, "good");
  } catch (error) {
    outcome = {};
    show("outcome", error.message, "problem");
  }
  await showControl().catch(() => {}); // the next refresh says why
  operating = false;
}

byId("clear").onclick = () => confirm(CLEAR) && operate("admin/cache/clear", "Cleared.");
byId("pause").onclick = () => (paused ? operate("admin/resume", "Resumed.") : operate("admin/pause", "Paused."));
byId("wake").onclick = () => operate("admin/wake", "Awake.");
byId("open-gate").onclick = () => operate("admin/cache/resume", "The gate is open.");
