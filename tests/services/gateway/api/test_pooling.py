"""Bodies of /v1/embeddings and /classify, answered by a real worker with no HTTP in between."""

import asyncio
import base64
import functools
import json
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from sluice.services.gateway.api.pooling.bodies import ClassifyBody, EmbeddingBody
from sluice.services.gateway.api.pooling.routes import prepare_classify, prepare_embeddings
from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.body import parse_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.text.served_model import ServedModel
from tests.pooling_models import (
    CHAT,
    CLASSIFIERS,
    EMBEDDERS,
    EOS,
    POOLING_MODELS,
    TEXTS,
    assert_close,
    pooling_golden,
    write_json,
    write_pooling_model,
)
from tests.services.worker.driver import generate, settings_for, start_worker
from tests.tiny_models import PROMPTS, VOCAB

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


class Served:
    def __init__(self, runtime, folder, **settings):
        self.model = ServedModel(settings_for(folder, **settings))
        self.start = functools.cache(lambda: start_worker(runtime, folder, False, **settings))
        self.claimed = []

    def prepare(self, in_batch=False, classifies=None, **fields):
        claim = SimpleNamespace(bytes=0, raise_to=self.claimed.append)
        context = SimpleNamespace(
            tenant="", claim=claim, account=SimpleNamespace(in_batch=in_batch)
        )
        if classifies is None:
            classifies = self.model.pooling and self.model.pooling.labels
        body = parse_body(
            json.dumps(fields).encode(), ClassifyBody if classifies else EmbeddingBody
        )
        prepare = prepare_classify if classifies else prepare_embeddings
        return asyncio.run(prepare(self, body, context))

    def reply(self, **fields):
        prepared = self.prepare(**fields)
        job, reply, worker = prepared.job, prepared.reply, self.start()
        params = self.model.sampling.resolve(job, worker.lifecycle.capacity.max_request_tokens)
        output = JobOutput(job, [], lambda size: None)
        for choice, [delta] in zip(
            output.choices, generate(worker, job.prompts, params), strict=True
        ):
            choice.add(delta)
        assert output.ended and not output.error
        written = b"".join(reply.whole(reply.take_from(output)))
        assert len(written) <= reply.json_bytes + 400
        return json.loads(written)

    def vectors(self, **fields):
        return [item.get("probs") or item["embedding"] for item in self.reply(**fields)["data"]]


