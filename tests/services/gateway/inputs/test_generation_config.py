"""Each setting of generation_config.json that changes a result is applied, or warned of."""

import json

import pytest

from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.options import Options
from sluice.services.gateway.inputs.sampling import SamplingRules, read_defaults


@pytest.fixture
def resolve(tmp_path):
    """Gives a request's sampling parameters and its stop strings."""

    def resolve(config, file="generation_config.json", **fields):
        (tmp_path / file).write_text(json.dumps(config))
        rules = SamplingRules(10, {1}, read_defaults(tmp_path), "raw_logprobs")
        asked = {"prompt_field": "prompt", "top_logprobs": None, "prompt_top_logprobs": None}
        job = Job(options=Options(**fields), prompts=[[3]], stream=False, **asked)
        return rules.resolve(job, 100)[0], job.options.stop_strings

    return resolve


def test_do_sample_false_is_greedy_unless_the_request_has_a_temperature(resolve):
    config = {"do_sample": False, "temperature": 0.6}
    assert resolve(config)[0].temperature == 0
    assert resolve(config, temperature=0.9)[0].temperature == 0.9
    assert resolve(config | {"do_sample": True})[0].temperature == 0.6


@pytest.mark.parametrize("stops", ["END", ["END"]])
def test_stop_strings_serve_a_request_that_has_none(resolve, stops):
    assert resolve({"stop_strings": stops})[1] == ["END"]
    assert resolve({"stop_strings": stops}, stop="mine")[1] == ["mine"]
    assert resolve({"stop_strings": stops}, ignore_eos=True)[1] == []


def test_a_model_with_no_such_file_has_its_defaults_in_its_config(resolve):
    assert resolve({"top_k": 3, "vocab_size": 10}, "config.json")[0].top_k == 3


@pytest.mark.parametrize(
    "setting",
    [
        {"bad_words_ids": [[4]]},
        {"begin_suppress_tokens": [4]},
        {"forced_bos_token_id": 0},
        {"sequence_bias": [[[4], -1.0]]},
        {"min_length": 5},
        {"max_length": 50},
        {"eta_cutoff": 0.1},
        {"guidance_scale": 2},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_not_applied_is_named(resolve, caplog, setting):
    resolve(setting | {"use_cache": True, "num_beams": 1, "transformers_version": "5.0"})
    [(key, value)] = setting.items()
    assert caplog.messages == [f"generation_config.json sets {key}={value}, which is not applied."]
