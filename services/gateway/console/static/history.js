// The four plots. Their last hour comes from the server, or with no admin key from this tab's scrapes.

import { list } from "./api.js";
import { byId, element, time } from "./dom.js";
import { Plot } from "./plot.js";
import { STATES } from "./state.js";

const HOUR = 3600;
const WINDOW = 5; // scrapes that a rate or a quantile spans
const REREAD_SECONDS = 10; // another gateway may yet add to the newest points
const STORED = "sluice-points";

const plots = [
  new Plot(byId("throughput"), { output: "output_tokens_per_second", prompt: "prompt_tokens_per_second" }, 1),
  new Plot(byId("first-token"), { p50: "first_token_p50", p99: "first_token_p99" }, 1000),
  new Plot(byId("between-tokens"), { p50: "between_tokens_p50", p99: "between_tokens_p99" }, 1000),
  new Plot(byId("tiers"), { device: "device_filled", host: "host_filled" }, 100, 100),
];
let scrapes = [];
let scraped = JSON.parse(sessionStorage.getItem(STORED) ?? "[]");
let recorded = [];
let shown = scraped;
let serverAhead = 0; // seconds by which its clock is ahead of this one

addEventListener("pagehide", () => sessionStorage.setItem(STORED, JSON.stringify(scraped)));
byId("span").onchange = draw;

const lastHour = (points) => points.filter(({ at }) => at > points.at(-1).at - HOUR);

export function addScrape(scrape) {
  scraped = lastHour([...scraped, scrape.pointSince(scrapes[0] ?? scrape)]);
  scrapes = [...scrapes.slice(1 - WINDOW), scrape];
}

export async function showHistory() {
  try {
    const since = recorded.length ? recorded.at(-1).at - REREAD_SECONDS : 0;
    const [newest, [{ at }]] = await Promise.all([list("history", { since }), list("state")]);
    shown = recorded = lastHour([...recorded.filter((point) => point.at <= since), ...newest.reverse()]);
    serverAhead = at - Date.now() / 1000;
  } catch (error) {
    if (error.status || !recorded.length) [shown, serverAhead] = [scraped, 0];
  }
  draw();
}

function draw() {
  const now = Date.now() / 1000 + serverAhead;
  const points = shown.filter(({ at }) => at > now - 60 * byId("span").value);
  const minutes = Math.max(2, Math.ceil((now - (points[0]?.at ?? now)) / 60));
  for (const plot of plots) plot.draw(points, now, minutes);
  const lastSeen = new Map(points.filter(({ state }) => state !== "serving").map(({ state, at }) => [state, at]));
  const entry = ([state, at]) => element("span", STATES[state][1], `${STATES[state][0]}, last at ${time(at)}`);
  byId("shading").replaceChildren(...(lastSeen.size ? ["Shaded:", ...[...lastSeen].map(entry)] : []));
}
