"""Runs a chat template in Jinja's sandbox, with transformers' additions and within a budget."""

import json
import time
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sluice.services.gateway.http import limits
from sluice.shared.errors import SluiceError

BUDGET = "_sluice_budget"  # the variable that holds it


class OverBudgetError(jinja2.TemplateError):
    """A rendering took too much time or space."""


class SandboxedTemplate:
    """A compiled Jinja template whose loops check a time limit."""

    def __init__(self, source: str) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
        )
        sandbox.filters |= {"tojson": _to_json, "check_time": RenderBudget.check_time}
        sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self.tree, timed = sandbox.parse(source), sandbox.parse(source)
            for loop in list(timed.find_all(nodes.For)):
                check = nodes.Filter(nodes.Name(BUDGET, "load"), "check_time", [], [], None, None)
                loop.body.insert(0, nodes.ExprStmt(check).set_lineno(loop.lineno))
            timed.set_environment(sandbox)
            self._template = sandbox.from_string(timed)
        except jinja2.TemplateSyntaxError as error:
            raise SluiceError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}) "
                "Give a working one with --chat-template."
            ) from error

    def render(self, variables: dict[str, Any]) -> str:
        return self._template.render(variables | {BUDGET: RenderBudget()})


class RenderBudget:
    """The time and indentation left to one rendering. Templates can be quadratic in both."""

    def __init__(self) -> None:
        self._characters = limits.MAX_INDENTED_JSON
        self._cpu_deadline = time.thread_time() + limits.TEMPLATE_CPU_SECONDS
        self._next_check = time.monotonic() + limits.TEMPLATE_CPU_SECONDS

    def check_time(self) -> None:
        if time.monotonic() > self._next_check:  # the thread's own clock is a system call
            if (left := self._cpu_deadline - time.thread_time()) <= 0:
                problem = f"they take over {limits.TEMPLATE_CPU_SECONDS} s to render."
                raise OverBudgetError(problem)
            self._next_check = time.monotonic() + left

    def spend(self, text: str) -> str:
        self._characters -= len(text)
        if self._characters < 0:
            problem = f"as indented JSON they have over {limits.MAX_INDENTED_JSON} characters."
            raise OverBudgetError(problem)
        return text


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only yields its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Scope:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


@jinja2.pass_context
def _to_json(context: Context, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Dump JSON as transformers does. Jinja's own filter sorts keys and escapes HTML."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    if encoder.indent is None:
        return encoder.encode(value)
    return "".join(map(context[BUDGET].spend, encoder.iterencode(value)))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
