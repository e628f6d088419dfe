"""Sampling through scheduler and worker: preemption, the prefix cache, priority and the graphs."""

from functools import partial
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher

from sluice.shared.protocol.messages import ChoiceParams
from tests.services.worker.byte_tokenizer import EOS_IDS
from tests.services.worker.driver import (
    Driver,
    generate,
    logprobs_of,
    start_worker,
    tokens_of,
)
from tests.services.worker.models.test_models import GOLDENS
from tests.tiny_models import PROMPTS

GREEDY = GOLDENS["qwen3"][1]["output_ids"]
# The bias keeps the output among these tokens, some of them the prompt's, so penalties matter.
NARROW = tuple((token, 14.0) for token in [*PROMPTS[1][:6], 50, 51, 52])


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": NARROW, "frequency_penalty": 0.7},
        {"logit_bias": NARROW, "presence_penalty": 2.0, "repetition_penalty": 1.2},
        {"logit_bias": ((1, 100.0),), "stop_ids": (1,), "min_tokens": 45},
        {"grammar": LLMatcher.grammar_from_regex("([a-e][0-9]-){40}"), "stop_ids": EOS_IDS},
    ],
    ids=["frequency", "presence and repetition", "min_tokens", "grammar"],
)
def test_a_seeded_request_that_is_preempted_gives_the_same_tokens(fast_worker, fields):
    params = ChoiceParams(50, 1.0, seed=7, logprobs_mode="processed_logprobs", **fields)
    [alone] = generate(fast_worker(), [PROMPTS[1]], params)
    driver = Driver(fast_worker(num_device_blocks=7))
    driver.submit(PROMPTS[0], ChoiceParams(75))
    crowded = driver.submit(PROMPTS[1], params)
    driver.run()
    admits = [admit for message in driver.sent for admit in getattr(message, "admit", [])]
    assert any(len(admit.tokens) > admit.prompt_length == 16 for admit in admits)
    assert tokens_of(crowded) == tokens_of(alone)
    assert logprobs_of(crowded) == pytest.approx(logprobs_of(alone), abs=1e-3)
    assert [delta.position for delta in crowded] == list(range(len(alone)))
    assert crowded[-1].cached_tokens == 0


def test_the_repetition_penalty_covers_a_prompt_that_came_from_the_cache(fast_worker):
    driver, prompt = Driver(fast_worker()), PROMPTS[2]
    params = ChoiceParams(1, logit_bias=((prompt[0], 60.0),), repetition_penalty=100.0)
    driver.run_one(prompt, ChoiceParams(1))
    driver.run_one([7] * 83, ChoiceParams(1))  # leaves other tokens in that row
    [cached] = driver.run_one(prompt, params)
    assert cached.cached_tokens == 80
    assert cached.tokens != [prompt[0]]


def test_min_tokens_holds_back_stop_ids_for_exactly_that_long(each_worker):
    params = ChoiceParams(6, stop_ids=(1, 2), logit_bias=((2, 100.0),), min_tokens=2)
    bare = ChoiceParams(3, stop_ids=(GREEDY[0],), min_tokens=1)
    biased, unbiased = generate(each_worker(), [PROMPTS[1]] * 2, [params, bare])
    assert tokens_of(biased) == [*GREEDY[:2], 2]
    assert biased[-1].finish == "stop"
    assert unbiased[0].tokens != GREEDY[:1]


def test_lower_priority_values_are_admitted_first(fast_worker):
    driver = Driver(fast_worker(max_num_seqs=1))
    for token, priority in enumerate([5, 0, -3, 5, 0]):
        driver.submit([token], ChoiceParams(2), priority=priority)
    driver.run()
    order = [admit.tokens[0] for message in driver.sent[1:] for admit in message.admit]
    assert order == [2, 1, 4, 0, 3]


def test_the_highest_priority_value_is_preempted_even_if_it_came_first(fast_worker):
    driver = Driver(fast_worker(num_device_blocks=7))
    patient = driver.submit(PROMPTS[0], ChoiceParams(75), priority=1)
    driver.turn()
    urgent = driver.submit(PROMPTS[1], ChoiceParams(75))
    driver.run()
    admitted = [admit.prompt_length for message in driver.sent[1:] for admit in message.admit]
    assert admitted == [5, 16, 5]
    assert len(patient) == len(urgent) == 75


def test_every_kind_of_step_has_its_graph_and_a_plain_one_adjusts_nothing(
    triton_runtime, byte_level_model, monkeypatch
):
    """The interpreter cannot capture, so here a graph calls what it was given."""

    def capture(launch):
        launch()
        return SimpleNamespace(replay=launch)

    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16}
    worker = start_worker(triton_runtime, byte_level_model, True, **sizes)
    graphs, launched = worker.lifecycle.runner.graphs, []
    graphs.ops.stage(graphs.ops.rows.advance([], []))
    graphs.capture(SimpleNamespace(capture=capture))

    def record(launch, kernel, *args, **options):
        launched.append(kernel.fn.__name__)
        launch(kernel, *args, **options)

    monkeypatch.setattr(graphs.ops.sampler, "launch", partial(record, graphs.ops.sampler.launch))
    filters = ["find_cuts", "_weigh_kept"]
    for fields, kernels in [
        ({"logprobs_mode": "temperature_logprobs"}, ["_summarize", "_draw"]),
        ({"temperature": 1.0, "min_p": 1.0}, ["_summarize", *filters, "_draw"]),
        ({"presence_penalty": 1.0}, ["adjust", "_summarize", "_draw"]),
        ({"prompt_logprobs": 0}, ["_summarize", "_draw", "score"]),
    ]:
        launched.clear()
        assert tokens_of(*generate(worker, [PROMPTS[1]], ChoiceParams(1, **fields))) == GREEDY[:1]
        assert launched == kernels
