"""Turns a command line written for `vllm serve` into Sluice's own flags.

A flag that only tunes vLLM's engine is dropped with a note. One that would change results, and
that Sluice lacks, is refused.
"""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from sluice.services.cli import vllm_table as table
from sluice.services.cli.command_line import Argument, Takes, Value, json_object, merge, split
from sluice.services.cli.config_file import read_config_file
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.messages import MAX_TOP_LOGPROBS
from sluice.shared.settings import MAX_ROWS
from sluice.shared.speculation import method_of

# Values that Sluice spells otherwise. None is the same as leaving the flag out.
RENAMED_VALUES: dict[str, dict[str, str | None]] = {
    "--generation-config": {"vllm": "none"},
    "--load-format": {"safetensors": "auto", "hf": "auto"},
    "--quantization": {"None": None, "fp8_per_channel": "fp8"},
}
# Values that ask for nearly what another gives: that other, and the note.
NEAR_VALUES = [
    (
        "--load-format",
        "fastsafetensors instanttensor runai_streamer ipc_cache modelexpress mistral",
        "auto",
        "the weights are read from the model's safetensors, in transformers' layout",
    ),
    ("--quantization", "fp8_per_tensor fp8_per_block", "fp8", "each row of a weight gets a scale"),
    (
        "--quantization",
        "compressed-tensors modelopt modelopt_fp4 modelopt_mixed fbgemm_fp8 mxfp4 gpt_oss_mxfp4 "
        "awq awq_marlin auto_awq gptq gptq_marlin auto_gptq moe_wna16 auto-round inc",
        None,
        "a checkpoint's own config says how it is quantised",
    ),
    ("--kv-cache-dtype", "bfloat16 float16", "auto", "the KV cache has the type of --dtype"),
]
# The values that the flags above may have besides, and the advice for any other.
OWN_VALUES = {
    "--quantization": (["fp8"], table.ONLY_FP8),
    "--load-format": (["auto", "dummy"], "Save the model as safetensors, in transformers' layout."),
}
DRAFT_METHODS = {"eagle", "draft_model", "medusa", "mlp_speculator"}
DRAFT_METHODS |= {"dflash", "dspark", "dfly", "single_forward", "double_forward"}
# vLLM's connectors that, in the role kv_both, only keep KV outside the card.
CACHE_CONNECTORS = ("LMCache", "Offloading", "SimpleCPUOffload", "MooncakeStore", "FlexKV")


def _listed(names: str) -> Iterator[tuple[str, Takes, list[str]]]:
    """Yield each flag of one of the table's lists, what it takes, and its accepted values."""
    for entry in names.split():
        name, equals, values = entry.partition("=")
        takes: Takes = "several" if values == "*" else "one" if equals else "nothing"
        yield f"--{name}", takes, values.split("|") if values.strip("*") else []


IGNORED = {flag: why for why, names in table.IGNORED.items() for flag, _, _ in _listed(names)}
LACKING = {
    flag: (accepted, advice)
    for advice, names in table.LACKING.items()
    for flag, _, accepted in _listed(names)
}
VLLM_FLAGS = {
    flag: takes
    for names in (*table.IGNORED.values(), *table.LACKING.values(), table.CONDITIONAL)
    for flag, takes, _ in _listed(names)
}


@dataclass
class Translation:
    """A command line in Sluice's own terms."""

    values: dict[str, Value] = field(default_factory=dict)  # by flag; MODEL is --model
    variables: dict[str, str] = field(default_factory=dict)  # for the hub's client
    notes: list[str] = field(default_factory=list)  # to log, a line each

    @property
    def arguments(self) -> list[str]:
        words = [_word(flag, value) for flag, value in self.values.items() if flag != "--model"]
        return [*words, "--", str(self.values["--model"])] if "--model" in self.values else words


