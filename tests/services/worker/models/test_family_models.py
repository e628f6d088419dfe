"""Each family's tiny checkpoint, in its published form, against what transformers makes of it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.shared.model.config import read_model_config
from sluice.shared.protocol.control import MEMORY_TAGS
from sluice.shared.protocol.messages import ChoiceParams, Reset
from tests.family_models import (
    FAMILY_CONFIGS,
    draw_tensors,
    family_golden,
    family_tensors,
    write_family_model,
)
from tests.services.worker.driver import generate, logprobs_of, start_worker, tokens_of
from tests.services.worker.tensor_parallel.test_ranks import socket_ends
from tests.services.worker.weights import test_fp8
from tests.services.worker.weights.pushing import Pusher
from tests.services.worker.weights.test_folder_rules import stage, update
from tests.tiny_models import OUTPUT_TOKENS, PROMPTS

each_family = pytest.mark.parametrize("name", FAMILY_CONFIGS)
OTHERS = [list(range(100 * n, 100 * n + 9 * n)) for n in range(1, 5)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {name: write_family_model(name, root / name) for name in FAMILY_CONFIGS}


@pytest.fixture
def start(cpu_runtime, tmp_path):
    settings = {"data_dir": tmp_path / "data", "num_device_blocks": 160}
    return lambda folder, **more: start_worker(cpu_runtime, folder, False, **settings | more)


def outputs(worker, prompts=PROMPTS, tokens=OUTPUT_TOKENS):
    results = generate(worker, prompts, ChoiceParams(tokens))
    return [(tokens_of(deltas), logprobs_of(deltas)) for deltas in results]


def assert_goldens(found, name, prompts=slice(None), count=OUTPUT_TOKENS):
    for (tokens, logprobs), golden in zip(
        found, family_golden(name)["results"][prompts], strict=True
    ):
        assert tokens == golden["output_ids"][:count]
        assert logprobs == pytest.approx(golden["output_logprobs"][:count], abs=5e-4)


def error_of(worker, name):
    """Return how far each logprob of the longest prompt, which passes every window, is off."""
    return np.abs(test_fp8.scores(worker) - family_golden(name)["prompt_logprobs"])


@each_family
def test_it_matches_transformers_alone_in_a_crowd_and_in_chunks(start, folders, name):
    worker = start(folders[name], max_num_batched_tokens=128)
    alone = [outputs(worker, [prompt])[0] for prompt in PROMPTS]
    assert_goldens(alone, name)
    assert error_of(worker, name).max() < 2e-3
    assert outputs(worker, OTHERS + PROMPTS)[len(OTHERS) :] == alone
    assert outputs(start(folders[name], max_num_batched_tokens=7, max_num_seqs=3)) == alone


@each_family
def test_so_do_the_reference_ops(start, folders, name):
    assert_goldens(outputs(start(folders[name], cpu_ops="paddle"), tokens=6), name, count=6)


# Between them, these have every feature. The interpreter is slow, and gets one short prompt.
@pytest.mark.parametrize(
    "name", ["ministral3", "minimax_m2", "gpt_oss", "gemma4-experts", "gemma4-small"]
)
def test_so_do_the_triton_ops(triton_runtime, folders, name):
    prompts, count = slice(None), OUTPUT_TOKENS
    if triton_runtime.device.kind != "cuda":
        prompts, count = slice(0, 1), 2
    worker = start_worker(triton_runtime, folders[name], True, num_device_blocks=160)
    assert_goldens(outputs(worker, PROMPTS[prompts], count), name, prompts, count)


@pytest.fixture(scope="module")
def on_two_ranks(cpu_runtime, folders):
    ranks, module = [], [sys.executable, "-m", "tests.services.worker.models.two_ranks"]
    try:
        for rank, own in enumerate(socket_ends()):
            command = [*module, str(rank), json.dumps(own), *folders.values()]
            options = {"cwd": Path(__file__).parents[4], "pass_fds": own, "stdout": subprocess.PIPE}
            ranks.append(subprocess.Popen(command, **options))
        printed = [process.communicate(timeout=600)[0] for process in ranks]
        return [json.loads(text.splitlines()[-1]) for text in printed]
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def test_so_do_two_ranks(on_two_ranks, folders):
    first, second = on_two_ranks
    assert first == second
    for name, folder in folders.items():
        assert_goldens(first[str(folder)], name)


@each_family
def test_the_config_means_the_same_once_transformers_has_saved_it(folders, tmp_path, name):
    saved, written = family_golden(name)["config"], read_model_config(folders[name])
    (tmp_path / "config.json").write_text(json.dumps(saved))
    again = read_model_config(tmp_path)
    for field in set(written.__struct_fields__) - {"dtype", "model_type"}:
        assert getattr(again, field) == getattr(written, field), field


@each_family
def test_dummy_weights_give_way_to_an_update_a_push_and_a_sleep(start, folders, tmp_path, name):
    worker = start(folders[name], load_format="dummy")
    assert 0.1 < error_of(worker, name).mean() < np.inf
    pusher, golden = Pusher.to(worker.lifecycle), family_golden(name)
    # A trainer has the names and the layout of the model in memory, and no buffers.
    shapes = golden["saved" if "quantization_config" in FAMILY_CONFIGS[name] else "parameters"]
    worker.handle(Reset("pushed", pusher.push(draw_tensors(shapes, 1))))
    assert 0.1 < error_of(worker, name).mean() < np.inf
    digest = update(worker, folders[name]).digest
    worker.handle(Reset("asleep", None, MEMORY_TAGS, 2))
    assert error_of(worker, name).max() < 2e-3
    assert stage(worker, write_family_model(name, tmp_path / "later", step=1)).digest != digest
    assert pusher.push(family_tensors(name)).digest == digest


def published_in_fp8(tensors):
    """Return a checkpoint with a scale for each projection, and the weights that it stands for.

    The scales are powers of two, so quantising those weights again loses nothing.
    """
    stored, meant = dict(tensors), dict(tensors)
    for name, values in tensors.items():
        is_projection = name.removesuffix(".weight").endswith(("_proj", ".w1", ".w2", ".w3"))
        if is_projection and ".layers." in name and "vision" not in name:
            scale = np.exp2(np.ceil(np.log2(np.abs(values).max() / 448)))
            stored[name] = (values / scale).astype(NUMPY_TYPES[FP8])
            stored[f"{name}_scale_inv"] = np.array(scale, np.float32)
            meant[name] = stored[name].astype(np.float32) * scale
    return stored, meant


@pytest.mark.parametrize("name", [name for name in FAMILY_CONFIGS if "mxfp4" not in name])
def test_fp8_only_rounds_it_and_is_the_same_on_load_as_published(start, folders, tmp_path, name):
    stored, meant = published_in_fp8(family_tensors(name))
    flags = {} if read_model_config(folders[name]).latent else {"kv_cache_dtype": "fp8"}
    folder = write_family_model(name, tmp_path / "wide", tensors=meant)
    on_load = test_fp8.scores(start(folder, quantization="fp8", **flags))
    # Random weights this narrow make much of a rounding. Misplaced ones leave no correlation.
    assert 0.8 < np.corrcoef(on_load, family_golden(name)["prompt_logprobs"])[0, 1] < 0.99999
    folder = test_fp8.write(tmp_path / "fp8", stored)
    config = FAMILY_CONFIGS[name] | {"quantization_config": test_fp8.FORMATS["by tensor"][0]}
    (folder / "config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(test_fp8.scores(start(folder, **flags)), on_load)
