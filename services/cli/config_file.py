"""Reads --config: a YAML file whose keys are flags."""

import json
from collections.abc import Mapping
from pathlib import Path

import yaml

from sluice.services.cli.command_line import Argument, Takes, Value, find_flag, switch_value
from sluice.services.cli.environment import PLACEHOLDER, RESTRICTING
from sluice.services.cli.flags import variable_of
from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import read_text

COMMA_LISTS = ("--allowed-hosts", "--admin-trusted-networks", "--allowed-weight-sources")
NULL = "tag:yaml.org,2002:null"
Entries = list[tuple[yaml.Node, yaml.Node]]


def read_config_file(path: str, known: Mapping[str, Takes]) -> list[Argument]:
    """Return the file's flags. An error names a line and never quotes it, as it may be a secret."""
    found: dict[tuple[str, ...], Argument] = {}
    line = 0
    text = read_text(Path(path).expanduser())
    try:
        merged, own = _entries(text)
        for key, node in (*own, *merged):
            line = key.start_mark.line
            argument = find_flag(f"--{str(key.value).removeprefix('--')}", known)
            if (value := _value(argument, node, known)) is None:
                continue
            argument.value = value
            first = found.setdefault((argument.flag, *argument.keys), argument)
            if first != argument and (key, node) in own:
                raise SluiceError(f"{argument.flag} is set twice, to different values.")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else line
        raise SluiceError(f"{path}, line {line + 1}: It is not YAML: {error.problem}.") from error
    except (SluiceError, yaml.YAMLError, TypeError, ValueError) as error:
        raise SluiceError(f"{path}, line {line + 1}: {error}") from error
    return list(found.values())


def _entries(text: str) -> tuple[Entries, Entries]:
    """Return the keys and values that the file merges in with `<<`, and its own."""
    documents = [one for one in yaml.compose_all(text, yaml.SafeLoader) if one.tag != NULL]
    if len(documents) != 1 or not isinstance(top := documents[0], yaml.MappingNode):
        raise SluiceError("The file must hold one YAML document, of lines such as `port: 8000`.")
    written = list(top.value)
    yaml.SafeLoader("").flatten_mapping(top)
    merged = [entry for entry in reversed(top.value) if entry not in written]
    return merged, [entry for entry in top.value if entry in written]


def _value(argument: Argument, node: yaml.Node, known: Mapping[str, Takes]) -> Value | None:
    """Return a value as the command line would have it, or None for one that is left out.

    A scalar keeps its text, where YAML would read the key 0123 as 83 and the name 3.10 as 3.1.
    """
    flag = argument.flag
    restricts = variable_of(flag[2:].replace("-", "_")) in RESTRICTING or flag.startswith("--ssl-")
    items = node.value if isinstance(node, yaml.SequenceNode) and not argument.keys else [node]
    if flag == "--config":
        raise SluiceError("One file cannot name another.")
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        if restricts:
            raise SluiceError(f"{flag} takes text. Put quotes around a value with `: ` or `{{`.")
        return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)
    texts = [item.value for item in items if item.tag != NULL]
    if restricts and not texts:
        raise SluiceError(f"{flag} is empty. Give it a value, or remove the line.")
    if restricts and any(map(PLACEHOLDER.fullmatch, texts)):
        raise SluiceError(f"{flag} refers to a variable, but the file's values are not expanded.")
    if not texts:
        return "null" if argument.keys else None
    if known[flag] == "nothing":
        return switch_value(argument, " ".join(texts))
    return ",".join(texts) if len(texts) == 1 or flag in COMMA_LISTS else texts
