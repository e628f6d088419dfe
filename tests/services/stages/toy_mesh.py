"""A real gateway and two real stage processes, which run toy models, after a scripted scheduler."""

import base64
import contextlib
import json
import re
import subprocess
from pathlib import Path

import msgspec

from sluice.services.gateway.text.tokenizer import Tokenizer
from sluice.shared.protocol.stages import StageStatus, status_key
from tests.server import SLUICE, environment
from tests.services.gateway.stand_in import Scheduler, events, running_gateway
from tests.support import running_redis, wait_for

TOYS = "tests.services.stages.toy_stages"
STAGES = ("shout", "numbered")
AUDIO = {"modalities": ["text", "audio"], "audio": {"voice": "ann", "format": "pcm16"}}


def stage_status(client, stage):
    data = client.get(status_key(stage, "0"))
    return data and msgspec.msgpack.decode(data, type=StageStatus)


def audio_of(event):
    choices = event.get("choices") if isinstance(event, dict) else None
    return choices[0]["delta"].get("audio", {}) if choices else {}


def heard(events):
    """The chunks that the last stage made, as (index, text). Empty ones are left out."""
    data = b"".join(base64.b64decode(audio_of(event).get("data", "")) for event in events)
    return [(int(n), text) for n, text in re.findall(r"<(\d+) ann ([^>]+)>", data.decode())]


def until_audio(stream):
    seen = []
    while not (seen and "data" in audio_of(seen[-1])):
        seen.append(next(stream))
    return seen


class ToyMesh:
    def __init__(self, model, folder, stack):
        self.model, self.folder, self._stack = model, folder, stack
        self._tokenizer = Tokenizer(model, 49152)
        self._redis = stack.enter_context(contextlib.ExitStack())
        self.url = self._redis.enter_context(running_redis(folder / "redis.sock"))
        shout = {"name": "shout", "model": f"{TOYS}:Shout", "takes": "text", "gives": "loud"}
        numbered = {"name": "numbered", "model": f"{TOYS}:Numbered", "takes": "loud"}
        numbered |= {"gives": "audio", "options": {"folder": str(folder)}}
        numbered |= {"prewarm": "sluice.shared.protocol.prewarm:voice_payload"}
        self.stages, self.processes = json.dumps([shout, numbered]), {}
        for stage in STAGES:
            self.start(stage)
        self.scheduler = stack.enter_context(Scheduler(self.url))
        self.gateway = stack.enter_context(self.another_gateway())
        self.gateway.wait_until("/ready", 200)
        self.gateway.wait_until("/v1/audio/voices", 200)

    def another_gateway(self, **settings):
        return running_gateway(self.model, self.url, stages=self.stages, **settings)

    def start(self, stage, *flags):
        command = [*SLUICE, "stage", "unused", "--stage", stage, "--redis-url", self.url, *flags]
        variables = environment({"SLUICE_STAGES": self.stages})
        process = subprocess.Popen(command, env=variables, cwd=Path(__file__).parents[3])
        self.processes[stage] = self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def restart(self, stage):
        self.processes[stage].kill()
        pid = self.start(stage).pid
        wait_for(lambda: (status := self.status(stage)) and status.pid == pid, "the new stage")

    def restart_redis(self):
        self._redis.close()
        self._redis.enter_context(running_redis(self.folder / "redis.sock"))

    def reset(self):
        self.scheduler.reset()
        (self.folder / "go").unlink(missing_ok=True)
        (self.folder / "diary").write_text("")

    def go(self):
        (self.folder / "go").touch()

    def status(self, stage):
        return stage_status(self.scheduler.redis, stage)

    def holds(self, count):
        return all((status := self.status(s)) and status.requests == count for s in STAGES)

    def wait_until_free(self):
        def released():
            begun = {words[0] for kind in ("added", "forward") for words in self.diary(kind)}
            return begun <= {words[0] for words in self.diary("release")}

        wait_for(lambda: self.holds(0) and released(), "the stages to be free")

    def diary(self, kind):
        lines = map(str.split, (self.folder / "diary").read_text().splitlines())
        return [words[1:] for words in lines if words[:1] == [kind]]

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def will_say(self, text, finish="length"):
        self.scheduler.will_say(self.encode(text), finish)

    @contextlib.contextmanager
    def chat(self, gateway=None, **fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True} | AUDIO | fields
        http = (gateway or self.gateway).http
        with http.stream("POST", "/v1/chat/completions", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            yield events(reply.iter_lines())

    def speak(self, text, **fields):
        body = {"input": text, "voice": "ann", "response_format": "pcm"} | fields
        return self.gateway.http.post("/v1/audio/speech", json=body)


@contextlib.contextmanager
def running_toy_mesh(model, folder):
    with contextlib.ExitStack() as stack:
        yield ToyMesh(model, folder, stack)
