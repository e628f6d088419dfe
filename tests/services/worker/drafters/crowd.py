"""A crowd of requests with every kind of adjusted logits, which drafts must leave as it is."""

import json
from functools import partial
from itertools import chain
from unittest import mock

from llguidance import LLMatcher
from msgspec.structs import replace

from sluice.services.scheduler.batching import drafts
from sluice.shared.protocol.messages import ChoiceParams, Fault, Plan, ThinkingBudget, TokenRules
from sluice.shared.speculation import StepCosts
from tests.rig.repetitive import write_repetitive_family
from tests.services.worker.byte_tokenizer import write_byte_tokenizer
from tests.services.worker.driver import Driver
from tests.tiny_models import PROMPTS, write_repetitive_model

MODELS = {
    "dense": write_repetitive_model,
    "hybrid": partial(write_repetitive_family, "qwen3_5_moe"),
}
SEEDED = ChoiceParams(40, temperature=1.5, seed=5, top_logprobs=2)
WORDS = LLMatcher.grammar_from_regex(r"([\x00-\x05]{4}[\x01\x02])*")  # the tokens 3 to 8
FREE = StepCosts(draft_pass=1e-9)  # so that every row runs drafts, however poor
REQUESTS = [
    replace(SEEDED, temperature=0.0),
    replace(SEEDED, top_p=0.9, choice=1, logprob_ids=(3, 200)),
    replace(SEEDED, frequency_penalty=0.2, repetition_penalty=1.1, logit_bias=((4, 1.0),)),
    replace(SEEDED, min_tokens=30, stop_ids=(4, 5), top_logprobs=24, sampling_mask=True, top_k=4),
    replace(SEEDED, grammar=WORDS, logprobs_mode="processed_logprobs"),
    replace(SEEDED, rules=TokenRules((3, 4, 5, 6), ((3, 3), (4, 5, 4)))),
    replace(SEEDED, rules=TokenRules(thinking=ThinkingBudget(9, (), (7, 8)))),
]


def bits(delta):
    masks = [extras for extras in delta.extras or () if extras.mask]
    return replace(delta, cached_tokens=0, weight_version="", extras=masks)


def serve(worker, heat):
    """Return all that the requests got, twice over, the plans and the counters."""
    driver, outputs = Driver(worker), []
    requests = [replace(own, temperature=heat * own.temperature) for own in REQUESTS]
    for _ in range(2):  # the second time, prompts are cached
        outputs += [driver.submit(PROMPTS[2] + PROMPTS[n % 2], p) for n, p in enumerate(requests)]
        while len(outputs[0]) < 10:
            assert driver.turn(), outputs[0][-1:]
        if len(outputs) == len(requests):
            driver.replica.handle(Fault("a test"))
        driver.run()
    assert driver.replica.status().stats.used_blocks == 0
    stats = driver.replica.status().stats
    got = [list(map(bits, deltas)) for deltas in outputs]
    return got, [message for message in driver.sent if isinstance(message, Plan)], stats


def kinds_that_drafted(plans):
    params, left, kinds = {}, {}, set()  # by row: its request's, and the tokens left of its prompt
    for plan in plans:
        for admit in plan.admit:
            params[admit.row], left[admit.row] = admit.params, len(admit.tokens) - admit.cached
        for row, count in zip(plan.rows, plan.counts, strict=True):
            kinds |= {params[row]} if count > 1 and left[row] <= 0 else set()
            left[row] -= count
    return kinds


def assert_drafts_change_no_bit(start, folder, *configs, heat=1, **settings):
    """`heat` multiplies the temperatures: where noise decides, a random head is often right."""
    folder = write_byte_tokenizer(folder)
    settings["dtype"] = "bfloat16"
    expected, _, _ = serve(start(folder, **settings), heat)
    errors = {delta.error for deltas in expected for delta in deltas}
    assert errors == {None}, errors
    for config in configs:
        worker = start(folder, speculative_config=json.dumps(config), **settings)
        capacity = worker.lifecycle.capacity
        blocks = 22 + capacity.snapshot_blocks  # too few for all
        worker.lifecycle.capacity = replace(capacity, num_blocks=blocks, step_costs=FREE)
        with mock.patch.object(drafts, "LEAST_CHANCE", 0):
            outputs, plans, stats = serve(worker, heat)
        for own, plain in zip(chain(*outputs), chain(*expected), strict=True):
            assert own == plain, f"{config}:\n{own}\n{plain}"
        admits = [admit for plan in plans for admit in plan.admit]
        assert len(kinds_that_drafted(plans)) == len(REQUESTS)
        assert 20 < stats.drafts_kept < stats.drafts_run - 20, (stats.drafts_kept, stats.drafts_run)
        assert any(admit.cached for admit in admits)
        assert any(len(admit.tokens) > admit.prompt_length for admit in admits), "none was resumed"
