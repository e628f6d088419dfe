"""Chat messages to prompt text, with the model's Jinja template, as transformers renders it.

Where the template would leave out what a user, a system or a tool said, or refuses the place where
it stands, the text is moved into a turn that it keeps. If that fails, the request is refused.
"""

import contextlib
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any, get_args

from jinja2 import nodes

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.text.chat_messages import (
    IMAGE,
    ContentForm,
    Message,
    in_form,
    moved_into_other_turns,
    with_parsed_calls,
)
from sluice.services.gateway.text.control_tokens import random_digits
from sluice.services.gateway.text.template_sandbox import OverBudgetError, SandboxedTemplate
from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import read_chat_templates, read_text

Forms = dict[str, ContentForm]  # by role
TEMPLATE_ROLES = ("user", "system", "assistant", "tool")
REWRITING = {"replace", "lower", "upper", "capitalize", "title", "striptags"}
REMEMBERED_ORDERS = 4096

# The chats that show which form of content a template reads.
SAMPLE_TOOL = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
SAMPLE_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": "{}"}}
USER, SYSTEM, ASSISTANT, TOOL = ({"role": role, "content": ["a"]} for role in TEMPLATE_ROLES)
SAMPLE_CHATS: list[list[Message]] = [
    [USER],
    [SYSTEM, USER],
    [USER, ASSISTANT, USER],
    [USER, ASSISTANT | {"tool_calls": [SAMPLE_CALL]}, TOOL | {"tool_call_id": SAMPLE_CALL["id"]}],
]


