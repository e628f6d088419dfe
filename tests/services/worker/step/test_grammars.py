"""Grammars through scheduler and worker: valid replies, the cache, slow compiles and failures."""

import hashlib
import json
import re
import threading
import time
from functools import partial
from itertools import count

import pytest
from llguidance import LLMatcher, LLParserLimits

from sluice.services.scheduler.attachments import grammars as index
from sluice.services.worker.step import grammars
from sluice.shared.grammar import matcher as grammar
from sluice.shared.protocol.attachments import Advance, Load, Unload
from sluice.shared.protocol.messages import ChoiceParams, Fault
from tests.services.worker.byte_tokenizer import EOS_IDS, text_of
from tests.services.worker.driver import Driver, generate, start_worker, tokens_of
from tests.services.worker.models.test_models import GOLDENS
from tests.tiny_models import PROMPTS

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": -5, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "é", None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
BYSTANDER = GOLDENS["qwen3"][0]["output_ids"]
regex = LLMatcher.grammar_from_regex


def under(text, max_tokens=150, **fields):
    fields = {"temperature": 1.0, "stop_ids": EOS_IDS} | fields
    return ChoiceParams(max_tokens, grammar=text, **fields)


def reply_of(deltas):
    assert deltas[-1].finish == "stop", deltas[-1]
    return text_of(tokens_of(deltas))


def sent(driver, kind):
    return [message for message in driver.sent if isinstance(message, kind)]


def test_masks_reach_their_own_rows_and_no_other(each_worker):
    params = [under(regex("[0-9]{2}")), ChoiceParams(3), under(regex("x|yz"), top_k=9)]
    digits, bystander, letters = generate(each_worker(), [[7, 8], PROMPTS[0], PROMPTS[2]], params)
    assert re.fullmatch("[0-9]{2}", reply_of(digits))
    assert reply_of(letters) in ("x", "yz")
    assert tokens_of(bystander) == BYSTANDER[:3]


def test_sampled_replies_all_follow_their_grammars(fast_worker):
    jsonschema = pytest.importorskip("jsonschema")  # a GPU install may do without it
    checks = {
        LLMatcher.grammar_from_json_schema(SCHEMA): lambda text: jsonschema.Draft7Validator(
            SCHEMA
        ).is_valid(json.loads(text)),
        regex("[α-ω]{2,5}@(ab|ten)[12]{3}"): partial(re.fullmatch, "[α-ω]{2,5}@(ab|ten)[12]{3}"),
        'start: "(" start ")" | "x"': lambda text: (
            re.fullmatch(r"x", text.strip("()")) and text.count("(") == text.count(")")
        ),
    }
    params = [under(text, seed=seed, temperature=3.0) for seed in range(12) for text in checks]
    outputs = generate(fast_worker(), [PROMPTS[n % 2] for n in range(len(params))], params)
    for own, deltas in zip(params, outputs, strict=True):
        assert checks[own.grammar](reply_of(deltas))
    assert len(set(map(reply_of, outputs))) > 20
    assert {tokens_of(deltas)[-1] for deltas in outputs} == set(EOS_IDS)


def test_a_finished_grammar_repeats_eos_if_that_is_ignored(fast_worker):
    [deltas] = generate(fast_worker(), [[7]], under(regex("x"), 5, stop_ids=()))
    assert text_of(tokens_of(deltas)) == "x"
    assert (len(deltas), deltas[-1].finish) == (5, "length")


def test_a_grammars_state_survives_a_reset(fast_worker):
    params, driver = under(regex("abc[0-9]{20}xyz")), Driver(fast_worker())
    undisturbed, deltas = driver.run_one([7], params), driver.submit([7], params)
    while len(deltas) < 5:
        driver.turn()
    driver.replica.handle(Fault("a test"))
    driver.run()
    assert tokens_of(deltas) == tokens_of(undisturbed)


