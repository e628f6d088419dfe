"""Each family's images against transformers, and their bits under chunks, caches and updates."""

import functools

import numpy as np
import pytest

from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.rows import Bounds
from sluice.services.worker.step.runner import ModelRunner
from sluice.services.worker.vision import qwen, store
from sluice.services.worker.vision.tower import Tower
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import MEMORY_TAGS, Weights
from sluice.shared.protocol.messages import Plan, Reset
from tests.services.worker.driver import Driver, start_worker
from tests.services.worker.vision.seeing import Prompt, answer_of, answers, prompt_of, submit
from tests.services.worker.weights.pushing import Pusher
from tests.services.worker.weights.test_folder_rules import stage, update
from tests.tiny_models import PROMPTS
from tests.vision_models import (
    PARTS,
    VISION_MODELS,
    chat_of,
    draw_picture,
    vision_golden,
    vision_tensors,
    write_vision_model,
)

pytest.importorskip("PIL")

each_family = pytest.mark.parametrize("name", VISION_MODELS)
TEXTS = [Prompt(tokens) for tokens in PROMPTS]
OTHER_PARTS = [*PARTS[:3], draw_picture(19, 7, seed=1), PARTS[4]]  # the second picture differs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return functools.cache(lambda name: write_vision_model(name, root / name))


@pytest.fixture(scope="module")
def chat(folder):
    return functools.cache(lambda name: prompt_of(folder(name), chat_of()))


@pytest.fixture
def start(runtime, tmp_path):
    def start(folder, triton=runtime.device.kind == "cuda", **settings):
        settings = {"data_dir": tmp_path / "data", "num_device_blocks": 160} | settings
        return start_worker(runtime, folder, triton, **settings)

    return start


@pytest.fixture
def encoded(monkeypatch):
    """The sizes of the tiles that towers have encoded."""
    sizes, encode = [], Tower.encode

    def counted(self, ops, pixels):
        sizes.append(pixels.shape)
        return encode(self, ops, pixels)

    monkeypatch.setattr(Tower, "encode", counted)
    return sizes


def assert_golden(answer, name):
    golden, (tokens, logprobs) = vision_golden(name), answer
    assert tokens and tokens == golden["output_ids"][: len(tokens)]
    assert logprobs == pytest.approx(golden["output_logprobs"][: len(tokens)], abs=1e-3)


def scores(worker, prompt):
    deltas = submit(driver := Driver(worker), prompt, 1, prompt_logprobs=0)
    driver.run()
    return np.array(deltas[0].prompt_scores.logprobs)


def in_tower(name):
    return any(part in name for part in ("visual.", "vision", "connector."))


@each_family
def test_it_matches_transformers_with_the_same_bits_in_a_crowd_and_from_the_cache(
    runtime, start, folder, chat, name, encoded
):
    if runtime.device.kind == "cuda" and name == "qwen3_vl_moe":
        pytest.skip("it would compile kernels, to show nothing that qwen3_vl does not")
    worker, prompt, golden = start(folder(name)), chat(name), vision_golden(name)
    assert prompt.tokens == golden["prompt"]
    assert np.abs(scores(worker, prompt) - golden["prompt_logprobs"]).max() < 2e-3
    [alone] = answers(worker, [prompt])
    assert_golden(alone, name)

    # The texts move the chunks' edges, and the three choices share one encoding.
    texts, driver = answers(worker, TEXTS), Driver(worker)
    encoded.clear()
    assert answers(driver, [*TEXTS, prompt, prompt, prompt]) == [*texts, alone, alone, alone]
    next_turn = submit(driver, prompt.then(alone[0][:5]), 7)
    driver.run()
    assert next_turn[0].cached_tokens >= prompt.attachments[-1].end
    assert answer_of(next_turn) == (alone[0][5:], alone[1][5:])
    assert len(encoded) == len(prompt.attachments)
    assert answers(driver, TEXTS * 3) == texts * 3  # in the rows that had images


@each_family
def test_so_do_the_reference_ops(cpu_runtime, start, folder, chat, name):
    assert_golden(answers(start(folder(name), cpu_ops="paddle"), [chat(name)], 3)[0], name)


