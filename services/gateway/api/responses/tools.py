"""The Responses API's tools, each as a plain function for the model to call.

A namespace's tools get its name as a prefix, and a custom tool takes its text as one argument.
Hosted tools, which OpenAI's servers would run, are left out.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import (
    ChosenFunction,
    ChosenTool,
    Function,
    FunctionName,
    Tool,
)

T = TypeVar("T")
Choice = Literal["auto", "none", "required"] | ChosenTool

SEARCH = "tool_search"
SEARCH_DESCRIPTION = "Search for more tools. Those that it finds can then be called."
CUSTOM_ARGUMENT = "input"


class CustomFormat(Struct):
    """The grammar of a custom tool's input, if it has one."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class OfferedTool(Struct):
    """A tool that the client runs, with the name of the namespace that it is in."""

    type: Literal["function", "custom", "tool_search"]
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    defer_loading: bool | None = None
    namespace: FunctionName | None = None


class ToolNamespace(Struct):
    """A named group of tools."""

    name: FunctionName
    tools: list[dict[str, Any]]
    description: str | None = None


class ToolName(Struct):
    """A tool as tool_choice names it."""

    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Struct):
    """A tool_choice that narrows the tools."""

    tools: list[ToolName]
    mode: Literal["auto", "required"] = "auto"


class Toolbox:
    """The tools of one request, by the names that the model knows them by."""

    def __init__(self, declared: list[dict[str, Any]], loaded: list[dict[str, Any]]) -> None:
        """Read the request's own tools, and those that its input items have loaded."""
        self.by_name: dict[str, OfferedTool] = {}
        self._hosted: list[str] = []
        tools = list(self._read(declared, None))
        can_search = any(tool.type == SEARCH for tool in tools)
        self._add(tool for tool in tools if not (can_search and tool.defer_loading))
        self._add(self._read(loaded, None))

    def offer(self, choice: str | dict[str, Any]) -> tuple[list[Tool], Choice]:
        """The functions to show the model, and a chat's tool_choice among them."""
        tools, hosted = self.by_name, self._hosted
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = _checked(choice, AllowedTools, "tool_choice")
            names = {self._name_of(name) for name in allowed.tools}
            tools = {name: tool for name, tool in tools.items() if name in names}
            choice, hosted = allowed.mode, [name.type for name in allowed.tools]
        functions = [Tool(function=_as_function(name, tool)) for name, tool in tools.items()]
        if isinstance(choice, dict):
            chosen = _checked(choice, ToolName, "tool_choice")
            if (name := self._name_of(chosen)) is None:
                raise _forced(chosen.type)
            return functions, ChosenTool(ChosenFunction(name))
        if choice == "required" and hosted and not functions:
            raise _forced(hosted[0])
        return functions, choice  # type: ignore[return-value]

    def _name_of(self, chosen: ToolName) -> str | None:
        """The function that tool_choice names. None for a hosted tool."""
        if chosen.type == SEARCH and SEARCH in self.by_name:
            return SEARCH
        if chosen.type not in ("function", "custom"):
            return None
        name = flat_name(chosen.namespace, chosen.name or "")
        if name in self.by_name:
            return name
        inner = [flat for flat, tool in self.by_name.items() if tool.name == name]
        if len(inner) != 1:
            problem = f"tool_choice names {name[:256]!r}, which is not one of the tools."
            raise ApiError(problem, "tool_choice")
        return inner[0]

    def _add(self, tools: Iterable[OfferedTool]) -> None:
        for tool in tools:
            name = flat_name(tool.namespace, tool.name)
            known = self.by_name.setdefault(name, tool)
            if (known.type, known.namespace) != (tool.type, tool.namespace):
                raise ApiError(f"Two different tools would both be named {name!r}.", "tools")
            if len(self.by_name) > limits.MAX_TOOLS:
                raise ApiError(f"There are more than {limits.MAX_TOOLS} tools.", "tools")
            self.by_name[name] = tool

    def _read(self, given: list[dict[str, Any]], namespace: str | None) -> Iterator[OfferedTool]:
        for fields in given:
            match fields:
                case {"type": "function" | "custom"}:
                    yield _checked(fields | {"namespace": namespace}, OfferedTool, "tools")
                case {"type": "tool_search", "execution": "client"}:
                    yield _checked(fields | {"name": SEARCH}, OfferedTool, "tools")
                case {"type": "namespace"} if namespace is None:
                    group = _checked(fields, ToolNamespace, "tools")
                    about = group.description  # said once, by the group's first tool
                    for tool in self._read(group.tools, group.name):
                        tool.description, about = _paragraphs(about, tool.description), None
                        yield tool
                case {"type": str(kind)} if kind != "namespace":
                    self._hosted.append(kind)
                case _:
                    raise ApiError("Each tool needs a type, and namespaces cannot nest.", "tools")


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """A custom tool's text, from the arguments of its function. If they are amiss, all of them."""
    try:
        [text] = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except (ValueError, RecursionError):
        return arguments
    return text


def _as_function(name: str, tool: OfferedTool) -> Function:
    description, parameters, strict = tool.description, tool.parameters, tool.strict
    if tool.type == SEARCH:
        description = description or SEARCH_DESCRIPTION
        parameters = parameters or _one_string("query", {})
    elif tool.type == "custom":
        rule = {"description": "The tool's whole input, as plain text."}
        grammar = tool.format if tool.format and tool.format.type == "grammar" else None
        if grammar and grammar.syntax == "regex":
            rule["pattern"], strict = f"^(?:{grammar.definition})$", True
        elif grammar:
            rule["description"] += f" It must follow this Lark grammar:\n{grammar.definition}"
        parameters = _one_string(CUSTOM_ARGUMENT, rule)
    return Function(name, description, parameters, strict)


def _one_string(name: str, rule: dict[str, str]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {name: {"type": "string"} | rule},
        "required": [name],
        "additionalProperties": False,
    }


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None


def _checked(fields: dict[str, Any], kind: type[T], field: str) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        name = str(fields.get("name") or fields.get("type"))[:80]
        raise ApiError(f"Invalid {name!r} in {field}: {error}.", field) from error


def _forced(kind: str) -> ApiError:
    problem = f"tool_choice forces the hosted tool {kind[:80]!r}, which this server does not run."
    return ApiError(f"{problem} Offer it as a function.", "tool_choice", code="unsupported_tool")
