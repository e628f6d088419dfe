"""Shards, and what the ranks settle among themselves. Most ranks here are threads."""

import contextlib
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock, Thread

import numpy as np
import pytest

from sluice.kernels.cpu_ops.jit import thread_pool
from sluice.services.worker.adapters.packing import pack_adapter
from sluice.services.worker.adapters.peft import Factors
from sluice.services.worker.backends.base import Backend
from sluice.services.worker.backends.reference import ReferenceBackend
from sluice.services.worker.builder import WorkerBuilder
from sluice.services.worker.startup import start
from sluice.services.worker.tensor_parallel.group import RankGroup, RankSockets
from sluice.services.worker.tensor_parallel.token_check import SampledTokens, TokenCheck
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import MEMORY_TAGS, Weights
from sluice.shared.protocol.messages import Fault, Reset, Result, StageWeights
from tests.family_models import FAMILY_CONFIGS, write_family_model
from tests.four_bit_models import four_bit_tensors, write_four_bit_model
from tests.saved_checkpoints import CASES, HEAD, save
from tests.services.worker.driver import settings_for, start_worker
from tests.services.worker.weights import test_fp8
from tests.services.worker.weights.pushing import Pusher
from tests.services.worker.weights.test_folder_rules import NO_HEAD, OWN_HEAD
from tests.support import DATA
from tests.tiny_models import tiny_tensors, write_tiny_model

GOLDENS = json.loads((DATA / "tiny_models.json").read_text())
NAMES = ["qwen2", "qwen3", "ernie4_5", "qwen3_moe", "ernie4_5_moe", "deepseek_v3", "glm_moe_dsa"]


def socket_ends():
    pairs = [socket.socketpair() for _ in RankSockets._fields]
    return [[end.detach() for end in ends] for ends in zip(*pairs, strict=True)]


def on_each(work, *arguments):
    with ThreadPoolExecutor(len(arguments[0])) as threads:
        return list(threads.map(work, *arguments, timeout=120))


@pytest.fixture
def start_ranks(cpu_runtime, monkeypatch, tmp_path):
    """They run no step, and so need no collectives."""
    monkeypatch.setattr(RankGroup, "join", lambda *_: None)
    monkeypatch.setattr(Backend, "check_collectives", lambda *_: None)
    load, loading = thread_pool.load, Lock()

    def load_alone(*arguments, **constants):
        with loading:  # of two threads that both link a kernel, one would run freed code
            return load(*arguments, **constants)

    monkeypatch.setattr(thread_pool, "load", load_alone)

    def start_ranks(folder, size, **settings):
        peers = [list(map(RankSockets.over, socket_ends())) for _ in range(1, size)]
        groups = [RankGroup(0, size, [first for first, _ in peers])]
        groups += [RankGroup(rank, size, [own]) for rank, (_, own) in enumerate(peers, 1)]
        settings = settings_for(folder, data_dir=tmp_path / "data", **settings)
        return on_each(lambda group: start(settings, cpu_runtime, False, None, group), groups)

    return start_ranks


def first_rank_of(size, runtime, folder):
    settings = settings_for(folder)
    return WorkerBuilder(settings, ReferenceBackend(settings, runtime), folder, RankGroup(0, size))


def reset(ranks, *arguments):
    return on_each(lambda lifecycle: lifecycle.reset(Reset("any", *arguments)), ranks)


def assert_shards_make_the_whole(ranks, whole, tmp_path):
    """A sleep writes them into one private copy, whose digest a single rank then checks."""
    assert {lifecycle.weights_digest for lifecycle in ranks} == {whole.weights_digest}
    reset(ranks, None, MEMORY_TAGS, 2)
    params = whole._model.params
    before = {name: params.download(name).tobytes() for name in params.named}
    whole.keeper.load(params, Weights(whole.weights_digest, "", str(tmp_path / "gone")))
    assert {name: params.download(name).tobytes() for name in params.named} == before
    assert [ready.wake_error for ready in reset(ranks)] == [None] * len(ranks)


