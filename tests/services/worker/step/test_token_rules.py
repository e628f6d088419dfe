"""allowed_token_ids, bad_words, the thinking budget and logprobs by id, in scheduler and worker."""

import random
import re

import numpy as np
import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from sluice.services.worker.step.token_rules import RowRules
from sluice.shared.protocol.messages import (
    MAX_TOKENS_BEFORE_THINKING,
    ChoiceParams,
    Fault,
    ThinkingBudget,
    TokenRules,
)
from tests.services.worker.byte_tokenizer import EOS_IDS, TOKEN_BYTES, text_of
from tests.services.worker.driver import Driver, generate, start_worker, tokens_of
from tests.services.worker.step.test_grammars import BYSTANDER
from tests.services.worker.step.test_speculation import CONFIG, assert_same, run
from tests.tiny_models import PROMPTS, write_repetitive_model

START, END = (40, 41), (50, 51, 52)


def ids(text):
    return tuple(TOKEN_BYTES.index(bytes([byte])) for byte in text.encode())


def allowed_by(rules, output, vocab=70):
    mask = RowRules(rules, vocab, output).mask(b"")
    return set(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist())


def test_a_token_is_allowed_unless_it_completes_a_bad_word():
    rng = random.Random(0)
    for _ in range(300):
        words = tuple(tuple(rng.choices(range(6, 10), k=rng.randint(1, 4))) for _ in range(5))
        allowed = tuple(rng.sample(range(70), rng.choice([0, 30])))
        output = rng.choices(range(6, 10), k=rng.randint(0, 6))
        expected = {
            token
            for token in allowed or range(70)
            if all((*output, token)[-len(word) :] != word for word in words)
        }
        assert allowed_by(TokenRules(allowed, words), output) == expected


@pytest.mark.parametrize(
    ("output", "forced"),
    [
        ([*START, 7, 7], None),
        ([*START, 7, 7, 7], 50),
        ([9, *START, 7, 7, 7, 50], 51),
        ([*START, 7, 50, 51], 52),  # it had begun to end by itself
        ([*START, 7, *START], 50),  # a second start gives no new budget
        ([*START, 7, 7, 7, *END], None),
        ([*START, *END, *START, 7, 7, 7], None),  # the answer only quotes a marker
        ([7] * MAX_TOKENS_BEFORE_THINKING + [*START, 7, 7, 7], 50),
        ([7] * MAX_TOKENS_BEFORE_THINKING + [7, *START, 7, 7, 7], None),
    ],
)
def test_the_end_is_forced_once_the_reasoning_has_spent_its_budget(output, forced):
    rules = TokenRules((7, 8), ((50,),), ThinkingBudget(3, START, END))
    assert allowed_by(rules, output) == ({forced} if forced else {7, 8})


def test_rules_reach_their_own_rows_and_no_other(each_worker):
    first, second = BYSTANDER[:2]
    params = [
        ChoiceParams(3, rules=TokenRules(banned=((first, second),))),
        ChoiceParams(3),
        ChoiceParams(3, rules=TokenRules(thinking=ThinkingBudget(1, (), (50, 51)))),
        ChoiceParams(3, 1.0, top_k=9, rules=TokenRules((9,))),
    ]
    banned, plain, budget, allowed = map(
        tokens_of, generate(each_worker(), [PROMPTS[0]] * 4, params)
    )
    assert banned[0] == first and banned[1] != second
    assert (plain, budget, allowed) == (BYSTANDER[:3], [first, 50, 51], [9, 9, 9])


def test_logprobs_by_id_follow_the_drawn_token_and_equal_the_top_ones(fast_worker):
    params = ChoiceParams(4, temperature=1.0, seed=5, top_logprobs=20)
    [plain] = generate(fast_worker(), [PROMPTS[0]], params)
    best = plain[0].top_logprobs[0]
    asked = (best[7][0], plain[0].tokens[0], best[2][0])
    by_id = replace(params, top_logprobs=0, logprob_ids=asked)
    other, deltas = generate(fast_worker(), [[7], PROMPTS[0]], [ChoiceParams(4), by_id])
    assert tokens_of(deltas) == tokens_of(plain) and other[0].top_logprobs is None
    expected = [(asked[1], plain[0].logprobs[0]), best[7], best[2]]
    np.testing.assert_allclose(deltas[0].top_logprobs[0], expected, atol=1e-4)
    for delta in deltas[1:]:
        listed = [token for token, _ in delta.top_logprobs[0]]
        assert listed == list(dict.fromkeys([*delta.tokens, *asked]))


