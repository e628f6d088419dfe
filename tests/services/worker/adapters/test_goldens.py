"""Adapters as PEFT saves them, against what PEFT computes."""

import numpy as np
import pytest

from tests.adapter_folders import ADAPTER_CONFIGS, adapter_goldens, write_adapter
from tests.family_models import family_golden, write_family_model
from tests.services.worker.adapters.support import LORA, run, stage
from tests.services.worker.driver import start_worker

OTHER = list(range(100, 123))


@pytest.fixture
def start(runtime, tmp_path):
    """Gives a worker on a model, with the digests of its golden adapter and of another."""

    def start(name, triton=False, **settings):
        settings = LORA | {"data_dir": tmp_path / "data"} | settings
        worker = start_worker(
            runtime, write_family_model(name, tmp_path / name), triton, **settings
        )
        folders = (write_adapter(name, tmp_path / f"adapter-{seed}", seed) for seed in (0, 1))
        return worker, *(stage(worker, folder) for folder in folders)

    return start


def assert_golden(found, name):
    assert found[0] == adapter_goldens()[name]["output"]
    assert found[1] == pytest.approx(adapter_goldens()[name]["logprobs"], abs=2e-3)


@pytest.mark.parametrize("name", ADAPTER_CONFIGS)
def test_it_matches_peft_and_has_the_same_bits_in_any_mix(cpu_runtime, start, name):
    worker, golden, other = start(name, max_num_batched_tokens=19)
    prompt = adapter_goldens()[name]["prompt"]
    requests = [(other, prompt), (None, prompt), (golden, OTHER), (golden, prompt)]
    mixed = run(worker, requests)
    assert_golden(mixed[-1], name)
    assert mixed == [run(worker, [request])[0] for request in requests]
    assert all(np.abs(np.subtract(one[1], mixed[-1][1])).mean() > 0.1 for one in mixed[:2])


@pytest.mark.parametrize("name", ["gemma4-small", "qwen3_5_moe", "glm4_moe_lite"])
def test_so_do_the_reference_ops(cpu_runtime, start, name):
    worker, golden, other = start(name, cpu_ops="paddle")
    requests = [(other, OTHER), (None, OTHER), (golden, adapter_goldens()[name]["prompt"])]
    assert_golden(run(worker, requests)[-1], name)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe_lite"])
def test_so_do_the_triton_ops(triton_runtime, start, name):
    """The interpreter is slow, and scores only the start of the prompt."""
    worker, golden, other = start(name, True)
    prompt, expected = (adapter_goldens()[name][key] for key in ("prompt", "logprobs"))
    if triton_runtime.device.kind == "cpu":
        requests = [(other, OTHER[:1]), (golden, prompt[:3])]
        assert run(worker, requests, 1)[-1][1][:2] == pytest.approx(expected[:2], abs=2e-3)
    else:
        assert_golden(run(worker, [(other, OTHER), (None, OTHER), (golden, prompt)])[-1], name)


def test_no_bit_follows_the_room_for_adapters(cpu_runtime, start, name="glm4_moe_lite"):
    """So neither flag is in the KV fingerprint. tests/kernels/test_lora.py has this for a card."""
    found = []
    for room in ({}, {"max_lora_rank": 64, "max_loras": 5}):
        worker, golden, other = start(name, **room)
        found.append(run(worker, [(other, OTHER), (golden, adapter_goldens()[name]["prompt"])]))
    assert found[0] == found[1]


def distance(found, right):
    return np.abs(np.subtract(found, right[: len(found)])).mean()


def test_in_16_bits_it_is_near_peft_and_has_the_same_bits_in_any_mix(runtime, start):
    if runtime.device.kind != "cuda":
        pytest.skip("the CPU computes in float32")
    small = {"max_num_batched_tokens": 32, "max_num_seqs": 4}
    worker, golden, other = start("mistral", True, dtype="bfloat16", **small)
    prompt, expected = (adapter_goldens()["mistral"][key] for key in ("prompt", "logprobs"))
    requests = [(other, OTHER), (None, prompt), (golden, prompt)]
    mixed = run(worker, requests)
    assert mixed == [run(worker, [request])[0] for request in requests]
    base, adapted = (distance(one[1][: len(prompt) - 1], expected) for one in mixed[1:])
    assert adapted < base / 5


def test_over_fp8_weights_it_is_as_close_to_peft_as_the_base_is_to_transformers(cpu_runtime, start):
    worker, golden, _ = start("mistral", quantization="fp8")
    prompt, expected = (adapter_goldens()["mistral"][key] for key in ("prompt", "logprobs"))
    adapted, base = (one[1][:-1] for one in run(worker, [(golden, prompt), (None, prompt)], 1))
    rounding = distance(base, family_golden("mistral")["prompt_logprobs"])
    assert distance(adapted, expected) < 1.5 * rounding < distance(base, expected)
