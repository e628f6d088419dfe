"""A pooling model's steps: on Triton, from the cache, when preempted, and through updates."""

import functools

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sluice.services.worker.step.pooling import PromptPool
from sluice.shared.protocol.attachments import Attachment
from sluice.shared.protocol.control import MEMORY_TAGS
from sluice.shared.protocol.messages import ChoiceParams, Reset
from tests.adapter_folders import draw_factors, save_adapter
from tests.pooling_models import EOS, MODES, assert_close, pooling_golden, write_pooling_model
from tests.services.worker.adapters.support import LORA, stage
from tests.services.worker.driver import Driver, generate, start_worker
from tests.services.worker.weights.pushing import Pusher
from tests.services.worker.weights.test_folder_rules import update
from tests.tiny_models import PROMPTS, write_tiny_model

ONE, LONG = ChoiceParams(1), PROMPTS[2]
# The tokens of TEXTS[1:4], and the golden that their vectors point along.
INPUTS = {
    "qwen3-embedding": ([[*ids, EOS] for ids in PROMPTS], "outputs"),
    "every-mode": ([[11, 12, *ids] for ids in PROMPTS], "outputs"),
    "hybrid-multi-label": (PROMPTS, "logits"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pooled")
    return functools.cache(lambda name: write_pooling_model(name, root / name))


@pytest.fixture
def start(cpu_runtime, tmp_path):
    return lambda path, **more: start_worker(cpu_runtime, path, False, data_dir=tmp_path, **more)


def vector_of(deltas):
    [delta] = deltas
    return np.frombuffer(delta.extras[0].vector, "<f4").tolist()


def vectors(worker, prompts):
    return [vector_of(deltas) for deltas in generate(worker, prompts, ONE)]


def directions(rows):
    return np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("name", INPUTS)
def test_the_triton_ops_match_the_oracle_in_any_step(triton_runtime, folder, name):
    prompts, key = INPUTS[name]
    golden = directions(pooling_golden(name)[key][1:4])
    if triton_runtime.device.kind != "cuda":  # the interpreter gets two chunks of one short prompt
        worker = start_worker(triton_runtime, folder(name), True, max_num_batched_tokens=4)
        return assert_close(directions(vectors(worker, prompts[:1])), golden[:1])
    small = {"max_num_batched_tokens": 16, "max_num_seqs": 4}  # so that few kernels compile
    worker = start_worker(triton_runtime, folder(name), True, dtype="bfloat16", **small)
    alone = [vectors(worker, [prompt])[0] for prompt in prompts]
    assert (directions(alone) * golden).sum(axis=1).min() > 0.98
    for others in ([LONG[::-1][:45]], [[5], [6], LONG[20:]]):
        assert vectors(worker, others + prompts[::-1])[len(others) :] == alone[::-1]


@pytest.mark.parametrize(
    ("name", "cached"), [("qwen3-embedding", 80), ("hybrid-multi-label", 64), ("every-mode", 0)]
)
def test_a_cached_prefix_changes_no_bit_and_is_not_used_for_a_mean(start, folder, name, cached):
    driver = Driver(start(folder(name), num_device_blocks=160))
    first, again = driver.run_one(LONG, ONE), driver.run_one(LONG, ONE)
    assert vector_of(again) == vector_of(first)
    assert again[0].cached_tokens == cached


@pytest.mark.parametrize("name", ["every-mode", "hybrid-multi-label"])
def test_an_input_that_is_preempted_halfway_gets_the_same_vector(start, folder, name):
    worker = start(folder(name), max_num_seqs=1, max_num_batched_tokens=8, num_device_blocks=160)
    expected, driver = vectors(worker, [LONG, PROMPTS[1]]), Driver(worker)
    background = driver.submit(LONG, ONE, priority=2**63)
    driver.turn()
    urgent = driver.submit(PROMPTS[1], ONE)
    driver.run()
    admits = [admit for plan in driver.sent[1:] for admit in plan.admit]
    assert [len(admit.tokens) for admit in admits] == [83, 16, 83]
    assert [vector_of(background), vector_of(urgent)] == expected


def test_sums_do_not_follow_the_chunks():
    rng = np.random.default_rng(0)
    states = (rng.normal(size=(300, 5)) * 10.0 ** rng.integers(-6, 6, (300, 5))).astype("f4")
    states = np.concatenate([states * 1e12, states, states * -1e12])  # any other order would show

    def pooled(*cuts):
        pool = PromptPool(tuple(MODES))
        assert all(pool.add(part) for part in np.split(states, cuts))
        return pool.vector()

    assert pooled() == pooled(1, 2, 70, 333) == pooled(*range(7, 900, 7))


@pytest.mark.parametrize("name", ["qwen3-embedding", "every-mode", "reward"])
def test_an_input_that_overflows_fails_alone(start, tmp_path, name):
    path = write_pooling_model(name, tmp_path / "model") / "model.safetensors"
    tensors = load_file(path)
    next(values for key, values in tensors.items() if "embed_tokens" in key)[5] = 3e38
    save_file(tensors, path)
    worker = start(path.parent, max_num_batched_tokens=16)
    [failed], good = generate(worker, [[5, *LONG], PROMPTS[1]], ONE)
    assert (failed.finish, failed.code) == ("error", "non_finite_logits")
    assert [vector_of(good)] == vectors(worker, [PROMPTS[1]])


def test_a_reward_model_takes_an_update_a_push_and_a_sleep(start, folder):
    worker, golden = start(folder("reward"), load_format="dummy"), pooling_golden("reward")
    digest = update(worker, folder("reward")).digest
    assert_close(vectors(worker, PROMPTS), golden["logits"][1:4])
    tensors = load_file(folder("reward") / "model.safetensors")
    pushed = Pusher.to(worker.lifecycle).push(tensors | {"score.weight": -tensors["score.weight"]})
    assert pushed.digest != digest
    worker.handle(Reset("pushed", pushed))
    worker.handle(Reset("asleep", None, MEMORY_TAGS, 1))
    assert_close(vectors(worker, PROMPTS), -np.array(golden["logits"][1:4]))


@pytest.mark.parametrize("name", ["qwen3-embedding", "every-mode"])
def test_an_adapter_gives_the_vectors_of_its_merged_weights_beside_the_base(start, tmp_path, name):
    path = write_pooling_model(name, tmp_path / "model") / "model.safetensors"
    worker, tensors, factors = start(path.parent, **LORA), load_file(path), {}
    base = vectors(worker, [LONG])
    for module in ("layers.0.self_attn.v_proj", "layers.1.mlp.down_proj"):
        (rows, columns), stem = tensors[f"{module}.weight"].shape, f"base_model.model.{module}"
        shapes = {f"{stem}.lora_A.weight": (4, columns), f"{stem}.lora_B.weight": (rows, 4)}
        factors |= (pair := draw_factors(shapes, 0))
        a, b = pair.values()
        tensors[f"{module}.weight"] += 4 * b @ a
    config = {"peft_type": "LORA", "task_type": "FEATURE_EXTRACTION", "r": 4, "lora_alpha": 16}
    digest = stage(worker, save_adapter(tmp_path / "adapter", config, factors))
    driver = Driver(worker)
    adapted = driver.submit(LONG, ONE, attachments=(Attachment("adapter", digest),))
    assert [vector_of(driver.run_one(LONG, ONE))] == base
    merged = write_pooling_model(name, tmp_path / "merged")
    save_file(tensors, merged / "model.safetensors")
    assert_close([vector_of(adapted)], vectors(start(merged), [LONG]), 5e-4)
    assert np.abs(np.subtract(vector_of(adapted), base)).max() > 0.1


@pytest.mark.parametrize("has", ["lm_head", "score"])
def test_a_model_that_is_made_to_embed_leaves_its_head_unread(start, folder, tmp_path, has):
    path = write_tiny_model("qwen3", tmp_path / "model") if has == "lm_head" else folder("reward")
    worker, (prompts, _) = start(path, convert="embed"), INPUTS["qwen3-embedding"]
    expected = pooling_golden("qwen3-embedding")["outputs"][1:4]
    assert_close(directions(vectors(worker, prompts)), expected)
    assert not any(has in name for name in worker.lifecycle.runner.graphs.model._params.named)