def test_rules_and_a_grammar_both_hold(fast_worker):
    grammar = LLMatcher.grammar_from_regex("[wxyz]{30}")
    rules = TokenRules((*ids("xyz0"), *EOS_IDS), (ids("xx"), ids("yzy")))
    params = [
        ChoiceParams(40, 5.0, seed=seed, stop_ids=EOS_IDS, grammar=grammar, rules=rules)
        for seed in range(6)
    ]
    for deltas in generate(fast_worker(), [[7]] * 6, params):
        assert re.fullmatch("(?!.*xx|.*yzy)[xyz]{30}", text_of(tokens_of(deltas)))


def test_a_forced_end_waits_until_the_grammar_has_a_whole_character(fast_worker):
    grammar = LLMatcher.grammar_from_regex("[α-ω]*#[0-9]")
    rules = TokenRules(thinking=ThinkingBudget(3, (), ids("#")))
    bias = ((*ids("#"), -100.0),)
    params = ChoiceParams(20, stop_ids=EOS_IDS, logit_bias=bias, grammar=grammar, rules=rules)
    [deltas] = generate(fast_worker(), [[7]], params)
    assert re.fullmatch("[α-ω]{2}#[0-9]", text_of(tokens_of(deltas)))


@pytest.mark.parametrize(("regex", "code"), [(None, "no_token_allowed"), ("xy", "invalid_grammar")])
def test_a_dead_end_fails_its_own_request_alone(fast_worker, regex, code):
    grammar = regex and LLMatcher.grammar_from_regex(regex)
    stuck = ChoiceParams(5, grammar=grammar, rules=TokenRules(ids("x"), (ids("xx"),)))
    failed, plain = generate(fast_worker(), [[7], PROMPTS[0]], [stuck, ChoiceParams(12)])
    assert (tokens_of(failed), failed[-1].code) == (list(ids("x")), code)
    assert "forbid every token" in failed[-1].error and tokens_of(plain) == BYSTANDER


@pytest.mark.parametrize("done", [2, 5, 6, 8])
def test_rules_go_on_after_a_reset_and_on_another_replica(fast_worker, done):
    rules = TokenRules((7, 8, 9), ((7, 7), (8, 9, 8)), ThinkingBudget(5, (), END))
    params, driver = ChoiceParams(24, 5.0, seed=done, rules=rules), Driver(fast_worker())
    undisturbed = tokens_of(driver.run_one([7], params))
    assert undisturbed[5:8] == list(END)
    moved, reset = driver.submit([7], params, output=undisturbed[:done]), driver.submit([7], params)
    while len(reset) < done:
        driver.turn()
    driver.replica.handle(Fault("a test"))
    driver.run()
    assert (tokens_of(moved), tokens_of(reset)) == (undisturbed[done:], undisturbed)


def test_drafts_and_preemption_change_nothing(runtime, tmp_path):
    folder, on_card = write_repetitive_model(tmp_path), runtime.device.kind == "cuda"
    budget = TokenRules(thinking=ThinkingBudget(9, (), END))
    requests = [
        (PROMPTS[0], ChoiceParams(60, rules=budget)),
        (PROMPTS[1], ChoiceParams(60, 2.0, seed=1, logprob_ids=(3, 200, 5))),
        (PROMPTS[2], ChoiceParams(60, 3.0, rules=TokenRules((3, 4, 5), ((3, 3), (4, 5, 4))))),
    ]
    expected, _ = run(start_worker(runtime, folder, on_card), requests)
    worker = start_worker(runtime, folder, on_card, speculative_config=CONFIG, num_device_blocks=10)
    outputs, plans = run(worker, requests)
    assert_same(outputs, expected)
    assert sum(len(plan.admit) for plan in plans) > len(requests), "none was preempted"
    by_id = [[delta.top_logprobs for delta in each[1]] for each in (outputs, expected)]
    for drafted, plain in zip(*by_id, strict=True):
        np.testing.assert_allclose(drafted, plain, atol=1e-3)
    [alone], plans = run(worker, requests[:1])
    assert tokens_of(alone)[9:12] == list(END)
    assert len(plans) < len(alone), "the answer ran no drafts"