def translate(arguments: list[str], own: Mapping[str, Takes]) -> Translation:
    """Translate the arguments after a service's name, and their --config. `own` are its flags."""
    known: dict[str, Takes] = {**VLLM_FLAGS, **own, "--model": "one", "--config": "one"}
    line, given = Translation(), split(arguments, known)
    paths = [str(one.value) for one in given if one.flag == "--config"]
    if len(paths) > 1:
        raise SluiceError("--config is given twice. Put all the flags into one file.")
    if paths := paths or [path for path in [os.environ.get("SLUICE_CONFIG")] if path]:
        if not paths[0]:
            raise SluiceError("--config is empty. Give it a file, or leave it out.")
        merge(line.values, read_config_file(paths[0], known))
    _find_model(given, in_config="--model" in line.values)
    merge(line.values, [one for one in given if one.flag != "--config"])
    for step in (
        _hub, _values, _drafts, _structured_outputs, _kv_transfer, _weight_transfer, _max_logprobs,
        _max_rows, _task, _ranks, _rest,
    ):  # fmt: skip
        step(line)
    return line


def _find_model(given: list[Argument], *, in_config: bool) -> None:
    """Take MODEL from the end of a flag's values, as in `--api-key KEY MODEL`, if it is there."""
    models = [one for one in given if one.flag == "--model"]
    if len(models) > 1:
        raise SluiceError("MODEL is given twice, or a flag has more values than it takes.")
    lists = [one.value for one in given if isinstance(one.value, list)]
    if models or in_config or not lists:
        return
    if len(lists) > 1 or os.environ.get("SLUICE_MODEL"):
        raise SluiceError("Give MODEL first, or it cannot be told from a flag's several values.")
    given.append(Argument("--model", [], lists[0].pop()))


def _hub(line: Translation) -> None:
    values = line.values
    if folder := values.pop("--download-dir", None):
        line.variables["HF_HUB_CACHE"] = str(folder)
    if (token := values.pop("--hf-token", True)) not in (True, "true", "True"):
        line.variables["HF_TOKEN"] = str(token)
    revision = "main" if "--tokenizer" in values else values.get("--revision", "main")
    if values.pop("--tokenizer-revision", revision) != revision:
        raise _lacking("--tokenizer-revision", "Download it, and give its folder as --tokenizer.")


def _values(line: Translation) -> None:
    """Respell the values of the flags that Sluice has too."""
    for flag, value in list(line.values.items()):
        own = RENAMED_VALUES.get(flag, {}).get(str(value), value)
        for near_flag, near_values, nearest, note in NEAR_VALUES:
            if flag == near_flag and value in near_values.split():
                own = nearest
                line.notes.append(f"{flag} {value} is taken as {nearest or 'unset'}: {note}.")
        if own is None:
            del line.values[flag]
        elif flag in OWN_VALUES and own not in OWN_VALUES[flag][0]:
            raise _lacking(f"{flag} {value}", OWN_VALUES[flag][1])
        else:
            line.values[flag] = own


def _drafts(line: Translation) -> None:
    """Drop the drafts that Sluice lacks: they change the speed, and never the output."""
    flag = "--speculative-config"
    if flag not in line.values:
        return
    config = json_object(flag, line.values[flag])
    method = method_of(*(config.get(key) and str(config[key]) for key in ("method", "model")))
    if (rule := config.get("rejection_sample_method", "standard")) not in table.LOSSLESS_REJECTION:
        raise _lacking(
            f"{flag}.rejection_sample_method {rule}",
            "Leave it out: drafts never change the output.",
        )
    unused = [key for key in config if key in table.DRAFT_TUNING]
    is_apart = method == "mtp" and config.get("method") and config.get("model")
    if is_apart and config["model"] == line.values.get("--model"):
        is_apart, unused = False, [*unused, "model"]
    if is_apart or method in DRAFT_METHODS or method.endswith("_mtp"):
        del line.values[flag]
        how = "a head for mtp in another folder" if is_apart else method
        line.notes.append(f"{flag} has no effect: Sluice does not draft by {how}.")
    elif unused:
        line.values[flag] = json.dumps({key: config[key] for key in config if key not in unused})
        keys = ", ".join(unused)
        line.notes.append(f"{flag}'s {keys} has no effect: Sluice tunes its own drafts.")


def _structured_outputs(line: Translation) -> None:
    flag = "--structured-outputs-config"
    for key, value in json_object(flag, line.values.pop(flag, "{}")).items():
        if key == "reasoning_parser" and value:
            line.values.setdefault("--reasoning-parser", str(value))
        elif key in ("backend", "disable_fallback", "disable_any_whitespace") or not value:
            line.notes.append(f"{flag}.{key} has no effect: grammars go through llguidance.")
        else:
            raise _lacking(
                f"{flag}.{key}", "A grammar holds as it is written, after the reasoning."
            )