def test_triton_reads_a_rows_keys_back(triton_runtime):
    from sluice.kernels.triton_ops.op_set import TritonOps  # once the fixture has set Triton up

    layout = CacheLayout(4, "float32")
    layout.declare("before", 1, 8)
    region, device = layout.declare("keys", 2, 6), triton_runtime.device
    ops = TritonOps(triton_runtime, Bounds(2, 16, 4, 16), [], 64, "float32")
    pool = KvPool(device, layout, 5)
    stored = np.arange(pool.memory.nbytes // 4, dtype=np.float32)
    device.copy(pool.memory.address, stored.ctypes.data, stored.nbytes)
    ops.tables.write("blocks", [0, 5, 2, 4], row=1)
    ops.uploader.flush()
    ops.extras.read_region(
        pool, region, 1, 3, 2, out := triton_runtime.zeros([10, 2, 6], "float32")
    )
    keys = stored.reshape(6, -1)[[5, 2, 4], region.offset :][:, :48].reshape(3, 2, 4, 6)
    found = triton_runtime.download(out)
    assert np.array_equal(found[2:], keys.swapaxes(1, 2).reshape(12, 2, 6)[1:9])
    assert not found[:2].any()


@pytest.mark.parametrize("kv", ["auto", "fp8"])
def test_a_hit_inside_an_image_that_attends_both_ways_changes_no_bit(
    cpu_runtime, start, folder, chat, kv
):
    worker = start(folder("gemma4-large"), max_num_batched_tokens=5, kv_cache_dtype=kv)
    image = chat("gemma4-large").attachments[0]
    first = chat("gemma4-large")._replace(attachments=(image,))
    first = first._replace(tokens=[*first.tokens[: image.end], 7])
    second = first._replace(tokens=[*first.tokens[:-1], 8])
    [alone], driver = answers(worker, [second]), Driver(worker)
    answers(driver, [first])
    deltas = submit(driver, second)
    driver.run()
    assert image.start + 20 < deltas[0].cached_tokens < image.end and answer_of(deltas) == alone
    error = scores(worker, chat("gemma4-large")) - vision_golden("gemma4-large")["prompt_logprobs"]
    assert np.abs(error).mean() < (0.5 if kv == "fp8" else 1e-3)


def test_triton_shifts_the_rope_as_the_cpu_does(triton_runtime, cpu_runtime, start, folder):
    prompt = prompt_of(folder("qwen3_vl_moe"), chat_of([draw_picture(16, 32)]))
    prompt = prompt._replace(tokens=prompt.tokens[:15])  # the interpreter is slow
    [ours], [theirs] = (answers(start(folder("qwen3_vl_moe"), t), [prompt], 2) for t in (1, 0))
    assert ours[0] == theirs[0] and ours[1] == pytest.approx(theirs[1], abs=1e-3)


def test_16_bits_are_near_and_the_same_in_a_crowd(runtime, start, folder, chat, name="qwen3_vl"):
    if runtime.device.kind != "cuda":
        pytest.skip("the CPU computes in float32")
    worker, prompt = start(folder(name), dtype="bfloat16"), chat(name)
    assert np.abs(scores(worker, prompt) - vision_golden(name)["prompt_logprobs"]).mean() < 0.15
    assert answers(worker, [*TEXTS, prompt])[-1:] == answers(worker, [prompt])


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "qwen3_5"])
def test_a_picture_of_the_same_size_shares_only_the_blocks_before_it(
    cpu_runtime, start, folder, chat, name
):
    worker, first = start(folder(name)), chat(name)
    other = prompt_of(folder(name), chat_of(OTHER_PARTS))
    assert other.tokens == first.tokens
    [alone], driver = answers(worker, [other]), Driver(worker)
    assert answers(driver, [first]) != [alone]
    deltas = submit(driver, other)
    driver.run()
    differs = next(one for one in other.attachments if one not in first.attachments)
    assert deltas[0].cached_tokens <= differs.start and answer_of(deltas) == alone
    assert name == "qwen3_5" or deltas[0].cached_tokens > differs.start - 16


def test_an_image_is_encoded_in_pieces_between_a_streams_tokens(
    cpu_runtime, start, folder, chat, monkeypatch
):
    from sluice.kernels.vision.paddle_ops import PaddleTowerOps  # a card's host may lack Paddle

    monkeypatch.setattr(qwen, "MOST_QUERIES", 16)
    worker, events = start(folder("qwen3_vl"), max_num_batched_tokens=8), []
    for kind, name in ((PaddleTowerOps, "attention"), (ModelRunner, "launch")):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, f=real: events.append(f.__name__[0]) or f(*a))
    stream = submit(driver := Driver(worker), Prompt(PROMPTS[0][:3]), 200)
    assert_golden(answers(driver, [chat("qwen3_vl")])[0], "qwen3_vl")
    pieces = [len(step) for step in "".join(events).split("l")]
    assert sum(pieces) > 30 and max(pieces) < sum(pieces) / 6
    assert len(pieces) < 200 + 10 and len(answer_of(stream)[0]) == 200  # a token in every step


