"""Whole models on the CPU's kernels: the same bits however they are run, and in any precision."""

import numpy as np
import pytest
from safetensors.numpy import save_file

pytest.importorskip("llvmlite")  # a GPU install may do without it

from sluice.kernels.cpu_ops import op_set
from sluice.kernels.cpu_ops.jit import thread_pool
from sluice.kernels.reference import ngram
from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.services.worker.backends import cpu_replay
from sluice.services.worker.weights.load import checkpoint_reader, load_weights
from sluice.shared.model.checkpoint_id import joint_digest
from sluice.shared.protocol.messages import ChoiceParams, Plan
from tests.kernels.cpu_targets import target_named
from tests.services.worker.driver import (
    Driver,
    generate,
    logprobs_of,
    start_worker,
    tokens_of,
)
from tests.services.worker.models.test_models import assert_goldens
from tests.tiny_models import OUTPUT_TOKENS, PROMPTS, SPARSE, tiny_tensors, write_tiny_model

PROMPT = [*PROMPTS[2], *PROMPTS[1] * 4]  # over two chunks of attention
SEEDED = ChoiceParams(24, temperature=0.9, top_p=0.95, seed=5, top_logprobs=3)
DRAFTS = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}'


def output(deltas):
    return tokens_of(deltas), logprobs_of(deltas)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("qwen3", {}), ("qwen3", {"quantization": "fp8", "kv_cache_dtype": "fp8"})]
    + [(name, {}) for name in SPARSE],
)
def test_generating_and_scoring_give_the_same_bits_however_they_are_run(
    cpu_runtime, tiny_model, monkeypatch, name, flags
):
    def start(threads, **settings):
        monkeypatch.setattr(op_set, "threads_for", lambda cores: threads)
        return start_worker(cpu_runtime, tiny_model(name), False, **flags, **settings)

    monkeypatch.setattr(thread_pool, "SHARED_WORK", 0)
    requests = [SEEDED, ChoiceParams(24)]
    worker = start(1, max_num_batched_tokens=256)
    alone = [output(generate(worker, [PROMPT], params)[0]) for params in requests]

    def draft(known, speculation):
        """Two tokens of the seeded output, and then a wrong one."""
        return np.resize([*(PROMPT + alone[0][0])[len(known) :][:2], 0], 3)

    monkeypatch.setattr(ngram, "draft", draft)
    crowded = start(3, max_num_batched_tokens=23, num_device_blocks=12, speculative_config=DRAFTS)
    driver = Driver(crowded)
    for _ in range(2):  # the second time, the prompt is cached
        for prompt in PROMPTS:
            driver.submit(prompt, ChoiceParams(30))
        outputs = [driver.submit(PROMPT, params) for params in requests]
        driver.run()
        assert list(map(output, outputs)) == alone
    plans = [message for message in driver.sent if isinstance(message, Plan)]
    admits = [admit for plan in plans for admit in plan.admit]
    assert any(admit.cached for admit in admits) and any(plan.rewind for plan in plans)
    assert any(len(admit.tokens) > admit.prompt_length for admit in admits)  # it was preempted
    tokens, logprobs = alone[0]
    [[scored]] = generate(crowded, [PROMPT + tokens], ChoiceParams(1, prompt_logprobs=0))
    assert scored.prompt_scores.logprobs[-len(tokens) :] == logprobs


@pytest.mark.parametrize("target", ["generic", "wide"])
def test_other_targets_match_transformers(cpu_runtime, tiny_model, monkeypatch, target):
    for module in (op_set, cpu_replay):
        monkeypatch.setattr(module, "host_target", lambda: target_named(target))
    name = "deepseek_v32"
    assert_goldens(start_worker(cpu_runtime, tiny_model(name), False), name, OUTPUT_TOKENS)


def test_weights_in_another_precision_replace_those_of_a_running_worker(cpu_runtime, tmp_path):
    worker = start_worker(cpu_runtime, write_tiny_model("qwen2", tmp_path), False)
    params = worker.lifecycle._model.params
    for dtype in ("bfloat16", "float16", "float32", "bfloat16"):
        generate(worker, PROMPTS, SEEDED)  # so that passes are recorded on the old weights
        tensors = {key: x.astype(NUMPY_TYPES[dtype]) for key, x in tiny_tensors("qwen2").items()}
        save_file(tensors, tmp_path / "model.safetensors")
        digest = joint_digest(load_weights(params, checkpoint_reader(tmp_path, params)))
        assert {slot.tensor.stored for slot in params.named.values() if slot.is_packed} == {dtype}
        for key, values in tensors.items():
            np.testing.assert_array_equal(params.download(key), values.astype(np.float32))
        fresh = start_worker(cpu_runtime, tmp_path, False)
        ours, theirs = (list(map(output, generate(w, PROMPTS, SEEDED))) for w in (worker, fresh))
        assert ours == theirs
        reference = start_worker(cpu_runtime, tmp_path, False, cpu_ops="paddle")
        assert digest == reference.lifecycle.weights_digest