def test_a_slow_compile_stalls_no_other_request(fast_worker, monkeypatch):
    slow, release = regex("slow"), threading.Event()

    def compile_when_released(tokenizer, text):
        assert text != slow or release.wait(60)
        return grammar.compile_grammar(tokenizer, text)

    monkeypatch.setattr(grammars, "compile_grammar", compile_when_released)
    driver = Driver(fast_worker())
    held = driver.submit([7], under(slow), priority=-1)
    plain = driver.submit(PROMPTS[0], ChoiceParams(12))
    quick = driver.submit([7], under(regex("quick")))
    while not all(deltas and deltas[-1].finish for deltas in (plain, quick)):
        driver.turn()
    assert (held, tokens_of(plain), reply_of(quick)) == ([], BYSTANDER, "quick")
    release.set()
    driver.run()
    assert reply_of(held) == "slow"


def test_grammars_are_cached_and_the_least_recently_used_is_forgotten(fast_worker, monkeypatch):
    monkeypatch.setattr(index, "MAX_UNUSED", 2)
    driver = Driver(fast_worker())
    for word in "abacab":
        assert reply_of(driver.run_one([7], under(regex(word)))) == word
    assert [order.source for order in sent(driver, Load)] == [regex(word) for word in "abcb"]
    assert sent(driver, Unload) == [Unload(1), Unload(2)]


def test_a_burst_under_one_grammar_compiles_a_few_copies(fast_worker):
    driver = Driver(fast_worker())
    outputs = [driver.submit([7], under(regex("a"))) for _ in range(30)]
    driver.run()
    assert set(map(reply_of, outputs)) == {"a"}
    assert len(sent(driver, Load)) == index.MAX_COPIES


def test_a_grammar_that_does_not_compile_fails_its_request_alone(fast_worker):
    params = [under("start: missing"), ChoiceParams(3)]
    [failed], bystander = generate(fast_worker(), [PROMPTS[0]] * 2, params)
    assert (failed.finish, failed.tokens) == ("error", [])
    assert "missing" in failed.error
    assert tokens_of(bystander) == BYSTANDER[:3]


def test_a_matcher_that_fails_ends_its_request_and_spares_those_that_share_it(
    fast_worker, monkeypatch
):
    """Each `a` takes a new state of the lexer, and the dashes take none."""
    monkeypatch.setattr(
        grammar, "LIMITS", LLParserLimits(max_lexer_states=60, verbose_errors=False)
    )
    monkeypatch.setattr(index, "MAX_COPIES", 1)
    text, driver = regex("a{1,400}|-+"), Driver(fast_worker())
    a, dash = (((3 + ord(letter), 100.0),) for letter in "a-")
    greedy = driver.submit([7], under(text, 300, logit_bias=a))
    modest = driver.submit([7], under(text, 100, logit_bias=dash))
    driver.run()
    assert (greedy[-1].finish, greedy[-1].tokens) == ("error", [])
    assert "too many states" in greedy[-1].error
    assert set(text_of(tokens_of(greedy))) == {"a"}
    assert text_of(tokens_of(modest)) == "-" * 100
    assert driver.run_one([7], under(text, 5, logit_bias=a))[-1].finish == "length"
    assert driver.replica.status().stats.used_blocks == 0


def test_a_tokenizer_that_grammars_cannot_use_still_serves(runtime, tiny_model):
    worker = start_worker(runtime, tiny_model("qwen3"), runtime.device.kind == "cuda")
    [failed], plain = generate(worker, [PROMPTS[0]] * 2, [under(regex("a")), ChoiceParams(3)])
    assert "tokenizer cannot be used with grammars" in failed.error
    assert tokens_of(plain) == BYSTANDER[:3]


