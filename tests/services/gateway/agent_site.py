"""A real gateway for a model that reasons and calls tools, whose turns the test scripts."""

import contextlib
import json
import shutil

from msgspec.structs import replace

from sluice.services.gateway.text.tokenizer import Tokenizer
from tests.services.gateway.stand_in import CAPACITY, Scheduler, running_gateway
from tests.support import DATA, running_redis

EOS = 2
VOCAB_SIZE = 49160
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THINKING = "{{ {true: '<think>\\n', false: '<think></think>'}.get(enable_thinking, '') }}"
SHOWN_REASONING = "{% if message.reasoning %}<think>{{ message.reasoning }}</think>{% endif %}"


def write_agent_model(smollm2_folder, folder, context):
    """Write the files that a gateway reads. The markers are special tokens, as Qwen's are."""
    spec = json.loads((smollm2_folder / "tokenizer.json").read_text())
    like = spec["added_tokens"][0]
    spec["added_tokens"] += [like | {"id": n, "content": m} for n, m in enumerate(MARKERS, 49152)]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    config = json.loads((smollm2_folder / "config.json").read_text())
    config |= {"vocab_size": VOCAB_SIZE, "max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(smollm2_folder / "tokenizer_config.json", folder)
    role = "<|im_start|>{{ message.role }}\n"
    template = (DATA / "hermes.jinja").read_text().replace(role, role + SHOWN_REASONING)
    (folder / "chat_template.jinja").write_text(template + THINKING)


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class AgentSite:
    def __init__(self, folder, redis_url, scheduler, gateway):
        self.folder, self.redis_url = folder, redis_url
        self.scheduler, self.gateway = scheduler, gateway
        self.url = f"http://127.0.0.1:{gateway.port}"
        self._tokenizer = Tokenizer(folder, VOCAB_SIZE)

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def will_say(self, *turns, finish="stop", per_delta=1):
        """Answer each request with the next text, and all further ones with the last."""
        scheduler, turns = self.scheduler, list(turns)

        def script(submit):
            tokens = self.encode(turns.pop(0) if len(turns) > 1 else turns[0])
            scheduler.will_say(tokens + [EOS] * (finish == "stop"), finish, per_delta)
            say, scheduler.script = scheduler.script, script
            say(submit)

        scheduler.script = script

    def prompt(self, index=-1):
        """The text of a prompt that the scheduler was sent."""
        return self._tokenizer.vocabulary.decode(self.scheduler.submits[index].prompt)


@contextlib.contextmanager
def running_agent_site(smollm2_folder, folder, context=CAPACITY.max_model_len, **settings):
    write_agent_model(smollm2_folder, folder, context)
    with running_redis() as url:
        scheduler = Scheduler(url)
        scheduler.status.capacity = replace(CAPACITY, max_model_len=context, num_blocks=context)
        with scheduler, running_gateway(folder, url, **settings) as gateway:
            gateway.wait_until("/ready", 200)
            yield AgentSite(folder, url, scheduler, gateway)
