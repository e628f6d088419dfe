"""A crowd of requests with every kind of adjusted logits, which drafts must leave as it is."""

import json
from functools import partial
from itertools import chain

from llguidance import LLMatcher
from msgspec.structs import replace

from sluice.shared.protocol.messages import ChoiceParams, Plan, ThinkingBudget, TokenRules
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


def serve(worker):
    """Return all that the requests got, twice over, the plans and the counters."""
    driver, outputs = Driver(worker), []
    for _ in range(2):  # the second time, prompts are cached
        outputs += [driver.submit(PROMPTS[2] + PROMPTS[n % 2], p) for n, p in enumerate(REQUESTS)]
        driver.run()
    assert driver.replica.status().stats.used_blocks == 0
    stats = driver.replica.status().stats
    got = [list(map(bits, deltas)) for deltas in outputs]
    return got, [message for message in driver.sent if isinstance(message, Plan)], stats


def assert_drafts_change_no_bit(start, folder, *configs, **settings):
    folder = write_byte_tokenizer(folder)
    settings["dtype"] = "bfloat16"
    expected, _, _ = serve(start(folder, **settings))
    errors = {delta.error for deltas in expected for delta in deltas}
    assert errors == {None}, errors
    for config in configs:
        worker = start(folder, speculative_config=json.dumps(config), **settings)
        capacity = worker.lifecycle.capacity
        blocks = 22 + capacity.snapshot_blocks  # too few for all
        worker.lifecycle.capacity = replace(capacity, num_blocks=blocks)
        outputs, plans, stats = serve(worker)
        for own, plain in zip(chain(*outputs), chain(*expected), strict=True):
            assert own == plain, f"{config}:\n{own}\n{plain}"
        params, drafting, cached = {}, set(), False
        for plan in plans:
            params |= {admit.row: admit.params for admit in plan.admit}
            drafting |= {params[row] for row, _ in plan.rewind}
            cached |= any(admit.cached for admit in plan.admit)
        assert len(drafting) == len(REQUESTS), "a kind of request ran no drafts"
        assert 20 < stats.drafts_kept < stats.drafts_run - 20, stats
        assert cached and sum(len(plan.admit) for plan in plans) > len(outputs), (
            "none was preempted"
        )
