"""Fits tools, earlier calls and the reasoning effort to what one chat template can render.

What a template needs is found by trying it on sample chats, once, when the server starts.
"""

import hashlib
import itertools
import json
import re
from typing import Any, get_args

from sluice.services.gateway.inputs.openai_bodies import ReasoningEffort
from sluice.services.gateway.text.chat_messages import Message
from sluice.services.gateway.text.chat_template import ChatTemplate
from sluice.services.gateway.text.parsers import detect
from sluice.services.gateway.text.parsers.formats import HARMONY, ToolFormat

EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)  # rising
HARMONY_EFFORTS = ("low", "medium", "high")
FUNCTION_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}
NINE_CHARACTERS = re.compile("[A-Za-z0-9]{9}")
CALL_NUMBER = re.compile(r":([0-9]{1,6})\Z")

QUESTION, ANSWER = "Will it rain?", "It will."
USER = {"role": "user", "content": [QUESTION]}
FUNCTION = {"name": detect.NAME, "description": "", "parameters": detect.PARAMETERS}


def rendered_call(template: ChatTemplate) -> str:
    """The assistant's turn with the sample call, as the template writes it."""
    called = _turn(template, _calling(detect.NAME))
    opening = _turn(template, {"role": "assistant", "content": [ANSWER]}).partition(ANSWER)[0]
    return called.removeprefix(opening.rstrip())


class TemplateNeeds:
    """What one template needs of a request, beyond what OpenAI's API asks."""

    def __init__(self, template: ChatTemplate, form: ToolFormat | None) -> None:
        self._form = form
        two_calls = _turn(template, _calling(detect.NAME, "another"))
        self._one_call_a_turn = (
            detect.NAME in rendered_call(template) and "another" not in two_calls
        )
        self._function_defaults = {
            key: default
            for key, default in FUNCTION_DEFAULTS.items()
            if not template.sample([USER], _offer({k: v for k, v in FUNCTION.items() if k != key}))
        }
        known = HARMONY_EFFORTS if form == HARMONY else EFFORTS
        self._efforts = [e for e in known if template.sample([USER], {"reasoning_effort": e})]

    def effort(self, asked: str) -> str:
        """The nearest effort that the template takes. No effort but `none` turns reasoning off."""
        taken = [e for e in reversed(self._efforts) if e != "none" or asked == "none"]
        return min(taken, key=lambda e: abs(EFFORTS.index(e) - EFFORTS.index(asked)), default=asked)

    def tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Give each function the keys without which the template fails."""
        for tool in tools:
            for key, default in self._function_defaults.items():
                tool["function"].setdefault(key, default)
        return tools

    def messages(self, messages: list[Message]) -> list[Message]:
        if self._one_call_a_turn:
            messages = _with_one_call_a_turn(messages)
        if self._form and self._form.ids != "any":
            messages = _with_own_ids(messages, self._form)
        return list(map(_with_thinking, messages)) if self._form == HARMONY else messages


def next_call_number(messages: list[Message]) -> int:
    """The number of a conversation's next call, which no earlier call has in its id."""
    calls = [call for message in messages for call in _calls_of(message)]
    found = (CALL_NUMBER.search(str(call.get("id"))[-8:]) for call in calls)
    return max([len(calls), *(int(number[1]) + 1 for number in found if number)])


def _with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Give each call a turn of its own, followed by its result."""
    fitted: list[Message] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if not (is_result and fitted and len(_calls_of(fitted[-1])) > 1):
            for message in group:
                fitted[-1:] = [*_split(fitted[-1]), message] if fitted else [message]
            continue
        turns = [[turn] for turn in _split(fitted.pop())]
        by_id = {str(_calls_of(turn[0])[0].get("id")): turn for turn in turns}
        for index, result in enumerate(group):
            in_order = turns[min(index, len(turns) - 1)]
            own = by_id.get(str(result.get("tool_call_id"))) if len(by_id) == len(turns) else None
            (own or in_order).append(result)
        fitted += itertools.chain.from_iterable(turns)
    return [*fitted[:-1], *_split(fitted[-1])]


def _split(message: Message) -> list[Message]:
    if len(calls := _calls_of(message)) < 2:
        return [message]
    later = ({"role": "assistant", "content": [""], "tool_calls": [call]} for call in calls[1:])
    return [message | {"tool_calls": calls[:1]}, *later]


def _with_own_ids(messages: list[Message], form: ToolFormat) -> list[Message]:
    """Give calls and results ids of the family's kind, as a client may have them from another."""
    fitted, numbers, new_ids = [], itertools.count(), dict[str, str]()

    def nine(given: str) -> str:
        digest = hashlib.sha256(given.encode()).hexdigest()
        return given if NINE_CHARACTERS.fullmatch(given) else digest[:9]

    def with_id(call: dict[str, Any]) -> dict[str, Any]:
        given, name = str(call.get("id")), call["function"].get("name")
        is_nine = form.ids == "nine"
        new_ids[given] = nine(given) if is_nine else f"{form.name_prefix}{name}:{next(numbers)}"
        return call | {"id": new_ids[given]}

    for message in messages:
        if calls := _calls_of(message):
            message = message | {"tool_calls": list(map(with_id, calls))}
        elif message["role"] == "tool":
            given = str(message.get("tool_call_id"))
            message = message | {"tool_call_id": new_ids.get(given) or nine(given)}
        fitted.append(message)
    return fitted


def _with_thinking(message: Message) -> Message:
    """Harmony's template reads reasoning as `thinking`, and beside a call takes that or content."""
    if message["role"] != "assistant" or not isinstance(thinking := message.get("reasoning"), str):
        return message
    if not _calls_of(message):
        return message | {"thinking": thinking}
    texts = filter(None, [thinking, *message["content"]])
    return message | {"thinking": "\n".join(texts), "content": [""]}


def _calls_of(message: Message) -> list[dict[str, Any]]:
    """A message's calls. If they are malformed, they are left to the template."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    is_call = (isinstance(call, dict) and isinstance(call.get("function"), dict) for call in calls)
    return calls if all(is_call) else []


def _calling(*names: str) -> Message:
    functions = [{"name": name, "arguments": json.dumps(detect.ARGUMENTS)} for name in names]
    calls = [{"id": f"{n:09}", "type": "function", "function": f} for n, f in enumerate(functions)]
    return {"role": "assistant", "content": [""], "tool_calls": calls}


def _offer(function: dict[str, Any]) -> dict[str, Any]:
    return {"tools": [{"type": "function", "function": function}]}


def _turn(template: ChatTemplate, assistant: Message) -> str:
    """All that the template writes after the user's question."""
    return template.sample([USER, assistant], _offer(FUNCTION)).rpartition(QUESTION)[2]