@pytest.fixture(scope="module")
def served(cpu_runtime, tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    folder = functools.cache(lambda name: write_pooling_model(name, root / name))
    return functools.cache(lambda name, **settings: Served(cpu_runtime, folder(name), **settings))


@pytest.mark.parametrize("name", POOLING_MODELS)
def test_it_matches_the_oracle_with_the_same_bits_in_any_batch_and_chunks(served, name):
    together = served(name).vectors(input=TEXTS)
    assert_close(together, pooling_golden(name)["outputs"], 5e-4)
    assert [served(name).vectors(input=text)[0] for text in TEXTS] == together
    in_chunks = served(name, max_num_batched_tokens=7, max_num_seqs=3)
    assert in_chunks.vectors(input=TEXTS[::-1]) == together[::-1]


@pytest.mark.parametrize("name", ["qwen3-embedding", "every-mode", "three-classes"])
def test_so_do_the_reference_ops(served, name):
    found = served(name, cpu_ops="paddle").vectors(input=TEXTS)
    assert_close(found, pooling_golden(name)["outputs"], 5e-4)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_names_its_label_and_gives_raw_scores_of_a_text_or_a_chat(served, name):
    golden, data = pooling_golden(name), served(name).reply(input=TEXTS)["data"]
    assert [item["label"] for item in data] == golden["labels"]
    assert [item["index"] for item in data] == [*range(len(TEXTS))]
    assert data[0]["num_classes"] == len(golden["chat"])
    assert_close(served(name).vectors(input=TEXTS, use_activation=False), golden["logits"], 5e-4)
    assert_close(served(name).vectors(messages=CHAT, activation=False), [golden["chat"]], 5e-4)


def test_prompts_dimensions_and_truncation_are_those_of_sentence_transformers(served):
    model, golden = served("qwen3-embedding"), pooling_golden("qwen3-embedding")
    assert_close(model.vectors(input=TEXTS[1], prompt_name="query"), [golden["query"]])
    assert_close(model.vectors(input=TEXTS[1], dimensions=8), [golden["cut"]])
    assert_close(model.vectors(input=TEXTS[3], truncate_prompt_tokens=6), [golden["truncated"]])
    [raw] = np.array(model.vectors(input=TEXTS[1], normalize=False))
    assert np.linalg.norm(raw) > 2
    assert_close(raw / np.linalg.norm(raw), golden["outputs"][1])


@pytest.mark.parametrize(
    ("name", "fields", "tokens"),
    [
        ("qwen3-embedding", {"input": "w7 w8"}, [[7, 8, EOS]]),
        ("qwen3-embedding", {"input": "w7 w8", "add_special_tokens": False}, [[7, 8]]),
        ("qwen3-embedding", {"input": [7, 8]}, [[7, 8]]),
        ("qwen3-embedding", {"input": [[7], [8, 9]]}, [[7], [8, 9]]),
        ("qwen3-embedding", {"input": [7, 8, 9], "truncate_prompt_tokens": 2}, [[7, 8]]),
        (
            "qwen3-embedding",
            {"input": "w7 w8 w9", "truncate_prompt_tokens": 2, "truncation_side": "left"},
            [[9, EOS]],
        ),
        ("every-mode", {"input": ["w7"]}, [[11, 12, 7]]),
        ("every-mode", {"input": ["w7"], "prompt_name": ""}, [[7]]),
        ("every-mode", {"input": [7]}, [[7]]),
        ("reward", {"input": [2, 2]}, [[2]]),
        ("reward", {"messages": CHAT[:1], "add_generation_prompt": True}, [[3, 5, 20, 21, 6, 10]]),
    ],
)
def test_each_form_of_input_becomes_these_tokens(served, name, fields, tokens):
    assert served(name).prepare(**fields).job.prompts == tokens


@pytest.mark.parametrize(
    ("fields", "dtype"),
    [
        ({}, "<f4"),
        ({"endianness": "big"}, ">f4"),
        ({"embed_dtype": "float16"}, "<f2"),
        ({"embed_dtype": "bfloat16"}, ml_dtypes.bfloat16),
    ],
)
def test_base64_holds_the_same_numbers(served, fields, dtype):
    model = served("qwen3-embedding")
    [floats] = model.vectors(input="w7", dimensions=9)
    [packed] = model.vectors(input="w7", dimensions=9, encoding_format="base64", **fields)
    assert base64.b64decode(packed) == np.array(floats, "f4").astype(dtype).tobytes()


def test_an_input_may_fill_the_whole_context(served):
    model, tokens = served("qwen3-embedding", max_model_len=16), PROMPTS[2]
    reply = model.reply(input=tokens, truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == 16
    assert [reply["data"][0]["embedding"]] == served("qwen3-embedding").vectors(input=tokens[:16])
    with pytest.raises(ApiError, match=r"is 16 tokens, but the prompt has 17\. truncate_"):
        model.prepare(input=[tokens[:3], tokens[:17]])


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("qwen3-embedding", {}, "either input or messages"),
        ("qwen3-embedding", {"input": "w7", "messages": CHAT}, "either input or messages"),
        ("qwen3-embedding", {"input": []}, "no tokens"),
        ("qwen3-embedding", {"input": [[7], []]}, "no tokens"),
        ("qwen3-embedding", {"input": ["w7", 7]}, "input must be a string, a list of token ids"),
        ("qwen3-embedding", {"input": [VOCAB]}, "out of vocabulary"),
        ("qwen3-embedding", {"input": [2**70]}, "64 bits"),
        ("qwen3-embedding", {"input": ["w7"] * 2049}, "2049 prompts; the most is 2048"),
        ("qwen3-embedding", {"input": "w7", "dimensions": 0}, "Invalid dimensions"),
        ("qwen3-embedding", {"input": "w7", "dimensions": 73}, "vectors have 72"),
        ("qwen3-embedding", {"input": "w7", "encoding_format": "bytes"}, "encoding_format"),
        ("qwen3-embedding", {"input": "w7", "truncate_prompt_tokens": 0}, "leave no input"),
        ("qwen3-embedding", {"input": "w7", "prompt_name": "q"}, "It has query, document"),
        ("qwen3-embedding", {"input": [7], "prompt_name": "query"}, "input to be text"),
        ("qwen3-embedding", {"input": "w7", "input_type": "query"}, "input_type is not supp"),
        ("qwen3-embedding", {"input": "w7", "chat_template": "x"}, "chat_template is not supp"),
        ("qwen3-embedding", {"input": "w7", "model": "other"}, "does not exist"),
        ("qwen3-embedding", {"input": "w7", "classifies": True}, "Use /v1/embeddings"),
        ("reward", {"input": "w7", "classifies": False}, "Use /classify"),
        ("reward", {"input": "w7", "dimensions": 1}, "dimensions is not supported"),
        ("reward", {"messages": [{"role": "user", "content": [IMAGE]}]}, "(?i)image"),
        ("reward", {"input": ""}, "no tokens"),
    ],
)
def test_a_bad_request_is_refused_by_name(served, name, fields, cause):
    with pytest.raises(ApiError, match=cause) as refused:
        served(name).prepare(**fields)
    assert refused.value.status in (400, 404)


def test_the_folder_can_forbid_sizes_and_prompts_and_the_flags_embeddings(cpu_runtime, tmp_path):
    files = {"1_Pooling/config.json": {"include_prompt": False}}
    folder = write_json(write_pooling_model("every-mode", tmp_path), files)
    model = Served(cpu_runtime, folder, hf_overrides={"matryoshka_dimensions": [8, 16]})
    assert model.prepare(input="w7", dimensions=16, prompt_name="document").job.prompts == [[7]]
    with pytest.raises(ApiError, match="this model takes 8, 16"):
        model.prepare(input=[7], dimensions=12)
    with pytest.raises(ApiError, match="include_prompt"):
        model.prepare(input="w7")
    with pytest.raises(ApiError, match="--runner pooling"):
        Served(cpu_runtime, folder, runner="generate").prepare(input="w7")


def test_vectors_are_claimed_or_refused_before_they_are_computed(served, monkeypatch):
    model, inputs = served(next(iter(EMBEDDERS))), [[7]] * 100
    monkeypatch.setattr(limits, "MAX_BATCH_REPLY_BYTES", 60_000)
    model.prepare(input=inputs)
    assert model.claimed[-1] >= 100 * 72 * 4
    model.prepare(input=inputs, in_batch=True, encoding_format="base64")
    with pytest.raises(ApiError, match=r"100 vectors could take \d+ bytes as JSON, in a batch"):
        model.prepare(input=inputs, in_batch=True)
    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 60_000)
    with pytest.raises(ApiError, match="of the gateway's memory"):
        model.prepare(input=inputs)
