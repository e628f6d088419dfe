"""Time to first audio, the gain from prewarm, and what an idle stage costs text requests.

    python benchmarks/speech.py [MODEL [ROUNDS]]

It starts three servers, one at a time at work: with speech, with speech and no prewarm, and with no
stage. Their caches hold one voice, so using another voice first makes the measured one cold. Every
comparison takes turns, and reports medians.
"""

import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator

import openai
import psutil

VOICE, OTHER_VOICE = "en_US-ljspeech-medium", "en_US-john-medium"
TOKENS = 200
PROMPTS = [
    "Tell me a long story about a lighthouse keeper.",
    "Explain in detail how bread is made.",
    "Describe the history of Rome at length.",
    "What should I see on a week's trip to Japan?",
    "Why is the sky blue? Give a thorough answer.",
]


class Server:
    def __init__(self, port: int, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

    def chat(self, prompt: str, **fields: object) -> openai.Stream:
        return self.client.chat.completions.create(
            model="bench",
            messages=[{"role": "user", "content": prompt}],
            **{"max_tokens": TOKENS, "temperature": 0, "stream": True} | fields,
            extra_body={"ignore_eos": True, "cache_salt": str(time.time())},
        )

    def write(self, prompt: str) -> tuple[str, float]:
        began = time.perf_counter()
        text = "".join(chunk.choices[0].delta.content or "" for chunk in self.chat(prompt))
        return text, time.perf_counter() - began

    def speak(self, text: str, voice: str = VOICE) -> tuple[float, float, float]:
        """Seconds to the first audio and to the last, and seconds of sound."""
        began, times, size = time.perf_counter(), [], 0
        with self.client.audio.speech.with_streaming_response.create(
            model="bench", voice=voice, input=text, response_format="pcm"
        ) as reply:
            for data in reply.iter_bytes():
                times.append(time.perf_counter() - began)
                size += len(data)
        return times[0], times[-1], size / 48_000

    def first_audio(self, prompt: str) -> float:
        began, audio = time.perf_counter(), {"voice": VOICE, "format": "pcm16"}
        with self.chat(prompt, modalities=["text", "audio"], audio=audio) as stream:
            next(c for c in stream if (c.choices[0].delta.to_dict().get("audio") or {}).get("data"))
            seconds = time.perf_counter() - began
        self.speak("Done.")  # the stage has then finished the chunk that it had in hand
        return seconds

    def cpu_seconds(self, service: str) -> float:
        children = psutil.Process(self.process.pid).children()
        return sum(sum(c.cpu_times()[:2]) for c in children if service in c.cmdline()[:6])


@contextlib.contextmanager
def serving(model: str, stage: dict[str, object] | None) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--port={port}", f"--data-dir={folder}", "--served-model-name=bench"]
        if stage is not None:
            stages = json.dumps([{"name": "speech", "options": {"max_voices": 1}} | stage])
            flags += ["--speech-model=rhasspy/piper-voices", f"--stages={stages}"]
        command = [sys.executable, "-m", "sluice.services.cli", "serve", model, "--swap-space=0"]
        with subprocess.Popen(command + flags, stderr=subprocess.PIPE) as process:
            try:
                if not any(b"Serving bench" in line for line in process.stderr or ()):
                    sys.exit(f"This did not start: {' '.join(command + flags)}")
                server = Server(port, process)
                list(server.chat("Hello", max_tokens=8))
                yield server
            finally:
                process.send_signal(signal.SIGINT)
                process.communicate()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rounds: str = "5") -> None:
    found: dict[str, list[float]] = defaultdict(list)
    with (
        serving(model, {}) as speech,
        serving(model, {"prewarm": None}) as unhinted,
        serving(model, None) as plain,
    ):
        for number in range(int(rounds)):
            prompt, order = PROMPTS[number % len(PROMPTS)], -1 if number % 2 else 1
            for name, server in [("with", speech), ("without", unhinted)][::order]:
                server.speak("Hello.", OTHER_VOICE)
                found[f"first audio, cold voice, {name} prewarm (s)"] += [
                    server.first_audio(prompt)
                ]
            found["first audio, warm voice (s)"] += [speech.first_audio(prompt)]
            for name, server in [("idle stage", speech), ("no stage", plain)][::order]:
                before = server.cpu_seconds("gateway"), server.cpu_seconds("stage")
                text, seconds = server.write(prompt)
                found[f"text alone, {name} (tokens/s)"] += [TOKENS / seconds]
                for service, start in zip(("gateway", "stage"), before, strict=True):
                    used = server.cpu_seconds(service) - start
                    found[f"text alone, {name}: {service} CPU (% of a core)"] += [
                        100 * used / seconds
                    ]
                if server is speech:
                    first, last, sound = speech.speak(text)
                    found["first audio, generate and then stream speech (s)"] += [seconds + first]
                    found["first audio, generate and then speak it whole (s)"] += [seconds + last]
                    found["seconds of sound made a second"] += [sound / last]
            print(f"\nAfter {number + 1} of {rounds} rounds, at a load of {os.getloadavg()[0]:.1f}")
            for name, values in sorted(found.items()):
                each = " ".join(f"{value:.2f}" for value in values)
                print(f"{name:56} {statistics.median(values):7.2f}   ({each})", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
