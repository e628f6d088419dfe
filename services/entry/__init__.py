"""Sluice from Python: `from sluice import LLM, SamplingParams`. docs/python.md is the manual.

This file is installed as the package `sluice` itself. Every service imports it, so it loads the
names below only when one is asked for.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sluice.services.cli.library.llm import LLM as LLM
    from sluice.services.cli.library.outputs import CompletionOutput as CompletionOutput
    from sluice.services.cli.library.outputs import Logprob as Logprob
    from sluice.services.cli.library.outputs import PoolingRequestOutput as PoolingRequestOutput
    from sluice.services.cli.library.outputs import RequestOutput as RequestOutput
    from sluice.services.cli.library.params import LoRARequest as LoRARequest
    from sluice.services.cli.library.params import PoolingParams as PoolingParams
    from sluice.services.cli.library.params import SamplingParams as SamplingParams
    from sluice.services.cli.library.params import (
        StructuredOutputsParams as StructuredOutputsParams,
    )
    from sluice.services.cli.library.params import TextPrompt as TextPrompt
    from sluice.services.cli.library.params import TokensPrompt as TokensPrompt

_MODULES = {
    "LLM": "llm",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "LoRARequest": "params",
    "PoolingParams": "params",
    "PoolingRequestOutput": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "params",
    "StructuredOutputsParams": "params",
    "TextPrompt": "params",
    "TokensPrompt": "params",
}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sluice' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sluice.services.cli.library.{_MODULES[name]}"), name)
