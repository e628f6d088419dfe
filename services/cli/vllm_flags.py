"""Translates, ignores or refuses the flags of `vllm serve` that Sluice does not have itself."""

import difflib
import os
import re
import sys

from sluice.shared.errors import SluiceError

RENAMED = {
    "--num-gpu-blocks-override": "--num-device-blocks",
    "--shutdown-timeout": "--drain-timeout",
    "--kv-offloading-size": "--swap-space",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--replicas",
    "--data-parallel-size": "--replicas",
    "-q": "--quantization",
    "-asc": "--api-server-count",
}

RENAMED_VALUES = {
    ("--generation-config", "vllm"): "none",
    ("--load-format", "safetensors"): "auto",
}
SIZES = ("--max-model-len", "--max-num-batched-tokens")
LISTS = ("--served-model-name", "--api-key")  # vLLM takes several values for each
UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}

# Switches that ask for what Sluice does anyway.
NEEDLESS = {
    "--enable-auto-tool-choice": "tool calls are parsed whenever a request has tools",
    "--enable-reasoning": "reasoning is parsed whenever the template has it",
    "--enable-chunked-prefill": "prefill is always chunked",
    "--async-scheduling": "the scheduler always runs ahead",
    "--enable-prompt-tokens-details": "usage always has cached_tokens",
    "--enable-sleep-mode": "the server can always sleep",
    "--trust-remote-code": "Sluice runs no model's code, and serves the architectures that it has",
    "--disable-log-requests": "requests are not logged by default",
    "--disable-log-stats": "statistics are not logged",
    "--disable-uvicorn-access-log": "requests are not logged by default",
}

# Flags with a value: the values that ask for what Sluice does anyway, and what to do otherwise.
ONE_DEVICE = "A replica runs on one device, or on --tensor-parallel-size cards of one machine."
NEUTRAL = {
    "--pipeline-parallel-size": (["1"], ONE_DEVICE),
    "--tokenizer-mode": (["auto", "hf"], "The tokenizer is always read from tokenizer.json."),
    "--scheduling-policy": (["fcfs", "priority"], "Requests run by priority, then by arrival."),
    "--guided-decoding-backend": (["auto", "guidance"], "Grammars always go through llguidance."),
    "--chat-template-content-format": (["auto", "string"], "A template always gets strings."),
    "--max-logprobs": ([str(count) for count in range(21)], "A request may ask for up to 20."),
    "--runner": (["auto", "generate"], "Sluice only generates."),
    "--task": (["auto", "generate"], "Sluice only generates."),
}

# The first entry with a word that is in the flag gives the advice.
LACKING = [
    (["lora"], "Merge the adapter into the model's weights."),
    (["quantiz"], "There is --quantization fp8, and checkpoints in FP8 need no flag."),
    (["spec-", "speculative"], "Give --speculative-config as one JSON object, for n-grams."),
    (["-mm-", "media", "video"], "Sluice serves text models."),
    (["parallel", "distributed", "nnodes", "node-rank", "master-"], ONE_DEVICE),
    (["hf-overrides", "rope-"], "Edit config.json in a copy of the model's folder."),
    (["override-generation"], "Edit generation_config.json in a copy of the model's folder."),
    (["return-tokens-as-token-ids"], "Send `return_tokens_as_token_ids` with each request."),
    (["download-dir"], "Set HF_HUB_CACHE."),
    (["hf-token"], "Set HF_TOKEN."),
    (["device-ids"], "Set CUDA_VISIBLE_DEVICES."),
    (["kv-cache-memory"], "Use --num-device-blocks or --gpu-memory-utilization."),
    (["kv-transfer", "kv-offloading"], "See --kv-store and --prefill-replicas."),
    (["cpu-offload"], "The weights must fit on the device."),
    (["compilation", "cudagraph"], "CUDA graphs need no setting; --enforce-eager turns them off."),
    (["chunked-prefill"], "Prefill is always chunked, by --max-num-batched-tokens."),
]


def translate(arguments: list[str], own: dict[str, bool]) -> list[str]:
    """Rewrite the arguments after `serve`. `own` says which of Sluice's flags take a value."""
    kept: list[str] = []
    words, models, listed = iter(arguments), 0, None
    for word in words:
        given, equals, value = word.partition("=")
        flag = RENAMED.get(given, given)
        models += flag == "--model" or not word.startswith("-")
        if not word.startswith("-") and len(kept) > 1 and kept[-2] in LISTS:
            listed = kept[-2]
        if listed and models > 1:
            raise SluiceError(f"{listed} takes one value in Sluice.")
        if not word.startswith("-") or word == "--" or own.get(flag) is False:
            kept.append(word)
        elif flag in own or flag in NEUTRAL or flag == "--model":
            if (found := value if equals else next(words, None)) is None:
                raise SluiceError(f"{given} needs a value.")
            kept += _with_value(flag, found, flag in own)
        elif flag in NEEDLESS:
            print(f"{flag} is not needed: {NEEDLESS[flag]}.", file=sys.stderr)
        else:
            raise SluiceError(f"Sluice does not have {given}. {_advice(flag, list(own))}")
    return kept


def adopt_api_key() -> None:
    """Take VLLM_API_KEY as the API key, or a server that it guarded would come up open."""
    if (key := os.environ.get("VLLM_API_KEY")) and not os.environ.get("SLUICE_API_KEY"):
        os.environ["SLUICE_API_KEY"] = key


def _with_value(flag: str, value: str, is_own: bool) -> list[str]:
    if flag == "--model":
        return [value]
    if not is_own:
        neutral, advice = NEUTRAL[flag]
        if value not in neutral:
            raise SluiceError(f"Sluice does not have {flag} {value}. {advice}")
        return []
    if flag in SIZES and (size := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        value = str(round(float(size[1]) * UNITS[size[2]]))
    return [flag, RENAMED_VALUES.get((flag, value), value)]


def _advice(flag: str, own: list[str]) -> str:
    for parts, advice in LACKING:
        if any(part in flag for part in parts):
            return advice
    if close := difflib.get_close_matches(flag, own, 1, cutoff=0.85):
        return f"Did you mean {close[0]}?"
    return "`sluice serve --help` lists its flags, and docs/from-vllm.md compares them with vLLM's."
