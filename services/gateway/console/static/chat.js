// The chat box: one streamed conversation.

import { call, events } from "./api.js";
import { byId, element, number } from "./dom.js";
import { offerPlay, stopPlaying } from "./speech.js";

export function startChat() {
  const [log, prompt] = [byId("messages"), byId("prompt")];
  let history = [];
  let running = null;

  function setRunning(controller) {
    running = controller;
    byId("send").hidden = Boolean(controller);
    byId("stop").hidden = !controller;
  }

  async function ask(content) {
    const [conversation, question] = [history, { role: "user", content }];
    const [reasoning, text, footer] = [
      element("div", "reasoning"),
      element("div", "text"),
      element("footer"),
    ];
    const answer = element("div", "message assistant", reasoning, text, footer);
    log.append(element("div", "message user", content), answer);
    log.scrollTop = log.scrollHeight;
    setRunning(new AbortController());
    try {
      const body = { messages: [...conversation, question], stream: true };
      body.stream_options = { include_usage: true };
      const began = performance.now();
      const reply = await call("v1/chat/completions", body, running.signal);
      let firstToken, usage;
      for await (const chunk of events(reply)) {
        const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        const delta = chunk.choices[0]?.delta ?? {};
        firstToken ??= performance.now() - began;
        usage = chunk.usage ?? usage;
        reasoning.append(delta.reasoning ?? "");
        text.append(delta.content ?? "");
        if (follows) log.scrollTop = log.scrollHeight;
      }
      footer.append(`${usage.completion_tokens} tokens, the first in ${number(firstToken)} ms`);
      const trace = reply.headers.get("x-trace-id");
      if (trace) footer.append("\ntrace ", element("span", "id", trace));
    } catch (error) {
      const stopped = error.name === "AbortError";
      footer.append(element("span", stopped ? "" : "problem", stopped ? "Stopped" : error.message));
    } finally {
      if (text.textContent) {
        conversation.push(question, { role: "assistant", content: text.textContent });
        offerPlay(footer, text.textContent).catch(() => {}); // no voices, so no button
      }
      log.scrollTop = log.scrollHeight;
      setRunning(null);
    }
  }

  byId("ask").onsubmit = (event) => {
    event.preventDefault();
    if (running || !prompt.value.trim()) return;
    ask(prompt.value);
    prompt.value = "";
  };
  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("ask").requestSubmit();
  };
  byId("stop").onclick = () => running?.abort();
  byId("new-chat").onclick = () => {
    running?.abort();
    stopPlaying();
    history = [];
    log.replaceChildren();
  };
}