def _kv_transfer(line: Translation) -> None:
    flag = "--kv-transfer-config"
    if not (config := json_object(flag, line.values.pop(flag, "{}"))):
        return
    is_cache = str(config.get("kv_connector")).startswith(CACHE_CONNECTORS)
    if not is_cache or config.get("kv_role") != "kv_both":
        raise _lacking(flag, "For prefill and decode on separate cards, use --prefill-replicas.")
    line.notes.append(f"{flag} has no effect: --swap-space and --kv-store keep KV off the card.")


def _weight_transfer(line: Translation) -> None:
    flag = "--weight-transfer-config"
    if flag not in line.values:
        return
    if (backend := json_object(flag, line.values.pop(flag)).get("backend", "nccl")) != "nccl":
        raise _lacking(f"{flag} with the backend {backend}", "Use nccl, or update from a folder.")
    line.notes.append(f"{flag} has no effect: the routes for pushed weights need no switch.")


def _max_logprobs(line: Translation) -> None:
    flag = "--max-logprobs"
    if (most := str(line.values.pop(flag, 0))) not in map(str, range(MAX_TOP_LOGPROBS + 1)):
        raise _lacking(f"{flag} {most}", f"A request may ask for up to {MAX_TOP_LOGPROBS}.")


def _max_rows(line: Translation) -> None:
    flag = "--max-num-seqs"
    if (rows := str(line.values.get(flag))).isdecimal() and int(rows) > MAX_ROWS:
        line.values[flag] = str(MAX_ROWS)
        line.notes.append(f"{flag} {rows} is taken as {MAX_ROWS}, the most that run at once.")


def _task(line: Translation) -> None:
    """Respell the flag that vLLM has since split into --runner and --convert."""
    task = str(line.values.pop("--task", "auto"))
    if task in ("embed", "embedding", "classify"):
        line.values.setdefault("--convert", task.removesuffix("ding"))
    elif task == "generate":
        line.values.setdefault("--runner", task)
    elif task != "auto":
        raise _lacking(f"--task {task}", "A model with a `score` head is served on /classify.")


def _ranks(line: Translation) -> None:
    """Make ranks of all the cards that vLLM would spread the model over: it may need them all."""
    values, experts = line.values, "--enable-expert-parallel"
    replicas = values.get("--replicas", "1")
    if values.pop("--data-parallel-size-local", replicas) != replicas:
        raise _lacking("--data-parallel-size-local", table.ONE_MACHINE)
    if (stages := values.pop("--pipeline-parallel-size", "1")) != "1":
        _multiply_ranks(line, "--pipeline-parallel-size", stages)
    if values.pop(experts, False):
        if replicas == "1":
            line.notes.append(f"{experts} has no effect: each rank has a slice of every expert.")
        else:
            values["--replicas"] = "1"
            _multiply_ranks(line, f"--data-parallel-size with {experts}", replicas)


def _multiply_ranks(line: Translation, cause: str, factor: Value) -> None:
    flag = "--tensor-parallel-size"
    try:
        size = int(str(line.values.get(flag, 1))) * int(str(factor))
    except ValueError as error:
        raise SluiceError(f"{flag} and {cause} must be whole numbers.") from error
    line.values[flag] = str(size)
    line.notes.append(f"{cause} is taken as further ranks, for a {flag} of {size}.")


def _rest(line: Translation) -> None:
    for flag in [flag for flag in line.values if flag in VLLM_FLAGS]:
        value = line.values.pop(flag)
        if flag in IGNORED:
            name = _word(flag, value is not False)
            line.notes.append(f"{name} has no effect: {IGNORED[flag]}.")
            continue
        accepted, advice = LACKING[flag]
        if value not in (False, *accepted):
            raise _lacking(f"{flag} {value}" if accepted else flag, advice)


def _word(flag: str, value: Value) -> str:
    if isinstance(value, bool):
        return flag if value else f"--no-{flag[2:]}"
    if isinstance(value, list):
        value = value[0] if len(value) == 1 else json.dumps(value)
    return f"{flag}={value}"


def _lacking(what: str, advice: str) -> SluiceError:
    return SluiceError(f"Sluice does not have {what}. {advice}")