def test_single_tokens_and_preemption_change_no_bit(cpu_runtime, start, folder, chat):
    prompts = [chat("qwen3_vl"), prompt_of(folder("qwen3_vl"), chat_of(PARTS[::-1]))]
    alone = answers(start(folder("qwen3_vl")), prompts, 60)
    assert answers(start(folder("qwen3_vl"), max_num_batched_tokens=1), prompts, 60) == alone
    driver = Driver(start(folder("qwen3_vl"), num_device_blocks=19, block_size=16))
    assert answers(driver, prompts, 60) == alone
    assert sum(len(plan.admit) for plan in driver.sent if isinstance(plan, Plan)) > 2


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl_moe", "gemma4"])
def test_updates_pushes_and_sleeps_reach_the_tower(
    cpu_runtime, start, folder, chat, tmp_path, name
):
    own, later = vision_tensors(name), vision_tensors(name, step=1)
    worker, prompt = start(folder(name), load_format="dummy"), chat(name)
    update(worker, folder(name))
    assert_golden(answers(worker, [prompt], 3)[0], name)

    # Only the tower differs, and a folder or a push without one keeps the one that is served.
    mixed = {key: (later if in_tower(key) else own)[key] for key in own}
    digest = update(worker, write_vision_model(name, tmp_path / "mixed", mixed)).digest
    expected = answers(start(tmp_path / "mixed", data_dir=tmp_path / "fresh"), [prompt], 3)
    assert answers(worker, [prompt], 3) == expected
    assert expected[0][1] != pytest.approx(vision_golden(name)["output_logprobs"][:3], abs=1e-2)
    text = {key: values for key, values in own.items() if not in_tower(key)}
    assert stage(worker, write_vision_model(name, tmp_path / "text", text)).digest == digest
    pusher = Pusher.to(worker.lifecycle)
    assert pusher.push(text).digest == digest

    worker.handle(Reset("pushed", pusher.push(own)))
    worker.handle(Reset("asleep", None, MEMORY_TAGS, 2))
    assert_golden(answers(worker, [prompt], 3)[0], name)


def test_the_unified_embedder_loads_by_a_trainers_names_too(cpu_runtime, start, folder, tmp_path):
    def in_memory(key):
        key = key.replace(".embed_vision.", ".embed_vision.multimodal_embedder.")
        return key.replace(".vision_embedder.", ".embed_vision.")

    name = "gemma4_unified"
    tensors = {in_memory(key): values for key, values in vision_tensors(name).items()}
    worker, renamed = start(folder(name)), write_vision_model(name, tmp_path / "own", tensors)
    assert stage(worker, renamed).digest == stage(worker, folder(name)).digest is not None


def test_a_replica_that_joins_takes_the_tower_that_an_update_lacks_from_its_model(
    cpu_runtime, start, folder, tmp_path
):
    later = {key: v for key, v in vision_tensors("smolvlm", step=1).items() if not in_tower(key)}
    source = write_vision_model("smolvlm", tmp_path / "text", later)
    digest = stage(start(folder("smolvlm")), source).digest
    joiner = start(folder("smolvlm"), data_dir=tmp_path / "elsewhere")
    assert (
        joiner.handle(Reset("joined", Weights(digest, "1", str(source)))).weights_digest == digest
    )
    with pytest.raises(SluiceError, match="--language-model-only"):
        start(source)


def test_text_has_the_same_bits_without_the_tower(cpu_runtime, start, folder):
    blind = start(folder("qwen3_vl"), language_model_only=True)
    assert blind.lifecycle.capacity.image_room == 0
    assert answers(blind, TEXTS) == answers(start(folder("qwen3_vl")), TEXTS)


@pytest.mark.parametrize("fault", ["short", "slow"])
def test_a_tile_that_the_worker_cannot_take_fails_alone(
    cpu_runtime, start, folder, chat, monkeypatch, fault
):
    prompt = chat("qwen3_vl")
    if fault == "short":
        prompt = prompt._replace(contents={k: data[:-3] for k, data in prompt.contents.items()})
    else:
        monkeypatch.setattr(store, "MOST_CPU_WORK", 1e6)
    expected = answers(worker := start(folder("qwen3_vl")), TEXTS)
    failed = submit(driver := Driver(worker), prompt)
    assert answers(driver, TEXTS) == expected
    assert [delta.code for delta in failed] == ["invalid_image"]
    assert ("--mm-processor-kwargs" in failed[0].error) == (fault == "slow")
