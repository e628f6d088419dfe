// The chat box: one streamed conversation. What it shows is what it sends, and it outlasts a reload.

import { call, events, list, sleep } from "./api.js";
import { button, byId, element, number, show } from "./dom.js";
import { offerPlay, stopPlaying } from "./speech.js";
import { state } from "./state.js";
import { DOING, openRequest } from "./timeline.js";

const STORED = "sluice-chat";
const SILENCE_MS = 500; // after which a reply says what it waits for
const CUT = "It was cut off: the page was reloaded, or the connection was lost.";
const ENDINGS = { length: "It ended at its length limit.", abort: "An admin aborted it." };
const WAITS = { paused: DOING.paused, asleep: DOING.asleep, no_replica: DOING.no_replica };

const [log, prompt] = [byId("messages"), byId("prompt")];
// A turn is {id, question, reasoning, text}, and then its {finish, summary, problem, trace}.
let turns = [];
let running = null;

const answered = (turn) => Boolean(turn.text || turn.reasoning || turn.finish === "stop");

function messagesOf({ question, reasoning, text }) {
  const answer = { role: "assistant", content: text, reasoning: reasoning || undefined };
  return [{ role: "user", content: question }, answer];
}

function addTurn(turn) {
  const view = {
    question: element("div", "message user", turn.question),
    reasoning: element("div", "reasoning", turn.reasoning),
    text: element("div", "text", turn.text),
    footer: element("footer"),
  };
  view.answer = element("div", "message assistant", view.reasoning, view.text, view.footer);
  turns.push(turn);
  log.append(view.question, view.answer);
  log.scrollTop = log.scrollHeight;
  return view;
}

function endTurn(turn, view) {
  if (!answered(turn)) {
    // A message with no reply is not in the conversation, so it goes back into the box.
    turns = turns.filter((other) => other !== turn);
    view.question.remove();
    view.answer.remove();
    prompt.value = [turn.question, prompt.value].filter(Boolean).join("\n");
    return show("unsent", `${turn.problem} The message is not in the conversation.`);
  }
  view.footer.replaceChildren(turn.summary ?? "");
  if (turn.problem) view.footer.prepend(element("span", "problem", turn.problem), " ");
  if (turn.trace) view.footer.append("\ntrace ", element("span", "id", turn.trace));
  const found = (request) => request && view.footer.append(" ", button("Timeline", "quiet", () => openRequest(request)));
  recordOf(turn).then(found);
  if (turn.text) offerPlay(view.footer, turn.text).catch(() => {}); // no voices, so no button
}

const recordOf = async ({ id }, running) => (await list("requests", { request_id: id, running }).catch(() => []))[0];

// With no admin key there is no record to ask, and the badge has to do.
async function explainSilence(turn, view) {
  for (await sleep(SILENCE_MS); turn === running?.turn; await sleep(SILENCE_MS)) {
    if (performance.now() - turn.heard < SILENCE_MS) continue;
    const heard = turn.heard;
    const doing = DOING[(await recordOf(turn, true))?.state] ?? WAITS[state];
    if (turn !== running?.turn || heard !== turn.heard) continue;
    view.footer.textContent = `It is ${doing ?? "waiting in the queue, or being computed"}.`;
  }
}

async function stream(turn, view, messages, signal) {
  const body = { messages, stream: true, stream_options: { include_usage: true } };
  const began = performance.now();
  const reply = await call("v1/chat/completions", body, signal, { "X-Request-Id": turn.id });
  turn.trace = reply.headers.get("x-trace-id");
  let firstToken, usage;
  for await (const chunk of events(reply)) {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    const { delta, finish_reason } = chunk.choices[0] ?? {};
    const [reasoning, text] = [delta?.reasoning ?? "", delta?.content ?? ""];
    turn.heard = performance.now();
    turn.finish = finish_reason ?? turn.finish;
    turn.reasoning += reasoning;
    turn.text += text;
    view.reasoning.append(reasoning);
    view.text.append(text);
    usage = chunk.usage ?? usage;
    if (answered(turn)) {
      firstToken ??= turn.heard - began;
      view.footer.textContent = "";
    }
    if (follows) log.scrollTop = log.scrollHeight;
  }
  turn.summary = `${usage.completion_tokens} tokens, the first in ${number(firstToken)} ms`;
  turn.problem = ENDINGS[turn.finish];
}

function setRunning(now) {
  running = now;
  if (["send", "stop"].includes(document.activeElement?.id)) prompt.focus();
  byId("send").hidden = Boolean(now);
  byId("stop").hidden = !now;
}

async function ask(question) {
  const messages = [...turns.flatMap(messagesOf), { role: "user", content: question }];
  const id = `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;
  const turn = { id, question, reasoning: "", text: "", heard: 0, problem: CUT };
  const view = addTurn(turn);
  view.footer.textContent = "Sent.";
  show("unsent", "");
  setRunning({ turn, controller: new AbortController() });
  explainSilence(turn, view);
  try {
    await stream(turn, view, messages, running.controller.signal);
  } catch (error) {
    turn.problem = { AbortError: "Stopped.", TypeError: CUT }[error.name] ?? error.message;
  }
  setRunning(null);
  if (turns.includes(turn)) endTurn(turn, view);
  log.scrollTop = log.scrollHeight;
}

export function startChat() {
  const stored = JSON.parse(sessionStorage.getItem(STORED) ?? "{}");
  prompt.value = stored.draft ?? "";
  for (const turn of stored.turns ?? []) endTurn(turn, addTurn(turn));
  addEventListener("pagehide", () => sessionStorage.setItem(STORED, JSON.stringify({ turns, draft: prompt.value })));

  byId("ask").onsubmit = (event) => {
    event.preventDefault();
    if (running || !prompt.value.trim()) return;
    const question = prompt.value;
    prompt.value = "";
    ask(question);
  };
  prompt.onkeydown = (event) => {
    if (event.key === "Escape") running?.controller.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("ask").requestSubmit();
  };
  byId("stop").onclick = () => running?.controller.abort();
  byId("new-chat").onclick = () => {
    running?.controller.abort();
    stopPlaying();
    turns = [];
    log.replaceChildren();
    show("unsent", "");
  };
}
