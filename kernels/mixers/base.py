"""Mixers, the parts of a layer that mix tokens, and how an op set gains them.

A layer names its mixer by a spec. An op set builds one form of each spec that it is given, which
holds that mixer's ops and tables, and `Ops.mixer` finds it. So one model may have several kinds of
mixer, and several sizes of each.
"""

import weakref
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

from sluice.kernels.ops import MixerSpec

Spec = TypeVar("Spec")


class Mixer(Generic[Spec]):
    """The base of a mixer's form in one op set."""

    def __init__(self, ops: Any, spec: Spec) -> None:
        self.ops: Any = weakref.proxy(ops)  # a cycle would keep the op set's memory and threads
        self.spec = spec


def build_mixers(ops: Any, specs: Iterable[MixerSpec[Any]], op_set: str) -> dict[Any, Any]:
    """Build the form of each distinct spec for an op set of this name."""

    def build(spec: MixerSpec[Any]) -> Any:
        form = spec.forms.get(op_set) if op_set == "kernels" else spec.forms[op_set]
        return resolve_name(f"sluice.kernels.{form or spec.forms['paddle']}")(ops, spec)

    return {spec: build(spec) for spec in dict.fromkeys(specs)}
