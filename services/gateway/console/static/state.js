// The badge: whether the server serves, and if not, why.

import { list, sleep } from "./api.js";
import { show } from "./dom.js";

const LONG_POLL_MS = 30000;
export const STATES = {
  serving: ["Serving", "good"],
  paused: ["Paused", "warn"],
  asleep: ["Asleep", "warn"],
  no_replica: ["No replica is up", "problem"],
  redis_down: ["Redis is down", "problem"],
  shutting_down: ["Shutting down", "warn"],
  shut_down: ["Shut down", "problem"],
  silent: ["The gateway does not answer", "problem"],
};

export let state = null;

// With no state, the gateway did not answer. If it last said that it was stopping, it has stopped.
export function showState(found) {
  state = found ?? (["shutting_down", "shut_down"].includes(state) ? "shut_down" : "silent");
  const [text, tone] = STATES[state];
  show("state", text, `badge ${tone}`);
}

// An idle server is gone too soon after its signal for the polls to see it stop, so a call waits.
// A hidden tab keeps none, as a browser has only six connections for all its tabs.
export async function watchForShutdown() {
  for (let seen = null; ; ) {
    try {
      if (document.hidden) throw new Error();
      [{ state: seen }] = await list("state", { seen }, LONG_POLL_MS);
      showState(seen);
    } catch {
      seen = null;
      await sleep(1000);
    }
  }
}