@pytest.mark.parametrize(("name", "size"), [*((name, 2) for name in NAMES), ("llama", 4)])
def test_shards_are_smaller_and_make_the_whole(
    start_ranks, runtime, tiny_model, tmp_path, name, size
):
    whole = start_worker(runtime, tiny_model(name), False, data_dir=tmp_path / "data").lifecycle
    ranks, output = start_ranks(tiny_model(name), size), "model.layers.0.self_attn.o_proj.weight"
    pieces = [lifecycle._model.params.download(output) for lifecycle in ranks]
    np.testing.assert_array_equal(np.hstack(pieces), whole._model.params.download(output))
    assert_shards_make_the_whole(ranks, whole, tmp_path)


@pytest.mark.parametrize("form", [None, "by tensor", "by row", "by block"])
def test_so_do_shards_in_fp8(start_ranks, runtime, tmp_path, monkeypatch, form):
    monkeypatch.setitem(test_fp8.CONFIG, "head_dim", 128)
    tensors, config = test_fp8.random_tensors(), None
    if form:
        tensors, config = test_fp8.publish(tensors, form)[0], test_fp8.FORMATS[form][0]
    folder = test_fp8.write(tmp_path / "model", tensors, config)
    whole = start_worker(runtime, folder, False, data_dir=tmp_path / "data", quantization="fp8")
    assert_shards_make_the_whole(
        start_ranks(folder, 2, quantization="fp8"), whole.lifecycle, tmp_path
    )
    if form == "by block":
        with pytest.raises(SluiceError, match=r"--tensor-parallel-size 4 .*an MLP of 256.* of 128"):
            first_rank_of(4, runtime, folder)


def test_experts_that_equal_slices_would_cut_are_dealt_out_by_blocks(
    start_ranks, runtime, tmp_path
):
    """The model has an MTP head, and the ranks take an adapter."""
    widths = {"hidden_size": 128, "head_dim": 128, "moe_intermediate_size": 384, "vocab_size": 64}
    config = FAMILY_CONFIGS["glm4_moe"] | widths | {"quantization_config": test_fp8.BLOCKS}
    config |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_nextn_predict_layers": 1}
    folder = write_family_model("glm4_moe", tmp_path / "model", **config, n_shared_experts=0)
    settings = {"speculative_config": '{"method": "mtp"}', "load_format": "dummy"}
    settings["enable_lora"] = True
    whole = start_worker(runtime, folder, False, data_dir=tmp_path / "data", **settings).lifecycle
    ranks, down = start_ranks(folder, 2, **settings), "model.layers.0.mlp.experts.0.down_proj"
    for name in (f"{down}.weight", f"{down}.weight".replace("layers.0", "layers.1")):
        pieces = [lifecycle._model.params.download(name).view("u1") for lifecycle in ranks]
        assert [piece.shape[1] for piece in pieces] == [256, 128]
        assert np.hstack(pieces).tobytes() == whole._model.params.download(name).tobytes()
    assert_shards_make_the_whole(ranks, whole, tmp_path)

    adapter = {down: Factors(np.arange(384.0)[None], np.ones((128, 1)), 1.0)}
    for lifecycle, columns in zip(ranks, (range(256), range(256, 384)), strict=True):
        shard = lifecycle._builder.shard
        _, values = pack_adapter(adapter, shard.own.lora, shard.span, np.zeros)
        assert values[: len(columns)].tolist() == list(columns)


