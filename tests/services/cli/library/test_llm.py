"""`from sluice import LLM`, on SmolLM2 against transformers."""

import asyncio
import json
import os
import signal
import threading

import numpy as np
import pytest

from sluice import LLM, LoRARequest, SamplingParams, StructuredOutputsParams, TokensPrompt
from sluice.services.cli.library.llm import as_flags
from sluice.shared.errors import SluiceError
from tests.adapter_folders import save_adapter
from tests.mesh.api.support import close_to
from tests.support import DATA, SMOLLM2

GOLDEN = json.loads((DATA / "smollm2.json").read_text())[SMOLLM2][0]
CONTEXT = 96  # which is what the KV pool holds, and less than max_model_len
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm():
    sizes = {"max_model_len": 2 * CONTEXT, "block_size": 16, "num_device_blocks": CONTEXT // 16}
    with LLM(SMOLLM2, device="cpu", enforce_eager=True, enable_lora=True, **sizes) as llm:
        yield llm


def greedy(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 6} | fields)


def test_a_result_has_the_tokens_and_logprobs_of_transformers(llm, capsys):
    [result] = llm.generate([GOLDEN["prompt"]], greedy(logprobs=2, prompt_logprobs=0))
    [output] = result.outputs
    assert (result.prompt, result.prompt_token_ids) == (GOLDEN["prompt"], GOLDEN["prompt_ids"])
    assert (output.token_ids, output.finish_reason) == (GOLDEN["output_ids"][:6], "length")
    assert output.text == " Paris. Paris is the largest"
    drawn = [top[token] for top, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert [one.logprob for one in drawn] == close_to(GOLDEN["output_logprobs"][:6])
    assert "".join(one.decoded_token for one in drawn) == output.text
    assert {tuple(one.rank for one in top.values()) for top in output.logprobs} == {(1, 2)}
    assert output.cumulative_logprob == pytest.approx(sum(GOLDEN["output_logprobs"][:6]), abs=5e-3)
    given = zip(result.prompt_logprobs, result.prompt_token_ids, strict=True)
    scores = [top and top[token].logprob for top, token in given]
    assert scores == close_to(GOLDEN["prompt_logprobs"])
    assert "1/1" in capsys.readouterr().err


def test_every_form_of_a_prompt_gives_the_same(llm, capsys):
    text, ids = GOLDEN["prompt"], GOLDEN["prompt_ids"]
    forms = [text, {"prompt": text}, ids, np.array(ids), TokensPrompt(prompt_token_ids=ids)]
    results = llm.generate(forms, greedy(max_tokens=2), use_tqdm=False)
    results += [llm.generate(form, greedy(max_tokens=2), use_tqdm=False)[0] for form in forms]
    assert [result.outputs[0].token_ids for result in results] == [GOLDEN["output_ids"][:2]] * 10
    assert "Processed" not in capsys.readouterr().err
    assert llm.generate([]) == []


def test_results_keep_the_order_of_their_prompts_and_their_own_parameters(llm):
    long, stopped, group, chosen = llm.generate(
        [GOLDEN["prompt"]] * 4,
        [
            greedy(max_tokens=8),
            greedy(stop="."),
            SamplingParams(n=3, seed=1, max_tokens=3),
            greedy(structured_outputs=StructuredOutputsParams(choice=["Rome", "Oslo"])),
        ],
    )
    assert long.outputs[0].token_ids == GOLDEN["output_ids"][:8]
    assert (stopped.outputs[0].text, stopped.outputs[0].stop_reason) == (" Paris", ".")
    assert [output.index for output in group.outputs] == [0, 1, 2]
    [again] = llm.generate(GOLDEN["prompt"], SamplingParams(n=3, seed=1, max_tokens=3))
    assert again.outputs == group.outputs
    assert chosen.outputs[0].text in ("Rome", "Oslo")


def test_chat_renders_the_template_and_works_inside_an_event_loop(llm):
    async def in_a_notebook():
        return llm.chat([QUESTION, QUESTION], greedy(max_tokens=12))

    first, second = asyncio.run(in_a_notebook())
    assert first.prompt.endswith("France?<|im_end|>\n<|im_start|>assistant\n")
    assert "Paris" in first.outputs[0].text
    assert first.outputs == second.outputs
    assert llm.chat(QUESTION, greedy(max_tokens=1))[0].num_cached_tokens == 32
    assert llm.reset_prefix_cache()
    assert llm.chat(QUESTION, greedy(max_tokens=1))[0].num_cached_tokens == 0


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_an_output_ends_with_the_context(llm, max_tokens):
    [result] = llm.generate([5] * (CONTEXT - 3), greedy(max_tokens=max_tokens, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        (["a", [5] * CONTEXT], None, f"Prompt 1: .*{CONTEXT}"),
        ("a", greedy(top_p=2), "top_p"),
        ("a", greedy(min_tokens=7), "min_tokens"),
        (["a", "b"], [greedy()], "1 entries, for 2 prompts"),
        ({"prompt": "a", "multi_modal_data": {}}, None, "multi_modal_data"),
    ],
)
def test_bad_input_is_named(llm, prompts, params, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(prompts, params)


def test_ctrl_c_ends_a_call_and_leaves_the_model_loaded(llm):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):  # it would take far longer than the test may
            llm.generate(["a"] * 20000, SamplingParams(max_tokens=None, ignore_eos=True))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert llm.generate(GOLDEN["prompt"], greedy())[0].outputs[0].text.startswith(" Paris")


def test_a_start_that_fails_raises_its_cause(tmp_path):
    with pytest.raises(SluiceError, match=r"status 1: The model folder .* does not exist"):
        LLM(tmp_path / "absent")


def test_keywords_are_spelled_as_flags():
    settings = {"a_b": -1, "c": True, "d": False, "e": None, "f": {"g": 1}, "h": ["i", "j"]}
    assert [*as_flags(settings)] == ["--a-b=-1", "--c", "--no-d", '--f={"g": 1}', "--h", "i", "j"]


def test_a_lora_request_is_loaded_once_and_again_under_a_new_number(llm, tmp_path):
    def write(scale):
        module = "model.layers.3.mlp.down_proj.lora_"
        dice, shapes = np.random.default_rng(0), {"A": (8, 1536), "B": (576, 8)}
        tensors = {
            f"{module}{k}.weight": scale * dice.standard_normal(v, "f4") for k, v in shapes.items()
        }
        return str(save_adapter(tmp_path, {}, tensors))

    def outputs(*adapters):
        prompts = [GOLDEN["prompt"]] * len(adapters)
        results = llm.generate(prompts, greedy(), lora_request=adapters, use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]

    base, adapted = outputs(None, LoRARequest("a", 1, write(0.3)))
    assert base == GOLDEN["output_ids"][:6] != adapted
    assert outputs(LoRARequest("a", 1, write(0.0))) == [adapted]
    assert outputs(LoRARequest("a", 2, str(tmp_path))) == [base]
    with pytest.raises(ValueError, match="absent does not exist"):
        outputs(LoRARequest("b", 3, str(tmp_path / "absent")))