class ChatTemplate:
    """One Jinja chat template, which renders messages and checks that none is left out."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._template = SandboxedTemplate(source)
        find = self._template.tree.find_all
        self.variables = {name.name for name in find(nodes.Name)}
        self.literals = {text.data for text in find(nodes.TemplateData)}
        self.literals |= {str(constant.value) for constant in find(nodes.Const)}
        called = {f.name for f in find(nodes.Filter)} | {m.attr for m in find(nodes.Getattr)}
        self.rewrites_text = not called.isdisjoint(REWRITING)
        self._defaults = {"tools": None, "documents": None, **special_tokens}
        self._forms = self._find_forms()
        self._kept_orders: set[frozenset[object]] = set()  # of roles, which lost no text

    def render(
        self, messages: list[Message], variables: dict[str, Any], *, continued: bool = False
    ) -> str:
        """Render plain messages. With `continued`, stop where the final one's content does."""
        try:
            return self._whole_prompt(messages, variables, continued)
        except ApiError as refusal:
            if not is_the_templates_fault(refusal):
                raise
            for misplaced in _often_refused(messages):
                with contextlib.suppress(ApiError):
                    moved = moved_into_other_turns(messages, misplaced)
                    return self._whole_prompt(moved, variables, continued)
            raise

    def sample(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Render a chat that shows what the template does. It is empty if the template fails."""
        try:
            return self._render(messages, variables, self._forms)
        except ApiError:
            return ""

    def _whole_prompt(
        self, messages: list[Message], variables: dict[str, Any], continued: bool
    ) -> str:
        text = self._prompt(messages, variables, continued=continued)
        # A short text may be in the prompt by chance. So each order of roles is tested once.
        roles = ["tools" if variables.get("tools") else "", *(m["role"] for m in messages)]
        order = frozenset[object](itertools.pairwise(roles))
        if order in self._kept_orders and _quotes_all(text, messages):
            return text
        if not (lost := self._left_out(messages, variables)):
            if len(self._kept_orders) < REMEMBERED_ORDERS:
                self._kept_orders.add(order)
            return text
        moved = moved_into_other_turns(messages, lost)
        with contextlib.suppress(ApiError):
            if not self._left_out(moved, variables):
                return self._prompt(moved, variables, continued=continued)
        raise ApiError(
            f"This model's chat template would leave out text of messages[{min(lost)}]. Start the "
            "server with a --chat-template that keeps it.",
            "messages",
            code="unsupported_parameter",
        )

    def _prompt(
        self, messages: list[Message], variables: dict[str, Any], *, continued: bool = False
    ) -> str:
        if not continued:
            return self._render(messages, variables, self._forms)
        # Templates rewrite content, so its end is found by a mark. The space shows if they trim.
        mark = random_digits()
        marked = [*messages[:-1], _wrapped(messages[-1], "", mark + " ")]
        text, found, rest = self._render(marked, variables, self._forms).rpartition(mark)
        if not found:
            raise ApiError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return text if rest.startswith(" ") else text.rstrip()

    def _left_out(self, messages: list[Message], variables: dict[str, Any]) -> set[int]:
        """Index the messages, bar an assistant's, whose start or end misses the prompt."""
        mark = random_digits()
        marked, ends = messages.copy(), {}
        for index, message in enumerate(messages):
            if message["role"] != "assistant" and any(map(str.strip, message["content"])):
                ends[index] = f"{mark}{2 * index:06}", f"{mark}{2 * index + 1:06}"
                marked[index] = _wrapped(message, *ends[index])
        shown = set(re.findall(mark + r"\d{6}", self._render(marked, variables, self._forms)))
        return {index for index, both in ends.items() if not shown.issuperset(both)}

    def _find_forms(self) -> Forms:
        """Find the form of content that the template reads for each role: a string, or parts."""
        forms: Forms = {}
        for role in TEMPLATE_ROLES:
            for form in get_args(ContentForm):
                others = dict.fromkeys(TEMPLATE_ROLES, forms.get("user", form))
                if self._shows(role, others | forms | {role: form}):
                    forms[role] = form
                    break
        return dict.fromkeys(TEMPLATE_ROLES, forms.get("user", "string")) | forms

    def _shows(self, role: str, forms: Forms) -> bool:
        texts = [random_digits(), random_digits()]
        offers = None, [{"type": "function", "function": SAMPLE_TOOL}]
        for chat, tools in itertools.product(SAMPLE_CHATS, offers):
            messages = [m | {"content": texts} if m["role"] == role else m for m in chat]
            with contextlib.suppress(ApiError):
                prompt = self._render(messages, {"tools": tools}, forms)
                if all(text in prompt for text in texts):
                    return True
        return False

    def _render(self, messages: list[Message], variables: dict[str, Any], forms: Forms) -> str:
        variables = self._defaults | variables
        messages = [in_form(message, forms[message["role"]]) for message in messages]
        parsed = [with_parsed_calls(message) for message in messages]
        try:
            try:
                return self._template.render(variables | {"messages": parsed})
            except TypeError:  # DeepSeek's templates add the arguments to a string
                return self._template.render(variables | {"messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            raise ApiError(
                f"The chat template refused these messages: {error}", "messages"
            ) from error


def is_the_templates_fault(refusal: ApiError) -> bool:
    """Whether the template itself failed, so that another form of the same chat may pass."""
    return not isinstance(refusal.__cause__, OverBudgetError | None)


def _often_refused(messages: list[Message]) -> list[set[int]]:
    """Index the messages that templates refuse, in growing sets.

    These are later system messages, then a user's after a user's, and then the first system's too.
    """
    roles = [message["role"] for message in messages]
    systems = {index for index, role in enumerate(roles) if role == "system"}
    repeated = {i for i in range(1, len(roles)) if roles[i] == roles[i - 1] == "user"}
    sets = [set(), systems - {0}, (systems - {0}) | repeated, systems | repeated]
    return [larger for smaller, larger in itertools.pairwise(sets) if larger != smaller]


def _wrapped(message: Message, before: str, after: str) -> Message:
    texts = message["content"].copy()
    texts[0] = before + texts[0]
    texts[-1] += after
    return message | {"content": texts}


def _quotes_all(prompt: str, messages: list[Message], *, tools_as_json: bool = False) -> bool:
    """Whether the prompt has each text of a user, a system or a tool, in order."""
    at = 0
    for message in messages:
        for text in map(str.strip, message["content"] if message["role"] != "assistant" else ()):
            if text == IMAGE:  # they are counted once the prompt has tokens
                continue
            if tools_as_json and message["role"] == "tool":
                text = json.dumps(text, ensure_ascii=False)[1:-1]
            if (at := prompt.find(text, at)) < 0:
                return not tools_as_json and _quotes_all(prompt, messages, tools_as_json=True)
            at += len(text)
    return True


def find_template_source(folder: Path, override: str | None, name: str = "default") -> str | None:
    """Return the template that --chat-template gives, or else the folder's of that name, if any."""
    if override is not None:
        if "{{" in override or "{%" in override:
            return override
        path = os.path.expanduser(override)  # noqa: PTH111 (Path's raises on an unknown user)
        if not os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
            raise SluiceError(f"--chat-template {override} is neither a file nor a Jinja template.")
        return read_text(Path(path))
    return read_chat_templates(folder).get(name)
