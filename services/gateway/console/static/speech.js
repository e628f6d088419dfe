// A reply's play button: its text goes to /v1/audio/speech, and the samples play as they come.

import { call } from "./api.js";
import { byId, element } from "./dom.js";

const SAMPLE_RATE = 24000;
const USUAL_VOICE = "en_US-ljspeech-medium";
const PARTS = /[^]{1,4000}(?:\s|$)|[^]{1,4000}/gu; // a call takes 4096 characters

let playing = null;

export const stopPlaying = () => playing?.abort();

// A server that has no voices gets no button.
export async function offerPlay(footer, text) {
  const choice = byId("voice");
  if (!choice.length) {
    const { voices } = await (await call("v1/audio/voices")).json();
    choice.replaceChildren(...voices.map((name) => new Option(name, name, false, name === USUAL_VOICE)));
    choice.hidden = !voices.length;
  }
  if (!choice.length) return;
  const [button, problem] = [element("button", "quiet", "Play"), element("span", "problem")];
  let own = null;
  button.onclick = async () => {
    stopPlaying();
    if (own) return;
    playing = own = new AbortController();
    [button.textContent, problem.textContent] = ["Stop playing", ""];
    try {
      await play(text, choice.value, own.signal);
    } catch (error) {
      if (!own.signal.aborted) problem.textContent = error.message;
    }
    [own, button.textContent] = [null, "Play"];
  };
  footer.append(" ", button, problem);
}

async function play(text, voice, signal) {
  const context = new AudioContext({ sampleRate: SAMPLE_RATE });
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
  let [next, ended] = [0, null];
  try {
    for (const input of text.match(PARTS)) {
      const reply = await call("v1/audio/speech", { input, voice, response_format: "pcm" }, signal);
      for await (const samples of read(reply)) {
        const buffer = context.createBuffer(1, samples.length, SAMPLE_RATE);
        buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
        const source = new AudioBufferSourceNode(context, { buffer });
        ended = new Promise((resolve) => (source.onended = resolve));
        source.connect(context.destination);
        next = Math.max(next, context.currentTime);
        source.start(next);
        next += buffer.duration;
      }
    }
    await Promise.race([ended, stopped]);
  } finally {
    context.close();
  }
}

// A read may end in the middle of a sample.
async function* read(reply) {
  const reader = reply.body.getReader();
  for (let odd = []; ; ) {
    const { value, done } = await reader.read();
    if (done) return;
    const bytes = new Uint8Array(odd.length + value.length);
    bytes.set(odd);
    bytes.set(value, odd.length);
    odd = bytes.slice(bytes.length & ~1);
    if (bytes.length > 1) yield new Int16Array(bytes.buffer, 0, bytes.length >> 1);
  }
}