@pytest.mark.parametrize(
    ("name", "changes", "size", "named"),
    [
        ("llama", {}, 8, "num_attention_heads, 4"),
        ("qwen3", {}, 3, "num_key_value_heads, 2"),
        ("llama", {"intermediate_size": 81}, 2, "intermediate_size, 81"),
        ("ernie4_5_moe", {"moe_intermediate_size": 33}, 2, "moe_intermediate_size, 33"),
    ],
)
def test_what_does_not_divide_is_named(runtime, tmp_path, name, changes, size, named):
    config = write_tiny_model(name, tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(SluiceError, match=f"--tensor-parallel-size {size} does not .* {named}"):
        first_rank_of(size, runtime, tmp_path)


def test_the_size_enters_the_cache_key_and_repeated_heads_count_once(start_ranks, tiny_model):
    one, two, four = (reset(start_ranks(tiny_model("llama"), size))[0] for size in (1, 2, 4))
    assert len({ready.cache_layout for ready in (one, two, four)}) == 3
    assert one.pool.block_bytes == two.pool.block_bytes == four.pool.block_bytes
    assert [(len(r.pool.handles), r.pool.parts) for r in (one, two, four)] == [
        (1, 1),
        (2, 2),
        (4, 2),
    ]


@pytest.mark.parametrize("part", ["allocate_model", "build_graphs"])
def test_if_one_rank_cannot_wake_all_sleep_on(start_ranks, tiny_model, monkeypatch, part):
    def taken(*_):
        raise MemoryError("a trainer has it")

    ranks = start_ranks(tiny_model("llama"), 2)
    reset(ranks, None, MEMORY_TAGS, 1)
    with monkeypatch.context() as patch:
        patch.setattr(ranks[1]._builder, part, taken)
        for ready in reset(ranks):
            assert (ready.pool, ready.wake_error) == (None, "Rank 1: a trainer has it")
    assert all(ready.pool and not ready.wake_error for ready in reset(ranks))


def result(step, tokens, errors=None):
    rows = list(range(len(tokens)))
    return Result("a", step, rows, [10 + row for row in rows], tokens, errors=errors or {})


def test_ranks_that_draw_differently_reset_the_replica():
    answer = TokenCheck().check(
        result(3, [5, 6]), [SampledTokens.of(result(3, t)) for t in ([5, 6], [5, 7])]
    )
    assert answer == Fault("ranks 0 and 2 drew different tokens in step 3")


def test_a_grammar_that_fails_on_one_rank_fails_its_row_alone():
    comparison = TokenCheck()
    other = SampledTokens.of(result(0, [5, 1], {1: "too many states"}))
    assert comparison.check(result(0, [5, 6]), [other]).errors == {1: "too many states"}
    later = comparison.check(result(1, [7, 8]), [SampledTokens.of(result(1, [7]))])
    assert later.errors == {1: "too many states"}


def test_two_ranks_on_the_triton_ops_give_the_goldens(triton_runtime, tiny_model):
    name, ends, ranks = "qwen3_moe", socket_ends(), []
    module = [sys.executable, "-m", "tests.services.worker.rank_process", triton_runtime.name]
    try:
        for rank, own in enumerate(ends):
            command = [*module, str(rank), json.dumps(own), tiny_model(name)]
            options = {"cwd": Path(__file__).parents[4], "pass_fds": own, "stdout": subprocess.PIPE}
            ranks.append(subprocess.Popen(command, **options))
        outputs = json.loads(ranks[0].communicate(timeout=600)[0])
    finally:
        for process in ranks:
            process.kill()
            process.communicate()
    for (tokens, logprobs), golden in zip(outputs, GOLDENS[name][:1], strict=True):
        assert tokens == golden["output_ids"][:3]
        assert logprobs == pytest.approx(golden["output_logprobs"][:3], abs=5e-3)


def test_ranks_keep_a_tied_models_own_head_and_its_kv_scales(start_ranks, runtime, tmp_path):
    scale = {"model.layers.0.self_attn.v_scale": np.array(3, np.float32)}
    folder = save(tmp_path / "model", tiny_tensors("qwen3") | scale, tie_word_embeddings=True)
    whole = start_worker(runtime, folder, False, data_dir=tmp_path / "data", kv_cache_dtype="fp8")
    ranks = start_ranks(folder, 2, kv_cache_dtype="fp8")
    assert_shards_make_the_whole(ranks, whole.lifecycle, tmp_path)
    for params in (lifecycle._model.params for lifecycle in ranks):
        np.testing.assert_array_equal(params.download(HEAD), tiny_tensors("qwen3")[HEAD])
        assert params.download(*scale).tolist() == [3]


def test_an_update_unties_and_ties_the_head_on_every_rank(start_ranks, tmp_path):
    own, tied = (CASES[case](tmp_path / case) for case in (OWN_HEAD, NO_HEAD))
    ranks = start_ranks(tied, 2)
    for folder, head in [(own, tiny_tensors("qwen3")[HEAD]), (tied, [])]:
        staging = ranks[0].keeper.stage(StageWeights(str(folder), str(folder)))
        channel = ranks[1]._group.peers[0].staging
        channel.send(ranks[1].keeper._hold(channel.receive(str)))
        reset(ranks, Weights(staging.result(60).prepared.digest, "", "gone"))
        for lifecycle in ranks:
            np.testing.assert_array_equal(lifecycle._model.params.download(HEAD), head)


@pytest.mark.parametrize("level", [0, 1])
def test_a_partial_push_keeps_the_rest_from_every_ranks_shard(start_ranks, tmp_path, level):
    old, name = tiny_tensors("qwen3"), "model.layers.1.mlp.down_proj.weight"
    ranks, sent = start_ranks(save(tmp_path / "old", old), 2), {name: -old[name]}
    fresh = start_ranks(save(tmp_path / "new", old | sent), 2)

    def follow():
        with contextlib.suppress(EOFError):  # rank 0 has gone
            keeper.follow_staging()

    keeper = ranks[1].keeper
    Thread(target=follow, daemon=True).start()
    if level:
        reset(ranks, None, MEMORY_TAGS, level)
    weights = Pusher.to(ranks[0]).push(sent, partial=True)
    assert [ready.weights_digest for ready in reset(ranks, weights)] == [
        fresh[0].weights_digest
    ] * 2
    for ours, theirs in zip(ranks, fresh, strict=True):
        for name in (params := ours._model.params).named:
            np.testing.assert_array_equal(
                params.download(name), theirs._model.params.download(name)
            )


@pytest.mark.parametrize("name", ["gptq", "nvfp4-modelopt"])
def test_shards_in_4_bits_take_a_partial_push_and_make_the_whole(
    start_ranks, runtime, tmp_path, name
):
    old, new = (four_bit_tensors(name, step)[0] for step in (0, 1))
    sent = {key: values for key, values in new.items() if ".down_proj." in key}
    folder = write_four_bit_model(name, tmp_path / "new", old | sent)
    whole = start_worker(runtime, folder, False, data_dir=tmp_path / "data").lifecycle
    ranks = start_ranks(write_four_bit_model(name, tmp_path / "old"), 2)

    def follow(keeper):
        with contextlib.suppress(EOFError):  # rank 0 has gone
            keeper.follow_staging()

    Thread(target=follow, args=[ranks[1].keeper], daemon=True).start()
    reset(ranks, Pusher.to(ranks[0]).push(sent, partial=True))
    codes = min(key for key in whole._model.params.four_bit if ".down_proj." in key)
    pieces = [lifecycle._model.params.download(codes) for lifecycle in ranks]
    np.testing.assert_array_equal(np.hstack(pieces), whole._model.params.download(codes))
    assert_shards_make_the_whole(ranks, whole, tmp_path)


def test_no_rank_starts_on_a_nan_in_the_last_ranks_shard(start_ranks, tmp_path):
    tensors, name = tiny_tensors("qwen3"), "model.layers.1.mlp.up_proj.weight"
    tensors[name][-1, -1] = np.nan
    with pytest.raises(SluiceError, match=f"{name} holds NaN"):
        start_ranks(save(tmp_path / "model", tensors), 2)
