"""A folder with its own template, EOS ids and defaults, and a word-level tokenizer."""

import json

import openai
import pytest

from tests.mesh.api.support import ON_THE_CPU, complete, post
from tests.server import serving
from tests.support import DATA
from tests.tiny_models import PROMPTS, write_tiny_model

GREEDY = json.loads((DATA / "tiny_models.json").read_text())["llama"][0]["output_ids"]
EOS_IDS = [GREEDY[4], 77]
MESSAGES = [{"role": "user", "content": " ".join(f"w{token}" for token in PROMPTS[0][1:])}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tiny_model("llama", tmp_path_factory.mktemp("my model"))
    defaults = {"eos_token_id": EOS_IDS, "top_k": 1, "stop_strings": [" w78 w78"]}
    config = json.dumps(defaults, indent=1).replace("\n", "\r\n")
    (folder / "generation_config.json").write_text(config, encoding="utf-8-sig")
    template = f"w{PROMPTS[0][0]} " + "{{ messages[0].content }}\r\n"
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8-sig")
    with serving(folder, *ON_THE_CPU) as server:
        yield server


def tokens_of(server, **fields):
    return complete(server, prompt=PROMPTS[0], max_tokens=12, **fields)["choices"][0]["token_ids"]


def test_the_template_and_the_defaults_are_used_and_the_first_space_is_kept(server):
    chat, text = server.client.chat.completions, "".join(f" w{token}" for token in GREEDY[:4])
    assert chat.create(model="", messages=MESSAGES).choices[0].message.content == text
    chunks = chat.create(model="", messages=MESSAGES, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert "generation_config.json: top_k=1" in server.log()


def test_each_eos_id_stops_unless_ignored(server):
    assert tokens_of(server) == GREEDY[:5]
    assert tokens_of(server, logit_bias={77: 100}) == [77]
    assert tokens_of(server, ignore_eos=True) == GREEDY


def test_the_models_stop_strings_end_a_reply(server):
    assert tokens_of(server, logit_bias={78: 100}) == [78, 78]


def test_a_request_overrides_the_defaults_and_a_trainer_never_gets_them(server):
    unfiltered = tokens_of(server, top_k=0, seed=1)
    assert unfiltered != GREEDY[:5]
    sampling = {"sampling_seed": 1, "max_new_tokens": 12}
    sglang = post(server, "/generate", input_ids=PROMPTS[0], sampling_params=sampling)
    sampling = {"seed": 1, "max_tokens": 12}
    vllm = post(server, "/inference/v1/generate", token_ids=PROMPTS[0], sampling_params=sampling)
    assert sglang["output_ids"] == vllm["choices"][0]["token_ids"] == unfiltered


def test_a_constrained_request_is_refused_since_grammars_cannot_use_the_tokenizer(server):
    with pytest.raises(openai.BadRequestError, match="tokenizer cannot be used with grammars"):
        server.client.chat.completions.create(
            model="", messages=MESSAGES, response_format={"type": "json_object"}
        )
