"""Drafts change how many steps an output takes, and nothing else."""

import json
from functools import partial

import numpy as np
import pytest

from sluice.kernels.reference.ngram import draft
from sluice.services.gateway.text.tokenizer import Tokenizer
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.messages import ChoiceParams, Plan
from sluice.shared.settings import Settings
from sluice.shared.speculation import Speculation, read_speculation
from tests.services.worker.driver import Driver, logprobs_of, start_worker, tokens_of
from tests.tiny_models import PROMPTS, write_repetitive_model

CONFIG = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})


@pytest.fixture(scope="module")
def repetitive(tmp_path_factory):
    return write_repetitive_model(tmp_path_factory.mktemp("six"))


def run(worker, requests):
    driver = Driver(worker)
    outputs = [driver.submit(*request) for request in requests]
    driver.run()
    assert driver.replica.status().stats.used_blocks == 0
    return outputs, [message for message in driver.sent if isinstance(message, Plan)]


def top_ids(delta):
    return [token for top in delta.top_logprobs or [] for token, _ in top]


def assert_same(outputs, expected):
    for deltas, plain in zip(outputs, expected, strict=True):
        assert tokens_of(deltas) == tokens_of(plain)
        assert logprobs_of(deltas) == pytest.approx(logprobs_of(plain), abs=1e-3)
        assert [delta.finish for delta in deltas] == [delta.finish for delta in plain]
        assert [top_ids(delta) for delta in deltas] == [top_ids(delta) for delta in plain]


@pytest.mark.parametrize("op_set", ["paddle", "triton"])
def test_greedy_and_seeded_outputs_are_unchanged(request, runtime, repetitive, op_set):
    request.getfixturevalue("cpu_runtime" if op_set == "paddle" else "triton_runtime")
    slow = op_set == "triton" and runtime.device.kind == "cpu"
    length = 14 if slow else 60
    requests = [
        (PROMPTS[0], ChoiceParams(length, top_logprobs=2)),
        (PROMPTS[1], ChoiceParams(length, temperature=2.0, top_p=0.9, seed=1)),
    ]
    if not slow:
        requests += [
            (PROMPTS[2], ChoiceParams(length, temperature=3.0, seed=2, choice=1)),
            (PROMPTS[2], ChoiceParams(length, 3.0, stop_ids=(3, 4, 5, 6, 7), min_tokens=20)),
            (PROMPTS[1], ChoiceParams(length, frequency_penalty=0.1)),
        ]
    on_card = runtime.device.kind == "cuda"
    expected, _ = run(start_worker(runtime, repetitive, on_card), requests)
    for blocks in [64] if slow else [64, 12]:  # too few for all, so that some are preempted
        settings = {"speculative_config": CONFIG, "num_device_blocks": blocks}
        outputs, plans = run(
            start_worker(runtime, repetitive, op_set == "triton", **settings), requests
        )
        assert_same(outputs, expected)
        assert any(plan.rewind for plan in plans), "no draft missed"
        assert sum(len(plan.rows) for plan in plans) < sum(map(len, outputs)), "no draft hit"


def test_a_row_whose_drafts_miss_runs_none(fast_worker):
    worker = fast_worker(speculative_config=CONFIG)
    _, plans = run(worker, [(PROMPTS[0], ChoiceParams(100, temperature=100.0))])
    assert [plan.counts for plan in plans] == [[len(PROMPTS[0])]] + [[1]] * 99


def test_smollm2_makes_several_tokens_a_step_when_it_repeats_its_prompt(
    cpu_runtime, smollm2_folder
):
    text = (
        "The keeper opened the sluice at dawn, and the water ran down past the old mill into the "
        "meadows, where three grey herons stood waiting for the eels that it always brought."
    )
    chat = f"<|im_start|>user\nRepeat this exactly: {text}<|im_end|>\n<|im_start|>assistant\n"
    encode = partial(Tokenizer(smollm2_folder, 49152).encode, add_special_tokens=False)
    requests = [(encode(chat), ChoiceParams(48, stop_ids=(2,)))]
    expected, _ = run(start_worker(cpu_runtime, smollm2_folder, False), requests)
    config = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
    worker = start_worker(cpu_runtime, smollm2_folder, False, speculative_config=config)
    outputs, plans = run(worker, requests)
    assert_same(outputs, expected)
    assert set(encode(" three grey herons")) <= set(tokens_of(outputs[0]))
    assert len(outputs[0]) / len(plans) >= 1.5


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 1, 2, 8, 9, 1, 2], [8, 9, 1]),
        ([5, 1, 2, 7, 1, 2, 8, 5, 1, 2], [7, 1, 2]),
        ([4, 6, 4, 6], [4, 6, 4]),
        ([1, 2, 3, 2], [0, 0, 0]),
        ([1], [0, 0, 0]),
    ],
    ids=["a match", "the latest", "the longest", "a loop", "too short", "one token"],
)
def test_a_draft_follows_the_best_match(tokens, expected):
    assert draft(np.array(tokens), Speculation(3, 2, 3)).tolist() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ngram", "JSON is malformed"),
        ('{"method": "eagle", "num_speculative_tokens": 2}', "'eagle'.*ngram, suffix"),
        ('{"model": "org/draft", "num_speculative_tokens": 2}', "'draft_model'"),
        ('{"method": "suffix", "suffix_decoding_max_cached_tokens": 9}', ">= 4096"),
        ('{"method": "eagle3"}', "the folder of its head"),
        ('{"method": "deepseek_mtp", "model": "org/draft"}', "mtp takes no"),
        ('{"num_speculative_tokens": 17}', "<= 16"),
        ('{"num_speculative_tokens": 2, "prompt_lookup_min": 4, "prompt_lookup_max": 3}', "above"),
    ],
)
def test_a_bad_config_is_refused_by_its_cause(text, cause):
    with pytest.raises(SluiceError, match=f"--speculative-config.*{cause}"):
        Settings(model="any", speculative_config=text)


def test_one_bound_of_the_lookup_moves_the_others_default():
    assert read_speculation('{"prompt_lookup_min": 7}')[:3] == (4, 7, 7)
    assert read_speculation('{"num_speculative_tokens": 2, "prompt_lookup_max": 1}')[:3] == (
        2,
        1,
        1,
    )


def test_the_method_none_turns_drafts_off():
    assert not read_speculation('{"method": "none", "num_speculative_tokens": 2}').tokens


def test_drafts_and_preemption_leave_sparse_attention_unchanged(runtime, tmp_path):
    folder = write_repetitive_model(tmp_path, "glm_moe_dsa")
    start = partial(start_worker, runtime, folder, runtime.device.kind == "cuda")
    requests = [(prompt, ChoiceParams(40)) for prompt in PROMPTS]
    expected, _ = run(start(), requests)
    outputs, plans = run(start(speculative_config=CONFIG, num_device_blocks=10), requests)
    assert_same(outputs, expected)
    assert any(plan.rewind for plan in plans), "no draft missed"
    assert sum(len(plan.rows) for plan in plans) < sum(map(len, outputs)), "no draft hit"
    assert sum(len(plan.admit) for plan in plans) > len(requests), "none was preempted"