class Gated:
    """A matcher whose masks take as long as the test likes."""

    def __init__(self, matcher, before_mask):
        self._matcher, self._before_mask = matcher, before_mask

    def deep_copy(self):
        return Gated(self._matcher.deep_copy(), self._before_mask)

    def compute_bitmask(self):
        self._before_mask()
        return self._matcher.compute_bitmask()

    def __getattr__(self, name):
        return getattr(self._matcher, name)


def gate_first_copy(monkeypatch, text, before_mask):
    """The shared copy of `text` is gated, and the private ones after it are not."""
    seen = []

    def compile_gated(tokenizer, own):
        matcher, is_first = grammar.compile_grammar(tokenizer, own), own not in seen
        seen.append(own)
        return Gated(matcher, before_mask) if own == text and is_first else matcher

    monkeypatch.setattr(grammars, "compile_grammar", compile_gated)
    monkeypatch.setattr(index, "MAX_COPIES", 1)


def spin(seconds, until=None):
    began = time.thread_time()
    while time.thread_time() - began < seconds and not (until and until.is_set()):
        hashlib.sha256(bytes(2**16))  # which drops the GIL, as a mask does


@pytest.mark.parametrize("mask_seconds", [60, 0.02], ids=["one endless mask", "many slow masks"])
def test_rows_with_slow_masks_leave_the_step_and_reply_the_same(
    fast_worker, monkeypatch, mask_seconds
):
    text, release, masks = regex("[a-z]{12}[0-9]"), threading.Event(), count()
    params = [under(text, seed=seed) for seed in range(2)]
    undisturbed = list(map(reply_of, generate(fast_worker(), [[7]] * 2, params)))
    gate_first_copy(monkeypatch, text, lambda: next(masks) > 2 and spin(mask_seconds, release))
    driver = Driver(fast_worker())
    try:
        slow = [driver.submit([7], own) for own in params]
        plain = driver.submit([7], ChoiceParams(40))
        driver.run()
    finally:
        release.set()
    assert list(map(reply_of, slow)) == undisturbed and len(tokens_of(plain)) == 40
    assert len({order.id for order in sent(driver, Advance)}) == 2
    assert next(masks) < 12  # of 28
    assert driver.replica.status().stats.used_blocks == 0


def test_a_row_sits_out_while_its_mask_is_made_and_the_others_go_on(fast_worker, monkeypatch):
    text, release = regex("[a-z]{12}"), threading.Event()
    gate_first_copy(monkeypatch, text, lambda: spin(60, release))
    next_mask = grammars.GrammarCompiler._next_mask
    monkeypatch.setattr(
        grammars.GrammarCompiler,
        "_next_mask",
        lambda *given: release.wait(60) and next_mask(*given),
    )
    driver = Driver(fast_worker())
    try:
        slow = driver.submit([7], under(text))
        while not sent(driver, Advance):
            driver.turn()
        plain = driver.submit(PROMPTS[0], ChoiceParams(12))
        quick = driver.submit([7], under(regex("quick")), tenant="other")
        while not all(deltas and deltas[-1].finish for deltas in (plain, quick)):
            driver.turn()
        assert (slow, tokens_of(plain), reply_of(quick)) == ([], BYSTANDER, "quick")
    finally:
        release.set()
    driver.run()
    assert re.fullmatch("[a-z]{12}", reply_of(slow))


def test_a_tenants_slow_compiles_leave_a_thread_for_another(fast_worker, monkeypatch):
    release = threading.Event()

    def compile_when_released(tokenizer, text):
        assert "slow" not in text or release.wait(60)
        return grammar.compile_grammar(tokenizer, text)

    monkeypatch.setattr(grammars, "compile_grammar", compile_when_released)
    stock = fast_worker().lifecycle.attachments
    try:
        slow = [stock.load(Load("i", n, "grammar", regex(f"slow{n}"), "a")) for n in range(8)]
        assert stock.load(Load("i", 8, "grammar", regex("quick"), "b")).result(20).error is None
        assert not any(answer.done() for answer in slow)
    finally:
        stock.clear()
        release.set()
