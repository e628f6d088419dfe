"""Whether a folder's model pools, and how, by its files and the flags."""

import codecs
import json

import pytest

from sluice.services.cli.vllm_flags import translate
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import check_overrides, read_served_config
from sluice.shared.model.pooling import PoolingConfig
from sluice.shared.settings import Settings
from tests.family_models import FAMILY_CONFIGS
from tests.pooling_models import EMBEDDERS, modules, write_json
from tests.tiny_models import COMMON

SAVED = EMBEDDERS["qwen3-embedding"][2] | {"config_sentence_transformers.json": {}}
SCORES = {"architectures": ["Qwen3ForSequenceClassification"]}
MEAN = PoolingConfig(modes=("mean",))
TWO = {"labels": ("LABEL_0", "LABEL_1"), "activation": "softmax", "pad_token_id": 2}


@pytest.fixture
def read(tmp_path):
    def read(files, **flags):
        write_json(tmp_path, {"config.json": COMMON | {"model_type": "qwen3"}})
        settings = Settings(model=str(write_json(tmp_path, files)), **flags)
        check_overrides(tmp_path, settings.hf_overrides)
        return read_served_config(tmp_path, settings)

    return read


def pooled_by(**keys):
    return SAVED | {"1_Pooling/config.json": keys}


@pytest.mark.parametrize(
    ("files", "flags", "pooling"),
    [
        ({}, {}, None),
        ({}, {"runner": "pooling"}, PoolingConfig()),
        ({}, {"convert": "embed"}, PoolingConfig()),
        ({"config.json": {"architectures": ["Qwen3Model"]}}, {}, PoolingConfig()),
        ({"config.json": {"architectures": ["Qwen3Model"], "tie_word_embeddings": True}}, {}, None),
        (SAVED, {}, PoolingConfig()),
        (SAVED, {"runner": "generate"}, None),
        ({"modules.json": modules("sentence_transformers.models", "LogitScore")}, {}, None),
        (SAVED | {"modules.json": modules("sentence_transformers.a.b", "Pooling")}, {},
         PoolingConfig(use_activation=False)),
        (pooled_by(), {}, MEAN),
        (pooled_by(pooling_mode_lasttoken=True, pooling_mode_cls_token=True), {},
         PoolingConfig(modes=("cls", "lasttoken"))),
        (SAVED, {"pooler_config": {"pooling_type": "MEAN", "step_tag_id": None}}, MEAN),
        (SAVED, {"pooler_config": {"normalize": False, "dimensions": "8"}},
         PoolingConfig(use_activation=False, dimensions=8)),
        (SAVED, {"hf_overrides": {"is_matryoshka": True}}, PoolingConfig()),
        ({"config.json": SCORES}, {}, PoolingConfig(**TWO)),
        ({}, {"hf_overrides": SCORES}, PoolingConfig(**TWO)),
        ({"config.json": SCORES}, {"pooler_config": {"use_activation": False}},
         PoolingConfig(**TWO, use_activation=False)),
    ],
)  # fmt: skip
def test_the_files_and_the_flags_say_how_it_pools(read, files, flags, pooling):
    assert read(files, **flags).pooling == pooling


def test_a_multimodal_classifier_has_its_labels_outside_its_text_config(tmp_path):
    outer = {"architectures": ["Gemma3ForSequenceClassification"], "id2label": {"0": "reward"}}
    write_json(tmp_path, {"config.json": FAMILY_CONFIGS["gemma3"] | outer})
    pooling = read_served_config(tmp_path, Settings(model="unused")).pooling
    assert pooling == PoolingConfig(labels=("reward",), activation="sigmoid", pad_token_id=2)


@pytest.mark.parametrize(
    ("files", "context"),
    [
        ({"sentence_bert_config.json": {"max_seq_length": 100}}, 100),
        ({"tokenizer_config.json": {"model_max_length": 200}}, 200),
        ({"tokenizer_config.json": {"model_max_length": 4000}}, 512),
        ({"tokenizer_config.json": {"model_max_length": int(1e30)}}, 512),
    ],
)
def test_the_saved_length_is_the_default_context(read, files, context):
    config = read(SAVED | files)
    assert (config.context_length(None), config.context_length(300)) == (context, 300)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_files_read_the_same_however_they_were_saved(read, tmp_path, encoding):
    expected = read(pooled_by())
    for name, content in pooled_by().items():
        text = json.dumps(content, indent=2).replace("\n", "\r\n")
        (tmp_path / name).write_bytes(codecs.encode(text, encoding))
    assert read_served_config(tmp_path, Settings(model="unused")) == expected


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        (SAVED | {"modules.json": modules("sentence_transformers.models", "Pooling", "Dense")}, {},
         "the modules Transformer, Pooling, Dense"),
        ({"modules.json": modules("their_code", "Pooling")}, {"runner": "pooling"}, "their_code"),
        ({"modules.json": {"0": "Pooling"}}, {}, "modules.json is not a valid list"),
        ({"modules.json": SAVED["modules.json"]}, {}, "1_Pooling has no config.json"),
        ({"modules.json": [SAVED["modules.json"][0], SAVED["modules.json"][1] | {"path": ".."}]},
         {}, "outside the folder"),
        (pooled_by(pooling_mode="median"), {}, "pooling_mode is .*median"),
        (SAVED | {"sentence_bert_config.json": {"do_lower_case": True}}, {}, "do_lower_case"),
        (SAVED | {"config_sentence_transformers.json": {"default_prompt_name": "q"}}, {},
         "default_prompt_name"),
        (SAVED | {"config.json": {"is_causal": False}}, {}, "both directions"),
        (SAVED, {"pooler_config": {"pooling_type": "ALL"}}, "--pooler-config .*ALL"),
        (SAVED, {"pooler_config": {"logit_mean": 1}}, "--pooler-config .*logit_mean"),
        (SAVED, {"pooler_config": {"dimensions": 65}}, "has 64 dimensions, and not 65"),
        (SAVED, {"runner": "generate", "convert": "embed"}, "--runner generate takes neither"),
        (SAVED, {"enable_return_routed_experts": True}, "generates nothing"),
        ({"config.json": SCORES}, {"runner": "generate"}, "cannot generate text"),
        ({"config.json": SCORES}, {"pooler_config": {"pooling_type": "MEAN"}}, "its last token"),
        ({"config.json": SCORES | {"num_labels": 0}}, {}, "num_labels is 0"),
        ({"config.json": SCORES | {"classifier_from_token": ["no"]}}, {}, "classifier_from_token"),
        ({"config.json": {"architectures": ["Qwen2ForRewardModel"]}}, {}, "Qwen2ForRewardModel"),
    ],
)  # fmt: skip
def test_what_cannot_be_served_is_refused_by_name(read, files, flags, cause):
    with pytest.raises(SluiceError, match=cause):
        read(files, **flags)


@pytest.mark.parametrize(
    ("given", "own"),
    [
        ("--task embed", {"--convert": "embed"}),
        ("--task embedding", {"--convert": "embed"}),
        ("--task classify", {"--convert": "classify"}),
        ("--task generate", {"--runner": "generate"}),
        (
            '--override-pooler-config {"normalize":false}',
            {"--pooler-config": '{"normalize":false}'},
        ),
    ],
)
def test_vllms_older_flags_are_respelt(given, own):
    flags = dict.fromkeys(["--runner", "--convert", "--pooler-config"], "one")
    assert translate(given.split(), flags).values == own
    with pytest.raises(SluiceError, match=r"--task reward\. .*/classify"):
        translate(["--task", "reward"], flags)
