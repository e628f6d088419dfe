// The page: sign in, and refresh every part once a second.

import { hasKey, read, setKey, sleep } from "./api.js";
import { startChat } from "./chat.js";
import { showControl } from "./control.js";
import { byId, show } from "./dom.js";
import { addScrape, showHistory } from "./history.js";
import { Scrape } from "./metrics.js";
import { showRecord } from "./record.js";
import { showState, watchForShutdown } from "./state.js";

const INTERVAL_MS = 1000;

async function showMetrics() {
  let scrape;
  try {
    scrape = new Scrape(await (await read("metrics")).text());
  } catch {
    return showState(null);
  }
  addScrape(scrape);
  show("model", scrape.samples[0]?.labels.model_name ?? "");
  showState(scrape.state);
}

// The badge tells of a gateway that does not answer.
function noticeOf({ status, message }) {
  if (status !== 401) return status ? message : "";
  return hasKey()
    ? "The key was refused. Check it, and enter it again."
    : "Enter the admin key to see and control the replicas.";
}

async function refresh() {
  const notice = showControl().then(() => "", noticeOf);
  await Promise.all([showMetrics().then(showHistory), showRecord()]);
  show("notice", await notice);
  byId("notice").hidden = !(await notice);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
};
startChat();
watchForShutdown();

for (;;) {
  await refresh();
  await sleep(INTERVAL_MS);
}
