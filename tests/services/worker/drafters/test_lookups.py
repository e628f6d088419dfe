"""The drafters that need no weights, on a real worker under the real scheduler."""

import json

import pytest

from sluice.shared.protocol.messages import ChoiceParams, Fault
from tests.services.worker.drafters.crowd import MODELS, assert_drafts_change_no_bit
from tests.services.worker.driver import Driver, tokens_of
from tests.tiny_models import PROMPTS

SUFFIX = {"method": "suffix", "suffix_decoding_max_cached_tokens": 4096}
RANDOM = ChoiceParams(60, temperature=100.0, seed=3)


@pytest.mark.parametrize("model", MODELS)
def test_ngram_and_suffix_change_no_bit_under_load(start, tmp_path, model):
    configs = {"method": "ngram", "prompt_lookup_min": 1}, SUFFIX
    assert_drafts_change_no_bit(start, MODELS[model](tmp_path), *configs)


def kept(driver, prompt=PROMPTS[0], params=RANDOM, **fields):
    """Serve a request, and count its drafts that were right."""
    stats = driver.replica.status().stats
    before, _ = stats.drafts_kept, driver.submit(prompt, params, **fields)
    driver.run()
    return stats.drafts_kept - before


@pytest.fixture
def driver(fast_worker):
    return Driver(fast_worker(speculative_config=json.dumps(SUFFIX)))


def test_a_reply_is_drafted_from_an_earlier_one_of_its_own_key_and_salt_alone(driver):
    assert kept(driver, tenant="a") < 3
    assert kept(driver, tenant="b") < 3 and kept(driver, tenant="a", cache_salt="s") < 3
    assert kept(driver, tenant="a") > 40 and kept(driver, tenant="a", cache_salt="s") > 40


def test_a_reply_is_drafted_from_one_that_is_still_running(driver):
    ahead = driver.submit(PROMPTS[0], ChoiceParams(200, temperature=100.0, seed=3))
    while len(ahead) < 70:
        assert driver.turn()
    assert kept(driver) > 40


def test_a_reply_is_drafted_from_its_prompt_even_where_that_is_cached(driver):
    answer = tokens_of(driver.run_one(PROMPTS[0], RANDOM))
    prompt = [*answer, *PROMPTS[0]]
    answer = tokens_of(driver.run_one(prompt, RANDOM))
    driver.submit([*prompt[:32], *answer], ChoiceParams(1), tenant="taught")
    driver.run()
    assert kept(driver, prompt, tenant="taught") > 40


def test_the_history_is_bounded_and_ends_with_the_incarnation(driver):
    kept(driver)
    for first in range(9):  # 4,500 tokens
        driver.run_one([3 + first] * 500, ChoiceParams(1))
    assert kept(driver) < 3 < 40 < kept(driver)
    driver.replica.handle(Fault("a test"))
    driver.run()
    assert kept(driver) < 3


def test_no_request_draws_on_another_if_none_may_be_cached(fast_worker):
    config = SUFFIX | {"suffix_decoding_max_cached_requests": 0}
    driver = Driver(fast_worker(speculative_config=json.dumps(config)))
    assert kept(driver) < 3 and kept(driver) < 3
