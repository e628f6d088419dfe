"""A family's folder through `sluice serve`: its template, its tool calls and its EOS.

A start is slow, so by default one family runs, with a small template. With CHAT_TEMPLATES set to a
folder of published templates, each family that has one there runs with it, as FAMILY.jinja.
"""

import json
import os
from pathlib import Path

import httpx
import pytest

from tests.family_models import FAMILY_CONFIGS, write_family_model
from tests.server import serving
from tests.services.gateway.text.families import EOS, TEMPLATES, TOKENS, tool, write_tokenizer

PUBLISHED = Path(os.environ.get("CHAT_TEMPLATES", os.devnull))
CHATS = {"gemma4-experts": TEMPLATES["GEMMA4"]} | {
    path.stem: path.read_text() for path in PUBLISHED.glob("*.jinja") if path.stem in FAMILY_CONFIGS
}
CITY = {"type": "string", "enum": ["Oslo"], "description": "Where"}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
WEATHER = tool("weather", PARAMETERS | {"additionalProperties": False}, description="Looks it up")
FLAGS = "--language-model-only --max-model-len 4096 --num-device-blocks 1024 --swap-space 0"


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_calls_a_tool_goes_on_from_its_result_and_ends(name, tmp_path):
    folder, own_eos = write_family_model(name, tmp_path), 7
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(max_position_embeddings=4096, eos_token_id=own_eos)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(CHATS[name])
    tokenizers_eos = write_tokenizer(folder) - len(TOKENS) + TOKENS.index(EOS)
    messages = [{"role": "user", "content": "What is it like in Oslo?"}]

    def chat(**fields):
        body = {"messages": messages, "temperature": 0, "max_tokens": 200} | fields
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120)
        assert reply.is_success, reply.text
        return reply.json()["choices"][0], reply.json()["usage"]

    with serving(folder, *FLAGS.split()) as server:
        if "tools" in CHATS[name]:
            named = {"type": "function", "function": {"name": "weather"}}
            choice, _ = chat(tools=[WEATHER], tool_choice=named, thinking_token_budget=4)
            [call] = choice["message"]["tool_calls"]
            assert call["function"]["name"] == "weather"
            assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
            messages.append(choice["message"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Rain"})
        for token in (own_eos, tokenizers_eos):
            choice, usage = chat(logit_bias={token: 100})
            assert (choice["finish_reason"], usage["completion_tokens"]) == ("stop", 1)
        assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 64
        assert "Traceback" not in server.log()
